"""Plan the trials of a sweep."""
