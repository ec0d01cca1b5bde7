"""Everything that calls Slurm, or parses its output."""
