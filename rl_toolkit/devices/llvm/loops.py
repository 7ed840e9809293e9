"""Emits fused elementwise loops, and their reductions."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from rl_toolkit.devices.llvm.arithmetic import RULES
from rl_toolkit.devices.llvm.emit import Cursor, Function, Reg
from rl_toolkit.devices.native.kernels import Axis, Body, CumulativeSum, LoopKernel, count
from rl_toolkit.program.ir import BOOL, FLOAT32, FLOAT64, DType


def emit_body(body: Body, loaded: list[Reg]) -> list[Reg]:
    """Emit a loop body, and return the registers of all its values."""
    values = list(loaded)
    for name, operands, params in body.steps:
        values.append(RULES[name](*(values[i] for i in operands), *params))
    return values


def _run(body: Body, at: list[Cursor], lanes: int, axis: Axis) -> list[Reg]:
    values = emit_body(body, [at[i].load(lanes, axis.strides[i]) for i in range(body.n_loads)])
    for i, value in enumerate(body.stores, body.n_loads):
        at[i].store(values[value], axis.strides[i])
    return values


def emit_loop(f: Function, loop: LoopKernel, cursors: list[Cursor]) -> None:
    if loop.across:
        with f.nest(loop.kept, cursors) as at:
            at[-1].store(_reduce_across(f, loop, at))
        return
    *outer, inner = loop.kept
    with f.nest(outer, cursors) as row:
        for at, lanes in f.chunks(inner, loop.width, row):
            if loop.reduction:
                at[-1].store(_reduce_along(f, loop, at, lanes), inner.strides[-1])
            else:
                _run(loop.body, at, lanes, inner)


def _reduce_along(f: Function, loop: LoopKernel, cursors: list[Cursor], lanes: int) -> Reg:
    assert loop.reduction
    (combine, value), length = loop.reduction, count(loop.reduced)
    total = accumulator_for(combine, cursors[-1].dtype, length)
    registers = total.start(f, lanes)
    with f.nest(loop.reduced, cursors, registers) as at:
        registers[:] = total.take(registers, _run(loop.body, at, lanes, loop.kept[-1])[value])
    return total.result(registers)


def _reduce_across(f: Function, loop: LoopKernel, cursors: list[Cursor]) -> Reg:
    assert loop.reduction
    (combine, value), (*outer, inner) = loop.reduction, loop.reduced
    length = count(outer) * math.ceil(inner.size / loop.width)
    total = accumulator_for(combine, cursors[-1].dtype, length)
    registers, places = list[Reg](), dict[int, slice]()
    for lanes in sorted({min(loop.width, inner.size), inner.size % loop.width} - {0}):
        start = total.start(f, lanes)
        places[lanes] = slice(len(registers), len(registers) + len(start))
        registers += start
    with f.nest(outer, cursors, registers) as row:
        for at, lanes in f.chunks(inner, loop.width, row, registers):
            x = _run(loop.body, at, lanes, inner)[value]
            registers[places[lanes]] = total.take(registers[places[lanes]], x)
    ends = [_folded(total.result(registers[place]), total) for place in places.values()]
    return functools.reduce(total.rule, ends)


def _folded(x: Reg, total: Accumulator) -> Reg:
    """Reduce the SIMD lanes of a vector to one value."""
    while x.lanes > 1:
        half = 1 << (x.lanes - 1).bit_length() - 1
        x = total.rule(x.pick(range(half)), x.pick(range(half, 2 * half), total.identity))
    return x


def emit_cumsum(f: Function, scan: CumulativeSum, cursors: list[Cursor]) -> None:
    *outer, inner = scan.others or (Axis(1, (0, 0)),)
    with f.nest(outer, cursors) as row:
        for at, lanes in f.chunks(inner, f.machine.lanes(cursors[1].dtype), row):
            total = [f.literal(0, cursors[1].dtype, lanes)]
            with f.nest([scan.along], at, total) as (source, target):
                total[0] = total[0] + source.load(lanes, inner.strides[0])
                target.store(total[0], inner.strides[1])


_SHORT = 256  # Up to this many additions in a row, rounding errors stay near NumPy's.


def _identity(combine: str, dtype: DType) -> Any:
    if combine == "add":
        return 0
    if dtype == BOOL:
        return combine == "minimum"
    if dtype.kind == "f":
        return math.inf if combine == "minimum" else -math.inf
    return np.iinfo(dtype).max if combine == "minimum" else np.iinfo(dtype).min


class Accumulator:
    def __init__(self, combine: str, dtype: DType) -> None:
        self.rule, self.identity, self.dtype = RULES[combine], _identity(combine, dtype), dtype

    def start(self, f: Function, lanes: int) -> list[Reg]:
        return [f.literal(self.identity, self.dtype, lanes)]

    def take(self, registers: list[Reg], x: Reg) -> list[Reg]:
        return [self.rule(registers[0], x)]

    def result(self, registers: list[Reg]) -> Reg:
        return registers[0]


class _Widened(Accumulator):
    def start(self, f: Function, lanes: int) -> list[Reg]:
        return [f.literal(0, FLOAT64, lanes)]

    def take(self, registers: list[Reg], x: Reg) -> list[Reg]:
        return [registers[0] + x.cast(FLOAT64)]

    def result(self, registers: list[Reg]) -> Reg:
        return registers[0].cast(self.dtype)


class _Compensated(Accumulator):
    """A sum that also accumulates its rounding errors, which Knuth's TwoSum gives exactly."""

    def start(self, f: Function, lanes: int) -> list[Reg]:
        return 2 * super().start(f, lanes)

    def take(self, registers: list[Reg], x: Reg) -> list[Reg]:
        total, lost = registers
        new = total + x
        taken = new - total
        return [new, lost + ((total - (new - taken)) + (x - taken))]

    def result(self, registers: list[Reg]) -> Reg:
        total, lost = registers
        return lost.equals(lost).select(total + lost, total)  # An infinite total loses NaN.


def accumulator_for(combine: str, dtype: DType, length: int) -> Accumulator:
    """Return an accumulator that is accurate enough for `length` elements in a row."""
    if combine != "add" or dtype.kind != "f" or length <= _SHORT:
        return Accumulator(combine, dtype)
    return _Widened(combine, dtype) if dtype == FLOAT32 else _Compensated(combine, dtype)
