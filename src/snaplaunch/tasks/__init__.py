"""The reference models and data readers that the shipped configs name."""
