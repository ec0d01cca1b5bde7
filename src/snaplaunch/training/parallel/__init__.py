"""Spread a model over the ranks: DDP, FSDP and HSDP."""
