"""Where a run is started: on this machine, as a chain of sbatch jobs, or through submitit."""
