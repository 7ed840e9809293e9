"""Functions along axes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from numpy.lib.array_utils import normalize_axis_index

from rl_toolkit.autodiff.dtypes import Axes, as_axes
from rl_toolkit.autodiff.torch_compat import with_numpy_keywords
from rl_toolkit.program import reductions, shaping
from rl_toolkit.program.ir import BOOL, FLOAT32, FLOAT64, INT64, Primitive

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
        """The total over `axis`, or over all. It stays with length 1 if `keepdims`."""
        return self._widened()._reduce(reductions.reduce_sum, axis, keepdims)

    @with_numpy_keywords
    def mean(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The mean over `axis`, or over all. It stays with length 1 if `keepdims`."""
        return self.sum(axis, keepdims) / self._count(axis)

    @with_numpy_keywords
    def var(self: Tensor, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The variance over `axis`, divided by n - `ddof`. `keepdims` is as in `sum`."""
        centred = self - self.mean(axis, keepdims=True)
        return (centred * centred).sum(axis, keepdims) / max(self._count(axis) - ddof, 0)

    @with_numpy_keywords
    def std(self: Tensor, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The square root of `var`, with the same `axis`, `keepdims` and `ddof`."""
        return self.var(axis, keepdims, ddof).sqrt()

    def _count(self: Tensor, axis: Axes) -> int:
        if axis is None:
            return self.size
        return math.prod(self.shape[i] for i in as_axes(axis, self.ndim))

    @with_numpy_keywords
    def max(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The largest value over `axis`, or over all. It stays with length 1 if `keepdims`.

        Equal values share the gradient.
        """
        return self._reduce(reductions.reduce_max, axis, keepdims)

    @with_numpy_keywords
    def min(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The least value over `axis`, or over all. It stays with length 1 if `keepdims`.

        Equal values share the gradient.
        """
        return self._reduce(reductions.reduce_min, axis, keepdims)

    @with_numpy_keywords
    def any(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Whether some element over `axis` is true. It stays with length 1 if `keepdims`."""
        truths = self.astype(BOOL)
        return truths.max(axis, keepdims) if self.size else truths.sum(axis, keepdims) > 0

    @with_numpy_keywords
    def all(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Whether every element over `axis` is true. It stays with length 1 if `keepdims`."""
        return ~(~self.astype(BOOL)).any(axis, keepdims)

    @with_numpy_keywords
    def argmax(self: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The first position of the largest element along `axis`, or in the flattened tensor.

        As in NumPy, NaN counts as the largest. The axis stays with length 1 if `keepdims`.
        """
        return self._position(reductions.reduce_max, axis, keepdims)

    @with_numpy_keywords
    def argmin(self: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """As `argmax`, with its `axis` and `keepdims`, but of the least element, or of NaN."""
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
        """Running totals along `axis`, or of the flattened tensor."""
        if axis is None:
            return self.flatten().cumsum(0)
        return self._bind(
            reductions.cumsum, (self._widened(),), (normalize_axis_index(axis, self.ndim),)
        )

    @with_numpy_keywords
    def argsort(self: Tensor, axis: int | None = -1) -> Tensor:
        """The positions that put `axis` in order. Equal elements keep theirs; NaN comes last."""
        if axis is None:
            return self.flatten().argsort()
        rows = self.detach().swapaxes(axis, -1)
        return self._bind(reductions.argsort, (rows,)).swapaxes(axis, -1)

    @with_numpy_keywords
    def sort(self: Tensor, axis: int | None = -1) -> Tensor:
        """The values in rising order along `axis`, as `np.sort` gives them."""
        from rl_toolkit.autodiff.indexing import take_along_axis

        if axis is None:
            return self.flatten().sort()
        return take_along_axis(self, self.argsort(axis), axis)

    def _from_peak(self: Tensor, axis: Axes) -> tuple[Tensor, Tensor]:
        """Floats that are safe to raise e to, and what was taken off them."""
        if self.dtype.kind != "f":  # Integers would wrap, and float32 would merge large ones.
            shifted, peak = self.astype(FLOAT64)._from_peak(axis)
            return shifted.astype(FLOAT32), peak.astype(FLOAT32)
        peak = self.detach().max(axis, keepdims=True)
        peak = self._where(peak.isfinite(), peak, 0)
        return self - peak, peak

    @with_numpy_keywords
    def logsumexp(self: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """log(sum(exp(x))) over `axis`, without overflow. It stays with length 1 if `keepdims`."""
        shifted, peak = self._from_peak(axis)
        logged = shifted.exp().sum(axis, keepdims).log()
        return logged + peak.reshape(logged.shape)

    @with_numpy_keywords
    def softmax(self: Tensor, axis: int = -1) -> Tensor:
        """exp(x), scaled to sum to 1 along `axis`."""
        weights = self._from_peak(axis)[0].exp()
        return weights / weights.sum(axis, keepdims=True)

    @with_numpy_keywords
    def log_softmax(self: Tensor, axis: int = -1) -> Tensor:
        """The logarithm of `softmax` along `axis`, without underflow."""
        shifted, _ = self._from_peak(axis)
        return shifted - shifted.exp().sum(axis, keepdims=True).log()
