"""The run folder: its paths, its records, its state and the claim that gives it one writer."""
