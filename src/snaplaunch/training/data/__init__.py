"""A session's batches, which depend on neither the workers nor an interruption."""
