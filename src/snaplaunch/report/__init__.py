"""Runs as people see them: tables, logs, diffs, rankings and the HTML page."""
