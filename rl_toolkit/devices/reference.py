"""Runs programs one NumPy call at a time. The other back ends must agree with this one."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rl_toolkit.devices.base import Cell, Runner, Task
from rl_toolkit.program.ir import Instruction, Program
from rl_toolkit.program.loops import on_arrays
from rl_toolkit.program.shaping import put, reshape


def _rows_put_in_place(task: Task) -> tuple[Program, list[int]]:
    """A program that gives no whole copy of state that only has rows replaced, and those cells.

    Their new rows stand in their place among the outputs, and the rows' numbers come last.
    """
    program, first = task.program, len(task.program.inputs)
    instructions, outputs, cells = list(program.instructions), list(program.outputs), []
    uses = Counter([*outputs, *(i for x in instructions for i in x.operands)])
    for cell, value in enumerate(outputs[: task.n_writes]):
        if value < first or uses[value] > 1:
            continue
        op, operands, params, type_ = instructions[value - first]
        if op is put and params == (False,) and operands[0] == task.n_arguments + cell:
            base, rows, outputs[cell] = operands
            instructions[value - first] = Instruction(reshape, (base,), (type_.shape,), type_)
            outputs.append(rows)
            cells.append(cell)
    return Program(program.inputs, instructions, outputs), cells


class NumPyRunner(Runner):
    def __init__(self, task: Task, cells: Sequence[Cell]) -> None:
        super().__init__(task)
        self._task, self._cells = task, cells
        self._program, self._put = _rows_put_in_place(task)

    def run(self) -> None:
        inputs = [*self.arguments, *(cell._data for cell in self._cells)]
        with np.errstate(all="ignore"):
            # An output may be a view of a cell that is about to be overwritten.
            outputs = [x.copy() for x in self._program.evaluate(inputs, on_arrays)]
        n_writes, n_outputs = self._task.n_writes, len(self._task.program.outputs)
        rows = dict(zip(self._put, outputs[n_outputs:], strict=True))
        for i, cell in enumerate(self._cells[:n_writes]):
            place = rows[i].clip(0, len(cell._data) - 1) if i in rows else ...
            cell._data[place] = outputs[i]
        self.results = outputs[n_writes:n_outputs]
