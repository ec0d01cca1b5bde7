"""Turn a request into a plan, and write the plan's run folders."""
