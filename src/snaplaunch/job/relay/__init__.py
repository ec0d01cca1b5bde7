"""Runs a job file once, as sbatch would, and has its launcher lines start the run's ranks.

Each rank's process is a relay. Rank 0's runs the script, and the others wait for tasks. A process
stands for a *span* of ranks, and the script for all of them. `srun` splits its span among its
tasks, and torchrun or accelerate into single ranks. The first part stays with the caller, and the
others are posted to their first ranks. These files must stay valid for Python 3.8.
"""
