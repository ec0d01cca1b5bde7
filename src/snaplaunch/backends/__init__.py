"""Start a plan: on this machine, through Slurm, or through submitit."""
