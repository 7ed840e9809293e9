"""The elementwise methods of `Tensor`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_toolkit.autodiff.dtypes import as_dtype
from rl_toolkit.autodiff.methods.operators import numeric
from rl_toolkit.program import elementwise as ew
from rl_toolkit.program.ir import FLOAT32, INT64, DType, Primitive

if TYPE_CHECKING:
    from rl_toolkit.autodiff.tensor import Tensor


class Elementwise:
    __slots__ = ()

    def astype(self: Tensor, dtype: DTypeLike) -> Tensor:
        """Return the values converted to `dtype`. Floats become integers by rounding towards 0."""
        dtype = as_dtype(dtype)
        if dtype == self.dtype and not self._weak and not self._mutable:
            return self
        if self.dtype.kind == "f" and dtype.kind in "iu":
            return _truncated(self._cast(self.dtype), dtype)
        return self._cast(dtype)

    def _cast(self: Tensor, dtype: DType) -> Tensor:
        result = self._bind(ew.cast, (self,), (dtype,))
        result._weak = False
        return result

    def _floating(self: Tensor) -> Tensor:
        return self if self.dtype.kind == "f" else self.astype(FLOAT32)

    def _real(self: Tensor, op: Primitive) -> Tensor:
        return self._bind(op, (self._floating(),))

    def abs(self: Tensor) -> Tensor:
        """Return the absolute value of each element."""
        return self._bind(ew.absolute, (self,))

    __abs__ = abs

    def sign(self: Tensor) -> Tensor:
        """Return -1, 0 or 1 for each element, and NaN for NaN. The derivative is 0."""
        (x,) = numeric((self,))
        rest = x._where(x == 0, x * 0, x.detach())
        return x._where(x > 0, 1, rest if x.dtype.kind == "u" else x._where(x < 0, -1, rest))

    def relu(self: Tensor) -> Tensor:
        """Return max(x, 0) for each element."""
        return self._bind(ew.relu, numeric((self,)))

    def floor(self: Tensor) -> Tensor:
        """Return each element rounded down, as a float. No gradient passes."""
        return self._real(ew.floor)

    def sqrt(self: Tensor) -> Tensor:
        """Return the square root of each element."""
        return self._real(ew.sqrt)

    def exp(self: Tensor) -> Tensor:
        """Return e to the power of each element."""
        return self._real(ew.exp)

    def log(self: Tensor) -> Tensor:
        """Return the natural logarithm of each element."""
        return self._real(ew.log)

    def log1p(self: Tensor) -> Tensor:
        """Return log(1 + x) for each element, precisely even near 0."""
        return self._real(ew.log1p)

    def tanh(self: Tensor) -> Tensor:
        """Return the hyperbolic tangent of each element."""
        return self._real(ew.tanh)

    def sigmoid(self: Tensor) -> Tensor:
        """Return 1 / (1 + exp(-x)) for each element."""
        return self._real(ew.sigmoid)

    def sin(self: Tensor) -> Tensor:
        """Return the sine of each element, which is in radians."""
        return self._real(ew.sin)

    def cos(self: Tensor) -> Tensor:
        """Return the cosine of each element, which is in radians."""
        return self._real(ew.cos)

    def softplus(self: Tensor) -> Tensor:
        """Return log(1 + exp(x)) for each element, without overflow."""
        # One condition picks both branches, which keeps every derivative right at zero.
        x, positive = self._floating(), self > 0
        return self._where(positive, x, 0) + self._where(positive, -x, x).exp().log1p()

    def clip(self: Tensor, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Tensor:
        """Return the values limited to between `min` and `max`. Each may be None or a tensor."""
        raised = self if min is None else self._where(self < min, min, self)
        return raised if max is None else self._where(raised > max, max, raised)

    def isfinite(self: Tensor) -> Tensor:
        """Return booleans that are false for NaN and for infinities."""
        return self.abs() < math.inf


def _truncated(x: Tensor, dtype: DType) -> Tensor:
    """Cast floats to integers as NumPy does on x86, since devices differ when a value overflows.

    A signed integer of 32 or 64 bits then gets its least value, and other types wrap around.
    """
    if dtype == np.uint64:
        return _truncated(x._where(x >= 2.0**63, x - 2.0**64, x), INT64)._cast(dtype)
    signed = INT64 if dtype.itemsize == 8 or dtype == np.uint32 else np.dtype(np.int32)
    least = float(np.iinfo(signed).min)
    return x._where(abs(x) < -least, x, least)._cast(signed).astype(dtype)
