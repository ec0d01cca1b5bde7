"""Act on an existing run: cancel, gc, exec, verify, diff, logs and rehearse."""
