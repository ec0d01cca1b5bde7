"""The import guard, which each Python process of a run installs to see only the launch's code."""
