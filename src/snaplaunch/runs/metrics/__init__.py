"""A run's metrics: their file, their names and their copies."""
