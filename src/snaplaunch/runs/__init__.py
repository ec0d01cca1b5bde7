"""The run folder: its paths, its records, its state and the lock that gives it one writer."""
