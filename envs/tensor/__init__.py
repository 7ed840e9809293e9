"""Environments in tensor code, which compile into the training loop."""
