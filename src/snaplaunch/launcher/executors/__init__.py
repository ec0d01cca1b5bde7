"""The ways of starting runs. Each ends in the run's training_cmd.sh."""
