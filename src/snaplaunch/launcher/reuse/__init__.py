"""Launches that build on an existing run: resume, code_from, init_from and after_run."""
