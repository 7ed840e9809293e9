"""The methods of `Tensor`, by kind.

They reach primitives through `_bind`, `_unify` and `_where`, so none imports the class to run.
"""
