"""Functions that change only the shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, SupportsIndex

from numpy.lib.array_utils import normalize_axis_index

from rl_toolkit.autodiff.dtypes import Axes, as_axes
from rl_toolkit.autodiff.torch_compat import with_numpy_keywords
from rl_toolkit.program import shaping
from rl_toolkit.program.ir import Shape

if TYPE_CHECKING:
    from rl_toolkit.autodiff.tensor import Tensor

Sizes = SupportsIndex | Sequence[SupportsIndex]


class Shapes:
    __slots__ = ()

    def reshape(self: Tensor, *shape: Sizes) -> Tensor:
        """The same elements, in order, in that `shape`. One of its lengths may be -1."""
        sizes = _sizes(shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) and not self.size % known:
            sizes = tuple(self.size // known if n == -1 else n for n in sizes)
        return self._bind(shaping.reshape, (self,), (sizes,))

    def flatten(self: Tensor) -> Tensor:
        """All elements along one axis."""
        return self.reshape(self.size)

    def transpose(self: Tensor, *axes: Sizes) -> Tensor:
        """With all `axes` in that order, or else reversed. To exchange two, see `swapaxes`."""
        order = _sizes(axes) if axes else range(self.ndim)[::-1]
        normal = tuple(normalize_axis_index(axis, self.ndim) for axis in order)
        return self._bind(shaping.transpose, (self,), (normal,))

    def swapaxes(self: Tensor, axis1: int, axis2: int) -> Tensor:
        """With `axis1` and `axis2` exchanged, as PyTorch's `transpose` does."""
        order = list(range(self.ndim))
        first, second = (normalize_axis_index(axis, self.ndim) for axis in (axis1, axis2))
        order[first], order[second] = second, first
        return self.transpose(order)

    @property
    def T(self: Tensor) -> Tensor:  # noqa: N802
        """With its axes reversed."""
        return self.transpose()

    @with_numpy_keywords
    def squeeze(self: Tensor, axis: Axes = None) -> Tensor:
        """Without that `axis` of length 1, or by default without all such."""
        ones = tuple(i for i, n in enumerate(self.shape) if n == 1)
        gone = ones if axis is None else as_axes(axis, self.ndim)
        return self.reshape([n for i, n in enumerate(self.shape) if i not in gone])

    def broadcast_to(self: Tensor, shape: Sequence[int]) -> Tensor:
        """Repeated to fill `shape`, by NumPy's rules."""
        return self._bind(shaping.broadcast, (self,), (_sizes([shape]),))


def _sizes(arguments: Sequence[Sizes]) -> Shape:
    """Sizes that were given either one by one or as one sequence."""
    nested = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return tuple(map(int, arguments[0] if nested else arguments))  # type: ignore[arg-type]
