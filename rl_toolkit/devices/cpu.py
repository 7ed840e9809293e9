"""The CPU device, which compiles programs with LLVM, or else runs them with NumPy."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from rl_toolkit.devices.base import Cell, Device, Executable, Runner, Task
from rl_toolkit.errors import logger
from rl_toolkit.program.cache import Cache
from rl_toolkit.program.ir import Array, Instruction, Program
from rl_toolkit.program.loops import on_arrays
from rl_toolkit.program.shaping import put, reshape


def _rows_put_in_place(task: Task) -> tuple[Program, list[int]]:
    """Rewrite a program so that state which only has rows replaced is not copied whole.

    Return the program and those cells. Each such cell's output becomes its new rows, and the row
    numbers are appended to the outputs.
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
    """Runs a program one NumPy call at a time. The other back ends must agree with this one."""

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


# Machine code is not cached on disk. That would save a run under a second, and would load code
# from a writable folder.
executables: Cache[Executable] = Cache(128)
_reported: set[str] = set()


def _on_numpy(task: Task, threads: int) -> Executable:
    return functools.partial(NumPyRunner, task)


@functools.cache
def _compiler() -> Callable[[Task, int], Executable]:
    try:
        from rl_toolkit.devices.llvm.engine import NativeCode, host

        host()
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        _fall_back("be loaded", error)
        return _on_numpy
    return NativeCode


def _compiled(task: Task, threads: int) -> Executable:
    try:
        return _compiler()(task, threads)
    except (RuntimeError, AttributeError) as error:  # An llvmlite may be too old, or too new.
        _fall_back("compile a program", error)
        return _on_numpy(task, threads)


def _fall_back(failure: str, error: Exception) -> None:
    if failure not in _reported:
        _reported.add(failure)
        logger.warning(
            "LLVM could not %s (%s); running on NumPy, which is slower.",
            failure,
            " ".join(str(error).split())[:200],
        )


class Processor(Device):
    def put(self, array: Array) -> Array:
        return array

    apply = staticmethod(on_arrays)

    def compile(self, task: Task, threads: int = 1) -> Executable:
        return executables.get((task, threads), lambda: _compiled(task, threads))


CPU = Processor("cpu")
