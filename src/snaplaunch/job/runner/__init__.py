"""The runner: one process that holds the run's lock and makes attempts until the run ends."""
