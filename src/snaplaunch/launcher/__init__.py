"""Turn a request into a plan, and write the plan's run folders."""

from collections.abc import Callable

Warn = Callable[[str], None]
"""Reports one warning. Each planning step that can warn takes such a callback."""
