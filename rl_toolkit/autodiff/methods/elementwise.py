"""Functions of one element."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike, DTypeLike

from rl_toolkit.autodiff.dtypes import as_dtype
from rl_toolkit.autodiff.methods.operators import numeric
from rl_toolkit.program import elementwise as ew
from rl_toolkit.program.ir import FLOAT32, Primitive

if TYPE_CHECKING:
    from rl_toolkit.autodiff.tensor import Tensor


class Elementwise:
    __slots__ = ()

    def astype(self: Tensor, dtype: DTypeLike) -> Tensor:
        dtype = as_dtype(dtype)
        if dtype == self.dtype and not self._weak and not self._mutable:
            return self
        result = self._bind(ew.cast, (self,), (dtype,))
        result._weak = False
        return result

    def _real(self: Tensor, op: Primitive) -> Tensor:
        return self._bind(op, (self if self.dtype.kind == "f" else self.astype(FLOAT32),))

    def abs(self: Tensor) -> Tensor:
        return self._bind(ew.absolute, (self,))

    __abs__ = abs

    def relu(self: Tensor) -> Tensor:
        return self._bind(ew.relu, numeric((self,)))

    def floor(self: Tensor) -> Tensor:
        return self._real(ew.floor)

    def sqrt(self: Tensor) -> Tensor:
        return self._real(ew.sqrt)

    def exp(self: Tensor) -> Tensor:
        return self._real(ew.exp)

    def log(self: Tensor) -> Tensor:
        return self._real(ew.log)

    def log1p(self: Tensor) -> Tensor:
        return self._real(ew.log1p)

    def tanh(self: Tensor) -> Tensor:
        return self._real(ew.tanh)

    def sigmoid(self: Tensor) -> Tensor:
        return self._real(ew.sigmoid)

    def sin(self: Tensor) -> Tensor:
        return self._real(ew.sin)

    def cos(self: Tensor) -> Tensor:
        return self._real(ew.cos)

    def softplus(self: Tensor) -> Tensor:
        # One condition picks both branches, which keeps every derivative right at zero.
        positive = self > 0
        return self._where(positive, self, 0) + self._where(positive, -self, self).exp().log1p()

    def clip(self: Tensor, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Tensor:
        raised = self if min is None else self._where(self < min, min, self)
        return raised if max is None else self._where(raised > max, max, raised)

    def isfinite(self: Tensor) -> Tensor:
        return self.abs() < math.inf
