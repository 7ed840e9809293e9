"""Runs programs one NumPy call at a time. The other back ends must agree with this one."""

from collections.abc import Sequence

import numpy as np

from rl_toolkit.devices.base import Cell, Runner, Task
from rl_toolkit.program.ir import Array, Params, Primitive


def apply(op: Primitive, operands: Sequence[Array], params: Params) -> Array:
    return np.asarray(op.kernel(*operands, *params))


class NumPyRunner(Runner):
    def __init__(self, task: Task, cells: Sequence[Cell]) -> None:
        super().__init__(task)
        self._task = task
        self._cells = cells

    def run(self) -> None:
        inputs = [*self.arguments, *(cell._data for cell in self._cells)]
        with np.errstate(all="ignore"):
            # An output may be a view of a cell that is about to be overwritten.
            outputs = [x.copy() for x in self._task.program.evaluate(inputs, apply)]
        for cell, value in zip(self._cells, outputs[: self._task.n_writes], strict=False):
            cell._data[...] = value
        self.results = outputs[self._task.n_writes :]
