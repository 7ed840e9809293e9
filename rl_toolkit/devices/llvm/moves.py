"""Emits the kernels that move elements: row gathers and scatters, sorting and transposition."""

from collections.abc import Iterator

from rl_toolkit.devices.llvm.emit import Cursor, Function, Pointer, Reg, moved
from rl_toolkit.devices.native.kernels import Axis, MoveRows, Sort, Transposition
from rl_toolkit.program.ir import INT64


def emit_rows(f: Function, kernel: MoveRows, cursors: list[Cursor]) -> None:
    with f.nest([Axis(kernel.count, (0, 1, kernel.row_size))], cursors) as (table, numbers, dense):
        number = numbers.load()
        last = kernel.table_rows - 1
        row: Pointer = (
            table + (number < 0).select(0, (number > last).select(last, number)) * kernel.row_size
        )
        width = f.machine.vector_bytes // row.dtype.itemsize
        for (there, here), lanes in f.chunks(Axis(kernel.row_size, (1, 1)), width, [row, dense]):
            if kernel.mode == "take":
                here.store(there.load(lanes))
            elif kernel.mode == "set":
                there.store(here.load(lanes))
            else:
                there.store(there.load(lanes) + here.load(lanes))


def emit_sort(f: Function, sort: Sort, cursors: list[Cursor]) -> None:
    n, zero = sort.length, f.literal(0, INT64)
    with f.nest([Axis(sort.rows, (n, 2 * n))], cursors) as (keys, positions):
        with f.loop(n, []) as k:
            (positions + k).store(zero + k)
        width = [zero + 1]
        with f.loop(sort.passes, width) as done:
            odd = (zero + done) & 1
            _merge(f, keys, positions + odd * n, positions + (odd ^ 1) * n, width[0], n)
            width[0] = width[0] * 2


def _merge(
    f: Function, keys: Pointer, source: Pointer, target: Pointer, width: Reg, n: int
) -> None:
    """Merge each pair of sorted runs of length `width`, without branching on the keys."""

    def at_most(x: Reg, limit: int) -> Reg:
        return (x < limit).select(x, limit)

    heads = [width.like(0)] * 2
    with f.loop(n, heads) as step:
        k = width.like(step)
        first = k & -(width * 2)
        middle, end = at_most(first + width, n), at_most(first + width * 2, n)
        i, j = k.equals(first).select(first, heads[0]), k.equals(first).select(middle, heads[1])
        left, right = ((source + at_most(x, n - 1)).load() for x in (i, j))
        a, b = (keys + left).load(), (keys + right).load()
        overtakes = (b < a) | (b.equals(b) & (a.equals(a) ^ True))
        from_right = (middle <= i) | ((j < end) & overtakes)
        (target + k).store(from_right.select(right, left))
        heads[:] = from_right.select(i, i + 1), from_right.select(j + 1, j)


def emit_transposition(f: Function, kernel: Transposition, cursors: list[Cursor]) -> None:
    read, written = kernel.read, kernel.written
    side = 8 if min(read.size, written.size, f.machine.vector_bytes // 4) >= 8 else 4
    with f.nest(kernel.outer, cursors) as start:
        for band in _squares(f, written, side, start):
            for source, target in _squares(f, read, side, band):
                rows = [(source + i * written.strides[0]).load(side) for i in range(side)]
                for i, row in enumerate(_transposed(rows)):
                    place = target + i * read.strides[1]
                    place.store(row)
                    if kernel.prefetch:
                        (place + kernel.prefetch).prefetch()


def _squares(f: Function, axis: Axis, side: int, cursors: list[Cursor]) -> Iterator[list[Cursor]]:
    """Loop over an axis in steps of `side`. The last step overlaps if the axis is no multiple."""
    with f.loop(-(-axis.size // side), []) as i:
        first, last = f.literal(side, INT64) * i, axis.size - side
        yield moved(
            cursors, axis, (first < last).select(first, last) if axis.size % side else first
        )


def _transposed(rows: list[Reg]) -> list[Reg]:
    """Transpose a square in registers. Each round swaps one bit of the row and column numbers."""
    n = len(rows)
    for bit in (1 << k for k in range(n.bit_length() - 1)):
        low = [n + j - bit if j & bit else j for j in range(n)]
        high = [n + j if j & bit else j + bit for j in range(n)]
        rows = [rows[i & ~bit].mix(rows[i | bit], high if i & bit else low) for i in range(n)]
    return rows
