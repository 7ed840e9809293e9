"""The methods of `Tensor` that work on axes: reducing, sorting and reshaping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, SupportsIndex

from numpy.lib.array_utils import normalize_axis_index

from rl_toolkit.autodiff.dtypes import Axes, as_axes
from rl_toolkit.autodiff.torch_compat import with_numpy_keywords
from rl_toolkit.program import reductions, shaping
from rl_toolkit.program.ir import BOOL, FLOAT32, FLOAT64, INT64, Primitive, Shape

if TYPE_CHECKING:
    from rl_toolkit.autodiff.tensor import Tensor


class AlongAxes:
    __slots__ = ()

    def _reduce(self: Tensor, op: Primitive, axis: Axes, keepdims: bool) -> Tensor:
        axes = as_axes(axis, self.ndim)
        result = self._bind(op, (self,), (axes,))
        if keepdims:
            return result
        kept = tuple([n for i, n in enumerate(self.shape) if i not in axes])
        return self._bind(shaping.reshape, (result,), (kept,))

    def _widened(self: Tensor) -> Tensor:
        return self if self.dtype.kind == "f" else self.astype(INT64)

    @with_numpy_keywords
    def sum(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Return the sum over `axis`. With `keepdims`, reduced axes stay with length 1."""
        return self._widened()._reduce(reductions.reduce_sum, axis, keepdims)

    @with_numpy_keywords
    def mean(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Return the mean over `axis`. With `keepdims`, reduced axes stay with length 1."""
        return self.sum(axis, keepdims) / self._count(axis)

    @with_numpy_keywords
    def var(self: Tensor, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """Return the variance over `axis`, with divisor n - `ddof`. `keepdims` keeps the axes."""
        centred = self - self.mean(axis, keepdims=True)
        return (centred * centred).sum(axis, keepdims) / max(self._count(axis) - ddof, 0)

    @with_numpy_keywords
    def std(self: Tensor, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """Return the standard deviation over `axis`. `keepdims` and `ddof` are as in `var`."""
        return self.var(axis, keepdims, ddof).sqrt()

    def _count(self: Tensor, axis: Axes) -> int:
        if axis is None:
            return self.size
        return math.prod(self.shape[i] for i in as_axes(axis, self.ndim))

    @with_numpy_keywords
    def max(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Return the maximum over `axis`. `keepdims` keeps the axes. Ties share the gradient."""
        return self._reduce(reductions.reduce_max, axis, keepdims)

    @with_numpy_keywords
    def min(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Return the minimum over `axis`. `keepdims` keeps the axes. Ties share the gradient."""
        return self._reduce(reductions.reduce_min, axis, keepdims)

    @with_numpy_keywords
    def any(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Return whether any element along `axis` is true. `keepdims` keeps the reduced axes."""
        truths = self.astype(BOOL)
        return truths.max(axis, keepdims) if self.size else truths.sum(axis, keepdims) > 0

    @with_numpy_keywords
    def all(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Return whether every element along `axis` is true. `keepdims` keeps the reduced axes."""
        return ~(~self.astype(BOOL)).any(axis, keepdims)

    @with_numpy_keywords
    def argmax(self: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """Return the index of the first maximum or NaN along `axis`. `keepdims` keeps the axis."""
        return self._position(reductions.reduce_max, axis, keepdims)

    @with_numpy_keywords
    def argmin(self: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """Return the index of the first minimum or NaN along `axis`. `keepdims` keeps the axis."""
        return self._position(reductions.reduce_min, axis, keepdims)

    def _position(self: Tensor, extreme: Primitive, axis: int | None, keepdims: bool) -> Tensor:
        if axis is None:
            position = self.flatten()._position(extreme, 0, False)
            return position.reshape((1,) * self.ndim) if keepdims else position
        axis, x = normalize_axis_index(axis, self.ndim), self.detach()
        n = self.shape[axis]
        positions = self._bind(shaping.iota, (), (n,), self.device)
        positions = positions.reshape(n, *[1] * (self.ndim - axis - 1))
        hits = (x == x._reduce(extreme, axis, True)) | (x != x)
        return self._where(hits, positions, n).min(axis, keepdims)

    @with_numpy_keywords
    def cumsum(self: Tensor, axis: int | None = None) -> Tensor:
        """Return the cumulative sum along `axis`, or by default of the flattened tensor."""
        if axis is None:
            return self.flatten().cumsum(0)
        return self._bind(
            reductions.cumsum, (self._widened(),), (normalize_axis_index(axis, self.ndim),)
        )

    @with_numpy_keywords
    def argsort(self: Tensor, axis: int | None = -1) -> Tensor:
        """Return the indices that sort the tensor along `axis`.

        The sort is stable, with NaN last.
        """
        if axis is None:
            return self.flatten().argsort()
        rows = self.detach().swapaxes(axis, -1)
        return self._bind(reductions.argsort, (rows,)).swapaxes(axis, -1)

    @with_numpy_keywords
    def sort(self: Tensor, axis: int | None = -1) -> Tensor:
        """Return the values in ascending order along `axis`, as `np.sort` does."""
        from rl_toolkit.autodiff.indexing import take_along_axis

        if axis is None:
            return self.flatten().sort()
        return take_along_axis(self, self.argsort(axis), axis)

    def _from_peak(self: Tensor, axis: Axes) -> tuple[Tensor, Tensor]:
        """Return the values minus their maximum, which `exp` cannot overflow, and that maximum."""
        if self.dtype.kind != "f":  # Integers would wrap, and float32 would merge large ones.
            shifted, peak = self.astype(FLOAT64)._from_peak(axis)
            return shifted.astype(FLOAT32), peak.astype(FLOAT32)
        peak = self.detach().max(axis, keepdims=True)
        peak = self._where(peak.isfinite(), peak, 0)
        return self - peak, peak

    @with_numpy_keywords
    def logsumexp(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Return log(sum(exp(x))) over `axis` without overflow. `keepdims` keeps the axes."""
        shifted, peak = self._from_peak(axis)
        logged = shifted.exp().sum(axis, keepdims).log()
        return logged + peak.reshape(logged.shape)

    @with_numpy_keywords
    def softmax(self: Tensor, axis: int = -1) -> Tensor:
        """Return exp(x), scaled to sum to 1 along `axis`."""
        weights = self._from_peak(axis)[0].exp()
        return weights / weights.sum(axis, keepdims=True)

    @with_numpy_keywords
    def log_softmax(self: Tensor, axis: int = -1) -> Tensor:
        """Return the logarithm of `softmax` along `axis`, computed without underflow."""
        shifted, _ = self._from_peak(axis)
        return shifted - shifted.exp().sum(axis, keepdims=True).log()


Sizes = SupportsIndex | Sequence[SupportsIndex]


class Shapes:
    __slots__ = ()

    def reshape(self: Tensor, *shape: Sizes) -> Tensor:
        """Return the same elements in a new `shape`, one of whose lengths may be -1."""
        sizes = _sizes(shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) and not self.size % known:
            sizes = tuple(self.size // known if n == -1 else n for n in sizes)
        return self._bind(shaping.reshape, (self,), (sizes,))

    def flatten(self: Tensor) -> Tensor:
        """Return all elements as a vector."""
        return self.reshape(self.size)

    def transpose(self: Tensor, *axes: Sizes) -> Tensor:
        """Return the tensor with its `axes` in the given order, or by default reversed."""
        order = _sizes(axes) if axes else range(self.ndim)[::-1]
        normal = tuple(normalize_axis_index(axis, self.ndim) for axis in order)
        return self._bind(shaping.transpose, (self,), (normal,))

    def swapaxes(self: Tensor, axis1: int, axis2: int) -> Tensor:
        """Return the tensor with `axis1` and `axis2` exchanged, as PyTorch's `transpose` does."""
        order = list(range(self.ndim))
        first, second = (normalize_axis_index(axis, self.ndim) for axis in (axis1, axis2))
        order[first], order[second] = second, first
        return self.transpose(order)

    @property
    def T(self: Tensor) -> Tensor:  # noqa: N802
        """The tensor with its axes reversed."""
        return self.transpose()

    @with_numpy_keywords
    def squeeze(self: Tensor, axis: Axes = None) -> Tensor:
        """Return the tensor without `axis`, or by default without all axes of length 1."""
        ones = tuple(i for i, n in enumerate(self.shape) if n == 1)
        gone = ones if axis is None else as_axes(axis, self.ndim)
        return self.reshape([n for i, n in enumerate(self.shape) if i not in gone])

    def broadcast_to(self: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the tensor repeated to fill `shape`, by NumPy's broadcasting rules."""
        return self._bind(shaping.broadcast, (self,), (_sizes([shape]),))


def _sizes(arguments: Sequence[Sizes]) -> Shape:
    """Return sizes that were given either one by one or as one sequence."""
    nested = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return tuple(map(int, arguments[0] if nested else arguments))  # type: ignore[arg-type]
