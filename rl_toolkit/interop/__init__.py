"""Imports agents from Stable-Baselines3, and exports policies to ONNX and C."""
