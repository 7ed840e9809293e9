"""Explains an agent: the importance of its inputs, a decision tree, and saliency maps."""
