"""Tensors, reverse-mode automatic differentiation, and `jit`."""
