"""The frozen code of a run: choose it, copy it, check it, and keep imports inside it."""
