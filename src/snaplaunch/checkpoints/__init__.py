"""Saved state: its manifest, which needs no torch, its stored form, and the weights alone."""
