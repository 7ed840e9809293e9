"""The loop nests that programs are lowered to. Equal kernels are compiled once."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rl_toolkit.devices.llvm.arithmetic import RULES
from rl_toolkit.devices.llvm.emit import Axis, Cursor, Function, Pointer, Reg
from rl_toolkit.devices.llvm.totals import Total, total_for
from rl_toolkit.program.ir import FLOAT64, Params

_DEEP, _BLOCK = 4096, 512


class Kernel(ABC):
    @abstractmethod
    def emit(self, f: Function, cursors: list[Cursor]) -> None: ...

    def divisible(self) -> tuple[Axis, float] | None:
        """An axis whose steps write apart from each other, and the kernel's rough cycle count."""
        return None

    def shortened(self, size: int) -> Kernel:
        """The kernel with `size` steps along that axis."""
        raise NotImplementedError


class Step(NamedTuple):
    """One operation of a fused body. Values are numbered: the loads, then the steps."""

    name: str
    operands: tuple[int, ...]
    params: Params = ()


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _folded(x: Reg, total: Total) -> Reg:
    """The lanes combined into one."""
    while x.lanes > 1:
        half = 1 << (x.lanes - 1).bit_length() - 1
        x = total.rule(x.pick(range(half)), x.pick(range(half, 2 * half), total.identity))
    return x


@dataclass(frozen=True)
class Loop(Kernel):
    """Fused elementwise steps, of which one may feed a reduction.

    The cursors are the loads, then the stores, then the reduction's result.
    """

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    across: bool
    """Whether vector lanes lie along the last reduced axis, and not the last kept one."""
    width: int
    n_loads: int
    steps: tuple[Step, ...]
    stores: tuple[int, ...]
    reduction: tuple[str, int] | None = None
    """The rule that combines elements, and the value that it combines."""

    def emit(self, f: Function, cursors: list[Cursor]) -> None:
        if self.across:
            with f.nest(self.kept, cursors) as at:
                at[-1].store(self._reduce_across(f, at))
            return
        *outer, inner = self.kept
        with f.nest(outer, cursors) as row:
            for at, lanes in f.chunks(inner, self.width, row):
                if self.reduction:
                    at[-1].store(self._reduce_along(f, at, lanes), inner.strides[-1])
                else:
                    self._body(at, lanes, inner)

    def _body(self, at: list[Cursor], lanes: int, axis: Axis) -> list[Reg]:
        values = [at[i].load(lanes, axis.strides[i]) for i in range(self.n_loads)]
        for name, operands, params in self.steps:
            values.append(RULES[name](*(values[i] for i in operands), *params))
        for i, value in enumerate(self.stores, self.n_loads):
            at[i].store(values[value], axis.strides[i])
        return values

    def _reduce_along(self, f: Function, cursors: list[Cursor], lanes: int) -> Reg:
        assert self.reduction
        (combine, value), length = self.reduction, _count(self.reduced)
        total = total_for(combine, cursors[-1].dtype, length)
        registers = total.start(f, lanes)
        with f.nest(self.reduced, cursors, registers) as at:
            registers[:] = total.take(registers, self._body(at, lanes, self.kept[-1])[value])
        return total.result(registers)

    def _reduce_across(self, f: Function, cursors: list[Cursor]) -> Reg:
        assert self.reduction
        (combine, value), (*outer, inner) = self.reduction, self.reduced
        length = _count(outer) * math.ceil(inner.size / self.width)
        total = total_for(combine, cursors[-1].dtype, length)
        registers, places = list[Reg](), dict[int, slice]()
        for lanes in sorted({min(self.width, inner.size), inner.size % self.width} - {0}):
            start = total.start(f, lanes)
            places[lanes] = slice(len(registers), len(registers) + len(start))
            registers += start
        with f.nest(outer, cursors, registers) as row:
            for at, lanes in f.chunks(inner, self.width, row, registers):
                x = self._body(at, lanes, inner)[value]
                registers[places[lanes]] = total.take(registers[places[lanes]], x)
        ends = [_folded(total.result(registers[place]), total) for place in places.values()]
        return functools.reduce(total.rule, ends)

    def divisible(self) -> tuple[Axis, float] | None:
        elements = math.prod(axis.size for axis in (*self.kept, *self.reduced))
        return (
            (self.kept[0], elements * (self.n_loads + len(self.stores)) / 4) if self.kept else None
        )

    def shortened(self, size: int) -> Loop:
        return replace(self, kept=(self.kept[0]._replace(size=size), *self.kept[1:]))


