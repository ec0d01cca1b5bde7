"""What any training loop needs: the checkpointer, process groups and random generators."""
