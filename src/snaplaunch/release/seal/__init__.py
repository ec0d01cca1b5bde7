"""What each of a run's Python processes installs as it starts, to see the launch's code."""
