"""`//` and `%` of two operands of one dtype, as NumPy gives them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_toolkit.program import elementwise as ew

if TYPE_CHECKING:
    from rl_toolkit.autodiff.tensor import Tensor


def _towards_zero(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The exact remainder with the sign of `a`, and where that is not the sign of `b`."""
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
