"""Inside the allocation: the runner, one agent for each node, and the verdict.

This package uses the standard library alone, and runs from the copy in the run folder.
"""
