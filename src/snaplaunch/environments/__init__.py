"""Python environments: their packages, their clones, and containers."""
