"""What every back end provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from rl_toolkit.devices.control_flow import Statement
from rl_toolkit.program.ir import Array, DType, Params, Primitive, Program

DeviceArray = Any
"""A device's own kind of array."""


class Cell(Protocol):
    """Holds an array that a program reads, and may replace."""

    _data: DeviceArray


class Task(NamedTuple):
    """A program, and which of its inputs and outputs are state.

    The inputs are `n_arguments` arguments, then one per cell. The outputs are the new values of
    the first `n_writes` cells, then the results.
    """

    program: Program
    n_arguments: int
    n_writes: int


class Runner(ABC):
    """A task bound to its cells, for one thread at a time.

    The quickest call fills `arguments` in place, calls `run` and reads `results`, which the next
    run may overwrite. A failed check raises and leaves every cell as it was.
    """

    addresses: tuple[int, int] | None = None
    """Of a native function that does what `run` does, and of its one argument."""

    def __init__(self, task: Task) -> None:
        self.arguments = [
            aligned_zeros(*type_) for type_ in task.program.inputs[: task.n_arguments]
        ]
        self.results: list[DeviceArray] = []

    @abstractmethod
    def run(self) -> None: ...

    def __call__(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        """Run on `arrays`, and give results that are the caller's own."""
        for staged, array in zip(self.arguments, arrays, strict=True):
            staged[...] = array
        self.run()
        return [result.copy() for result in self.results]


Executable = Callable[[Sequence[Cell]], Runner]
WholeLoop = Callable[[int], int | None]
"""From fuel to the fuel that is left. If a check fails, it gives None and changes nothing."""


class Device(str, ABC):
    """A place to compute. It is also its own name, so `agent.device == "cpu"` holds."""

    @abstractmethod
    def put(self, array: Array) -> DeviceArray:
        """The device's form of an array that nobody else will change."""

    @abstractmethod
    def apply(self, op: Primitive, operands: Sequence[DeviceArray], params: Params) -> DeviceArray:
        """Compute one primitive now."""

    @abstractmethod
    def compile(self, task: Task, threads: int = 1) -> Executable: ...

    def whole_loop(self, loop: Statement) -> WholeLoop | None:
        """A loop of this device's runners as one call, if it has a use for that."""
        return None

    def deferring_checks(self) -> AbstractContextManager[None]:
        """Calls made inside may return before they are done. If a check in one then fails, it has
        changed nothing, and the next call outside raises, or else `raise_deferred`."""
        return nullcontext()

    def raise_deferred(self) -> None:
        """Raise what an unhurried call has left to be raised."""

    def describe(self) -> str:
        """All about it that a result's last bits depend on."""
        return str(self)

    def __reduce__(self) -> tuple[object, ...]:
        from rl_toolkit.devices import find_device

        return find_device, (str(self),)


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros that start on a cache line. The system backs their pages only once they are used."""
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
