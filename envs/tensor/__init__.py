"""Environments that are written in tensor code, and compile into the training loop."""
