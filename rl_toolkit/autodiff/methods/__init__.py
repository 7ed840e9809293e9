"""The methods of `Tensor`, grouped into mixins.

They reach primitives through `_bind`, `_unify` and `_where`, so none has to import the class.
"""
