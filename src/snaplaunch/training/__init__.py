"""Inside a rank: the session that any loop can use, and the built-in loop written on it."""
