"""Everything that speaks to Slurm, or reads what it says."""
