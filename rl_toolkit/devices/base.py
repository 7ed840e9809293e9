"""The interface that every back end implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from rl_toolkit.devices.control_flow import Statement
from rl_toolkit.program.ir import Array, DType, Params, Primitive, Program

DeviceArray = Any  # A device's own array type.


class Cell(Protocol):
    """A holder of an array that a program reads and may replace, such as a `Variable`."""

    _data: DeviceArray


class Task(NamedTuple):
    """A program, together with which of its inputs and outputs are state.

    The inputs are `n_arguments` arguments, then one per cell. The outputs are the new values of the
    first `n_writes` cells, then the results.
    """

    program: Program
    n_arguments: int
    n_writes: int


class Runner(ABC):
    """A compiled task that is bound to its cells, for one thread at a time.

    The fastest way to call it is to fill `arguments` in place, call `run` and read `results`, which
    the next run may overwrite. A failed assertion raises and leaves every cell unchanged.

    Attributes:
        addresses: The addresses of a native function that does what `run` does, and of its
            argument.
    """

    addresses: tuple[int, int] | None = None

    def __init__(self, task: Task) -> None:
        self.arguments = [
            aligned_zeros(*type_) for type_ in task.program.inputs[: task.n_arguments]
        ]
        self.results: list[DeviceArray] = []

    @abstractmethod
    def run(self) -> None: ...

    def __call__(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        """Run on `arrays`, and return copies of the results."""
        for staged, array in zip(self.arguments, arrays, strict=True):
            staged[...] = array
        self.run()
        return [result.copy() for result in self.results]


Executable = Callable[[Sequence[Cell]], Runner]
# Maps a loop's fuel to the fuel left. A failed assertion raises, and keeps what came before it.
WholeLoop = Callable[[int], int]


class Device(str, ABC):
    """A place to compute. It is a string too, so that `agent.device == "cpu"` holds."""

    @abstractmethod
    def put(self, array: Array) -> DeviceArray:
        """Return the device's form of an array that nothing else will change."""

    @abstractmethod
    def apply(self, op: Primitive, operands: Sequence[DeviceArray], params: Params) -> DeviceArray:
        """Compute one primitive now."""

    @abstractmethod
    def compile(self, task: Task, threads: int = 1) -> Executable: ...

    def whole_loop(self, loop: Statement) -> WholeLoop | None:
        """Return a loop of this device's runners as one call, or None if that would not help."""
        return None

    def deferring_checks(self) -> AbstractContextManager[None]:
        """Let the calls inside the block return before they finish.

        A call whose assertion fails changes nothing. Its error is raised by the next call outside
        the block, or by `raise_deferred`.
        """
        return nullcontext()

    def raise_deferred(self) -> None:
        """Raise the first error of the calls that were made under `deferring_checks`."""

    def describe(self) -> str:
        """Return the device's name, with everything that its rounding may depend on."""
        return str(self)

    def __reduce__(self) -> tuple[object, ...]:
        from rl_toolkit.devices import find_device

        return find_device, (str(self),)


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return zeros that start on a cache line. Their pages take memory only once written."""
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
