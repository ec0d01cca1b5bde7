"""Plan sweeps: their trials, pruning and packing, and the points that a search draws."""
