"""TensorBoard and W&B, each in a process of its own beside rank 0."""
