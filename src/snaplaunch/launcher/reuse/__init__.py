"""What a new run takes from an earlier one: code_from, init_from and after_run."""
