"""The loop nests that programs are lowered to, as data. Equal kernels are compiled once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from rl_toolkit.program.ir import DType, Params

MAX_DENSE_STRIDE = 4  # Up to this stride, a load reads the gaps too, which is faster than a gather.


class VectorUnit(NamedTuple):
    vector_bytes: int
    registers: int

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    def panel(self, dtype: DType) -> int:
        """Return the width of a matrix product's tile, in elements."""
        return self.lanes(dtype) * (self.registers // 8)


class Axis(NamedTuple):
    """A loop: its length, and how far each cursor moves per step, in elements."""

    size: int
    strides: tuple[int, ...]


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


class BodyOp(NamedTuple):
    """One operation of a body."""

    name: str
    operands: tuple[int, ...]
    params: Params = ()


class Body(NamedTuple):
    """Fused elementwise steps. Values are numbered: the loads, then the steps."""

    n_loads: int
    steps: tuple[BodyOp, ...]
    stores: tuple[int, ...]


class Kernel:
    @property
    def last_status(self) -> int:
        """The highest failure status that the kernel can return, or 0 if it has no assertion."""
        return 0

    def divisible(self) -> tuple[Axis, float] | None:
        """Return an axis that threads can split, and the kernel's rough cycle count, or None."""
        return None

    def shortened(self, size: int) -> Kernel:
        """Return the kernel with `size` steps along the axis that `divisible` returned."""
        raise NotImplementedError


@dataclass(frozen=True)
class LoopKernel(Kernel):
    """A loop nest that runs a body, one of whose values may feed a reduction.

    The cursors are the loads, then the stores, then the reduction's result.

    Attributes:
        across: Whether SIMD lanes lie along the last reduced axis instead of the last kept one.
        reduction: The rule that combines elements, and the number of the value that it combines.
    """

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    across: bool
    width: int
    body: Body
    reduction: tuple[str, int] | None = None

    def divisible(self) -> tuple[Axis, float] | None:
        moves = count(self.kept + self.reduced) * (self.body.n_loads + len(self.body.stores))
        return (self.kept[0], moves / 4) if self.kept else None

    def shortened(self, size: int) -> LoopKernel:
        return replace(self, kept=(self.kept[0]._replace(size=size), *self.kept[1:]))


@dataclass(frozen=True)
class Contraction(Kernel):
    """The kernel c = sum over `depth` of a * b, computed one tile of registers at a time.

    `a` is read one number at a time, so it may have any strides, which lets a convolution read its
    image in place. `b` and `c` are contiguous along `columns`.

    Attributes:
        by_rows: Whether tiles advance along each band of rows instead of down each panel of
            columns.
        finish: An epilogue that computes `c`, and which of its loads is the sum.
        prefetch: How many elements ahead of each read of `a` to prefetch, or 0 for no prefetching.
    """

    outer: tuple[Axis, ...]
    rows: Axis
    columns: Axis
    depth: tuple[Axis, ...]
    accumulate: bool = False
    by_rows: bool = False
    finish: tuple[Body, int] | None = None
    prefetch: int = 0

    @property
    def _split(self) -> int:
        """The index of the loop that threads share, in `outer` followed by `rows`.

        Loops that add into the same results are passed over. A loop of one step is not, since its
        stride says nothing, and the loops after it may write results that overlap.
        """
        kept = (i for i, x in enumerate(self.outer) if x.strides[2] or x.size == 1)
        return next(kept, len(self.outer))

    def divisible(self) -> tuple[Axis, float] | None:
        axes = (*self.outer, self.rows, self.columns, *self.depth)
        return (axes[self._split], count(axes) / 24) if axes[self._split].strides[2] else None

    def shortened(self, size: int) -> Contraction:
        loops = [*self.outer, self.rows]
        loops[self._split] = loops[self._split]._replace(size=size)
        return replace(self, outer=tuple(loops[:-1]), rows=loops[-1])


@dataclass(frozen=True)
class Transposition(Kernel):
    """A copy that reads along one axis and writes along another, a square at a time.

    Attributes:
        prefetch: How many elements ahead of each write to prefetch, or 0 for no prefetching.
    """

    outer: tuple[Axis, ...]
    read: Axis
    written: Axis
    prefetch: int = 0


@dataclass(frozen=True)
class MoveRows(Kernel):
    """Copies rows between a table, at clamped row numbers, and a dense array of rows.

    The `mode` "take" reads the table, and "set" and "add" write it.
    """

    count: int
    table_rows: int
    row_size: int
    mode: str


@dataclass(frozen=True)
class CumulativeSum(Kernel):
    """Running sums along one axis, for a vector of other positions at a time."""

    others: tuple[Axis, ...]
    along: Axis


@dataclass(frozen=True)
class Sort(Kernel):
    """Merge-sorts the positions of each row of keys, alternating between two scratch rows."""

    rows: int
    length: int

    @property
    def passes(self) -> int:
        return max(1, (self.length - 1).bit_length())


@dataclass(frozen=True)
class Assertion(Kernel):
    """Ends the program with `status` unless its operand is true. The entry function inlines it."""

    status: int

    @property
    def last_status(self) -> int:
        return self.status
