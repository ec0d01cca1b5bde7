"""A free slot takes the next trial: on a workstation, and inside a packed Slurm job."""
