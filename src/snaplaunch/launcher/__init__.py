"""Turn a command line into a plan, and carry the plan out."""
