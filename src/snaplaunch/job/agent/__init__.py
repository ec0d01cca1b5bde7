"""The agent: one process on each node, which starts and watches that node's ranks."""
