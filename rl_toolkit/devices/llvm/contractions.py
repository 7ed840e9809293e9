"""Emits the one kernel behind all products and convolutions."""

import math
from collections.abc import Iterator, Sequence

from rl_toolkit.devices.llvm.emit import Cursor, Function, Reg, moved
from rl_toolkit.devices.llvm.loops import emit_body
from rl_toolkit.devices.native.kernels import Axis, Contraction, count
from rl_toolkit.program.ir import FLOAT64

_DEEP, _BLOCK = 4096, 512


def emit_contraction(f: Function, kernel: Contraction, cursors: list[Cursor]) -> None:
    lanes = f.machine.lanes(cursors[2].dtype)
    vectors = -(-min(kernel.columns.size, f.machine.panel(cursors[2].dtype)) // lanes)
    # Each row's address takes a general register, so more than 8 may spill. But a tile that
    # is one vector wide gains more from further sums, which hide the latency of their additions.
    most = min((f.machine.registers - vectors - 1) // vectors, 8 if vectors > 1 else 14)
    height = math.ceil(kernel.rows.size / math.ceil(kernel.rows.size / most))
    with f.nest(kernel.outer, cursors) as start:
        for at, rows, columns in _tiles(f, kernel, start, height, vectors * lanes):
            widths = [min(lanes, columns - j) for j in range(0, columns, lanes)]
            _tile(f, kernel, at, rows, widths)


def _tiles(
    f: Function, kernel: Contraction, cursors: list[Cursor], height: int, width: int
) -> Iterator[tuple[list[Cursor], int, int]]:
    if kernel.by_rows:
        for band, rows in f.chunks(kernel.rows, height, cursors):
            for at, columns in f.chunks(kernel.columns, width, band):
                yield at, rows, columns
    else:
        for panel, columns in f.chunks(kernel.columns, width, cursors):
            for at, rows in f.chunks(kernel.rows, height, panel):
                yield at, rows, columns


def _tile(
    f: Function, kernel: Contraction, cursors: list[Cursor], rows: int, widths: Sequence[int]
) -> None:
    dtype = cursors[2].dtype
    if dtype.kind == "f" and count(kernel.depth) > _DEEP:
        sums = _sums_in_blocks(f, kernel, cursors[:3], rows, widths)
    else:
        sums = _sums(f, kernel, cursors[:3], rows, widths, kernel.depth)
    for k, total in enumerate(sums):
        row, column = divmod(k, len(widths))
        _, _, c, *others = moved(
            moved(cursors, kernel.rows, row), kernel.columns, column * widths[0]
        )
        if kernel.accumulate:
            total += c.load(total.lanes)
        if kernel.finish:
            (body, place), strides = kernel.finish, kernel.columns.strides[3:]
            loaded = [x.load(total.lanes, s) for x, s in zip(others, strides, strict=True)]
            total = emit_body(body, [*loaded[:place], total, *loaded[place:]])[body.stores[0]]
        c.store(total)


def _sums(
    f: Function,
    kernel: Contraction,
    at: list[Cursor],
    rows: int,
    widths: Sequence[int],
    depth: Sequence[Axis],
) -> list[Reg]:
    sums = [f.literal(0, at[2].dtype, width) for _ in range(rows) for width in widths]
    with f.nest(depth, at, sums) as (a, b, _):
        if kernel.prefetch:
            (a + kernel.prefetch).prefetch()
        right = [(b + j * widths[0]).load(width) for j, width in enumerate(widths)]
        for i in range(rows):
            left = (a + i * kernel.rows.strides[0]).load()
            spread = {width: left.splat(width) for width in dict.fromkeys(widths)}
            for k, vector in enumerate(right, i * len(right)):
                sums[k] = sums[k] + spread[vector.lanes] * vector
    return sums


def _sums_in_blocks(
    f: Function, kernel: Contraction, cursors: list[Cursor], rows: int, widths: Sequence[int]
) -> list[Reg]:
    """Sum in blocks that are added in float64, since one long sum would lose its late terms."""
    at = next(i for i in range(len(kernel.depth)) if count(kernel.depth[i + 1 :]) <= _BLOCK)
    outer, split, inner = kernel.depth[:at], kernel.depth[at], kernel.depth[at + 1 :]
    totals = [f.literal(0, FLOAT64, width) for _ in range(rows) for width in widths]
    with f.nest(outer, cursors, totals) as start:
        for block, size in f.chunks(split, _BLOCK // count(inner), start, totals):
            sums = _sums(f, kernel, block, rows, widths, [split._replace(size=size), *inner])
            totals[:] = [x + y.cast(FLOAT64) for x, y in zip(totals, sums, strict=True)]
    return [total.cast(cursors[2].dtype) for total in totals]
