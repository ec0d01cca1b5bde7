"""What the ranks start: the built-in loop, a script, or a Hydra application."""
