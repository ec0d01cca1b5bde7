"""From a command line and config files to checked settings."""
