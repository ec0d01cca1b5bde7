"""The frozen code of a run: choosing it, copying it, checking it and sealing imports to it."""
