"""Strided views of buffers. Reshaping, transposing, slicing and broadcasting only change a view."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rl_toolkit.devices.native.kernels import Axis
from rl_toolkit.program.ir import DType, Shape, Type

IOTA = "iota"
CACHE_BYTES, _LINE_BYTES = 512 << 10, 64  # A small L2 cache, and one of its lines.


@dataclass(eq=False)
class Buffer:
    """A block of memory. `slot` is its place in the pointer table, where 0 is the shared arena."""

    nbytes: int
    slot: int = 0
    offset: int = 0


@dataclass(frozen=True)
class View:
    """A strided view. `source` is a buffer, the bytes of a constant, or `IOTA` for a range."""

    source: Buffer | bytes | str
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def fresh(type_: Type, order: Sequence[int] | None = None, slot: int = 0) -> View:
        """Return a view of a new buffer whose axes lie in memory in `order`, outermost first."""
        strides, stride = [0] * len(type_.shape), 1
        for axis in reversed(range(len(strides)) if order is None else order):
            if type_.shape[axis] != 1:
                strides[axis] = stride
                stride *= type_.shape[axis]
        buffer = Buffer(type_.size * type_.dtype.itemsize, slot)
        return View(buffer, type_.dtype, type_.shape, tuple(strides))

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def in_memory(self) -> bool:
        return isinstance(self.source, Buffer)

    @property
    def distinct(self) -> int:
        """The number of different elements, not counting those repeated by broadcasting."""
        return math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def overflows_cache(self) -> bool:
        return self.distinct * self.dtype.itemsize > CACHE_BYTES

    @property
    def per_cache_line(self) -> int:
        return _LINE_BYTES // self.dtype.itemsize

    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis] or math.inf))

    def transpose(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(values[i] for i in order) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> View:
        return replace(
            self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides
        )

    def window(self, spans: Sequence[range]) -> View:
        pairs = list(zip(spans, self.strides, strict=True))
        return replace(
            self,
            shape=tuple(map(len, spans)),
            strides=tuple(span.step * stride * (len(span) > 1) for span, stride in pairs),
            offset=self.offset + sum(span.start * stride for span, stride in pairs),
        )

    def row(self) -> View:
        """Return the view of the first row."""
        return replace(self, shape=self.shape[1:], strides=self.strides[1:])

    def backwards(self) -> View:
        return self.window([range(self.shape[0])[::-1], *map(range, self.shape[1:])])

    def in_slot(self, slot: int) -> View:
        """Return the view as seen by code that has its first element's address in `slot`."""
        return replace(self, source=Buffer(self.type.size * self.dtype.itemsize, slot), offset=0)

    def reshape(self, shape: Shape) -> View | None:
        """Return the reshaped view, or None if the elements would have to move."""
        runs = merged(Axis(n, (s,)) for n, s in zip(self.shape, self.strides, strict=True))
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride if size > 1 else 0)
            left, stride = left // size, stride * size
        return replace(self, shape=shape, strides=tuple(reversed(strides)))


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Return the same iteration in as few loops as possible."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].strides == tuple(s * axis.size for s in axis.strides):
            result[-1] = Axis(result[-1].size * axis.size, axis.strides)
        elif axis.size != 1:
            result.append(axis)
    return result


def axes_of(views: Sequence[View], order: Iterable[int]) -> list[Axis]:
    """Return the loops that walk several views of one shape together."""
    return merged(Axis(views[0].shape[i], tuple(v.strides[i] for v in views)) for i in order)
