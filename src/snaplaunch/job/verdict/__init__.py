"""How an attempt ended, why, and what to do next."""
