"""Where a run's files and its interpreter come from."""
