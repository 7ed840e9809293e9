"""Collectors step the training environments, and write what happened into the step state."""