@dataclass(frozen=True)
class Contraction(Kernel):
    """c = sum over `depth` of a * b, a tile of registers at a time.

    `a` is read one number at a time, so it may have any strides: that is what lets a convolution
    read its image in place. `b` and `c` are contiguous along `columns`.
    """

    outer: tuple[Axis, ...]
    rows: Axis
    columns: Axis
    depth: tuple[Axis, ...]
    accumulate: bool = False

    def emit(self, f: Function, cursors: list[Cursor]) -> None:
        lanes = f.machine.lanes(cursors[2].dtype)
        vectors = min(-(-self.columns.size // lanes), f.machine.registers // 8)
        # Each row's address takes a general register, so more than 8 would spill.
        most = min((f.machine.registers - vectors - 1) // vectors, 8)
        height = math.ceil(self.rows.size / math.ceil(self.rows.size / most))
        with f.nest(self.outer, cursors) as start:
            for at, rows, columns in self._tiles(f, start, height, vectors * lanes):
                widths = [min(lanes, columns - j) for j in range(0, columns, lanes)]
                self._tile(f, at, rows, widths)

    def _tiles(
        self, f: Function, cursors: list[Cursor], height: int, width: int
    ) -> Iterator[tuple[list[Cursor], int, int]]:
        depth = math.prod(axis.size for axis in self.depth)
        if self.columns.size > 512 and depth * self.columns.size <= 1 << 17:
            # All of b stays in cache, so c can be written in the order that it lies in memory.
            for band, rows in f.chunks(self.rows, height, cursors):
                for at, columns in f.chunks(self.columns, width, band):
                    yield at, rows, columns
        else:
            for panel, columns in f.chunks(self.columns, width, cursors):
                for at, rows in f.chunks(self.rows, height, panel):
                    yield at, rows, columns

    def _tile(self, f: Function, cursors: list[Cursor], rows: int, widths: Sequence[int]) -> None:
        dtype = cursors[2].dtype
        if dtype.kind == "f" and _count(self.depth) > _DEEP:
            sums = self._sums_in_blocks(f, cursors, rows, widths)
        else:
            sums = self._sums(f, cursors, rows, widths, self.depth)
        for k, total in enumerate(sums):
            row, column = divmod(k, len(widths))
            c = cursors[2] + (row * self.rows.strides[2] + column * widths[0])
            c.store(total + c.load(total.lanes) if self.accumulate else total)

    def _sums(
        self, f: Function, at: list[Cursor], rows: int, widths: Sequence[int], depth: Sequence[Axis]
    ) -> list[Reg]:
        sums = [f.literal(0, at[2].dtype, width) for _ in range(rows) for width in widths]
        with f.nest(depth, at, sums) as (a, b, _):
            right = [(b + j * widths[0]).load(width) for j, width in enumerate(widths)]
            for i in range(rows):
                left = (a + i * self.rows.strides[0]).load()
                spread = {width: left.splat(width) for width in dict.fromkeys(widths)}
                for k, vector in enumerate(right, i * len(right)):
                    sums[k] = sums[k] + spread[vector.lanes] * vector
        return sums

    def _sums_in_blocks(
        self, f: Function, cursors: list[Cursor], rows: int, widths: Sequence[int]
    ) -> list[Reg]:
        """One long chain of additions would lose its late terms, so blocks add up in float64."""
        at = next(i for i in range(len(self.depth)) if _count(self.depth[i + 1 :]) <= _BLOCK)
        outer, split, inner = self.depth[:at], self.depth[at], self.depth[at + 1 :]
        totals = [f.literal(0, FLOAT64, width) for _ in range(rows) for width in widths]
        with f.nest(outer, cursors, totals) as start:
            for block, size in f.chunks(split, _BLOCK // _count(inner), start, totals):
                sums = self._sums(f, block, rows, widths, [split._replace(size=size), *inner])
                totals[:] = [x + y.cast(FLOAT64) for x, y in zip(totals, sums, strict=True)]
        return [total.cast(cursors[2].dtype) for total in totals]

    def divisible(self) -> tuple[Axis, float] | None:
        axes = (*self.outer, self.rows, self.columns, *self.depth)
        return (axes[0], math.prod(axis.size for axis in axes) / 24) if axes[0].strides[2] else None

    def shortened(self, size: int) -> Contraction:
        if self.outer:
            return replace(self, outer=(self.outer[0]._replace(size=size), *self.outer[1:]))
        return replace(self, rows=self.rows._replace(size=size))


@dataclass(frozen=True)
class MoveRows(Kernel):
    """Copies rows between a table, at clamped row numbers, and a dense list of rows."""

    count: int
    table_rows: int
    row_size: int
    mode: str
    """The mode "take" reads the table; "set" and "add" write it."""

    def emit(self, f: Function, cursors: list[Cursor]) -> None:
        with f.nest([Axis(self.count, (0, 1, self.row_size))], cursors) as (table, numbers, dense):
            number = numbers.load()
            last = self.table_rows - 1
            row: Pointer = (
                table + (number < 0).select(0, (number > last).select(last, number)) * self.row_size
            )
            width = f.machine.vector_bytes // row.dtype.itemsize
            for (there, here), lanes in f.chunks(Axis(self.row_size, (1, 1)), width, [row, dense]):
                if self.mode == "take":
                    here.store(there.load(lanes))
                elif self.mode == "set":
                    there.store(here.load(lanes))
                else:
                    there.store(there.load(lanes) + here.load(lanes))


@dataclass(frozen=True)
class Scan(Kernel):
    """Running sums along one axis, for a vector of other positions at a time."""

    others: tuple[Axis, ...]
    along: Axis

    def emit(self, f: Function, cursors: list[Cursor]) -> None:
        *outer, inner = self.others or (Axis(1, (0, 0)),)
        with f.nest(outer, cursors) as row:
            for at, lanes in f.chunks(inner, f.machine.lanes(cursors[1].dtype), row):
                total = [f.literal(0, cursors[1].dtype, lanes)]
                with f.nest([self.along], at, total) as (source, target):
                    total[0] = total[0] + source.load(lanes, inner.strides[0])
                    target.store(total[0], inner.strides[1])


@dataclass(frozen=True)
class Assertion(Kernel):
    """Ends the program with `status` unless its operand is true. The entry function inlines it."""

    status: int

    def emit(self, f: Function, cursors: list[Cursor]) -> None:
        f.when(cursors[0].load().equals(False), f"ret i32 {self.status}")
