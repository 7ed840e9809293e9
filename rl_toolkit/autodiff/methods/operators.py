"""The arithmetic, comparison and logical operators of `Tensor`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.errors import InputError
from rl_toolkit.program import elementwise as ew
from rl_toolkit.program import products
from rl_toolkit.program.ir import BOOL, FLOAT32, assertion

if TYPE_CHECKING:
    from rl_toolkit.autodiff.tensor import Tensor


class Operators:
    __slots__ = ()

    def __add__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.add, numeric(self._unify(self, other)))

    def __sub__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.sub, numeric(self._unify(self, other)))

    def __rsub__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.sub, numeric(self._unify(other, self)))

    def __mul__(self: Tensor, other: ArrayLike) -> Tensor:
        a, b = self._unify(self, other)
        return self._bind(ew.minimum if a.dtype == BOOL else ew.mul, (a, b))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.div, _floats(self._unify(self, other)))

    def __rtruediv__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.div, _floats(self._unify(other, self)))

    def __floordiv__(self: Tensor, other: ArrayLike) -> Tensor:
        return quotient(*numeric(self._unify(self, other)))

    def __rfloordiv__(self: Tensor, other: ArrayLike) -> Tensor:
        return quotient(*numeric(self._unify(other, self)))

    def __mod__(self: Tensor, other: ArrayLike) -> Tensor:
        return remainder(*numeric(self._unify(self, other)))

    def __rmod__(self: Tensor, other: ArrayLike) -> Tensor:
        return remainder(*numeric(self._unify(other, self)))

    def __pow__(self: Tensor, exponent: ArrayLike) -> Tensor:
        if type(exponent) is int and exponent > 0 and (exponent <= 4 or self.dtype.kind != "f"):
            if exponent == 1:
                return self * 1
            half = self if exponent < 4 else self ** (exponent // 2)
            return half * half * self if exponent % 2 else half * half
        if type(exponent) is int and exponent < 0:
            return _power(*self._unify(self, float(exponent)))
        return _power(*self._unify(self, exponent))

    def __rpow__(self: Tensor, base: ArrayLike) -> Tensor:
        return _power(*self._unify(base, self))

    def __neg__(self: Tensor) -> Tensor:
        return self._bind(ew.neg, numeric((self,)))

    def __matmul__(self: Tensor, other: ArrayLike) -> Tensor:
        return _matmul(*numeric(self._unify(self, other)))

    def __rmatmul__(self: Tensor, other: ArrayLike) -> Tensor:
        return _matmul(*numeric(self._unify(other, self)))

    def __lt__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.lt, self._unify(self, other))

    def __le__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.le, self._unify(self, other))

    def __gt__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.lt, self._unify(other, self))

    def __ge__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.le, self._unify(other, self))

    def __eq__(self: Tensor, other: ArrayLike | None) -> Tensor:  # type: ignore[override]
        if other is None or isinstance(other, str):
            return NotImplemented
        return self._bind(ew.eq, self._unify(self, other))

    def __ne__(self: Tensor, other: ArrayLike | None) -> Tensor:  # type: ignore[override]
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    def __and__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.minimum, _booleans(self._unify(self, other)))

    def __or__(self: Tensor, other: ArrayLike) -> Tensor:
        return self._bind(ew.maximum, _booleans(self._unify(self, other)))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self: Tensor) -> Tensor:
        return self._bind(ew.eq, _booleans(self._unify(self, False)))


def numeric(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    if operands[0]._type.dtype == BOOL:
        raise TypeError("Booleans have no arithmetic: use &, | and ~, or `astype` a number.")
    return operands


def _floats(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    return operands if operands[0].dtype.kind == "f" else [x.astype(FLOAT32) for x in operands]


def _booleans(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    if (dtype := operands[0].dtype) != BOOL:
        raise TypeError(f"&, | and ~ take booleans, not {dtype}. Compare first: `x != 0`.")
    return operands


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype.kind not in "iu":
        return base._bind(ew.power, _floats((base, exponent)))
    message = "An integer has no negative powers. Make the base a float first, as in 2.0 ** n."
    base._bind(assertion, ((exponent >= 0).all(),), (InputError, message))
    result = base * exponent * 0 + 1
    for _ in range(8 * base.dtype.itemsize):  # By squaring, for one bit of the exponent each time.
        result = base._where(exponent % 2 == 1, result * base, result)
        base, exponent = base * base, exponent // 2
    return result


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.ndim or not b.ndim:
        raise ValueError(f"@ takes vectors or matrices, not shapes {a.shape} and {b.shape}.")
    if b.ndim == 1:
        return (a @ b.reshape(len(b), 1)).squeeze(-1)
    if a.ndim == 1:
        return (a.reshape(1, len(a)) @ b).squeeze(-2)
    if b.ndim == 2 < a.ndim:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return (rows @ b).reshape(*a.shape[:-1], b.shape[1])
    if a.shape[:-2] != b.shape[:-2]:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x.broadcast_to(batch + x.shape[-2:]) for x in (a, b))
    return a._bind(products.matmul, (a, b), (False, False))


def _towards_zero(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the exact remainder with the sign of `a`, and where `b` has the other sign."""
    rest = a._bind(ew.fmod, (a, b))
    return rest, ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def quotient(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        return a._bind(ew.floor_divide, (a, b))
    # Flooring a / b is wrong where that rounds up to a whole number, as 1 / 0.1 does.
    rest, overshot = _towards_zero(a, b)
    nearly = (a - rest) / b
    below = nearly.floor()
    whole = below + (nearly - below > 0.5) - overshot
    return a._where(b == 0, (a / b).floor(), whole)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        return a._where(b == 0, 0, a - quotient(a, b) * b)
    rest, overshot = _towards_zero(a, b)
    return a._where(overshot, rest + b, rest)
