"""The training loop and its parts: collectors, exploration, learners and checkpoints."""
