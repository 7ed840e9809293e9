"""Emits the kernels that move elements about."""

from rl_toolkit.devices.llvm.emit import Cursor, Function, Pointer
from rl_toolkit.devices.native.kernels import Axis, MoveRows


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
