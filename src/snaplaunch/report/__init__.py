"""Show runs: status, compare, the HTML page and `load_runs`."""
