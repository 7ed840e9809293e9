"""The processor: NumPy for single operations, LLVM for whole programs."""

import functools
import logging
from collections.abc import Callable

from rl_toolkit.devices.base import Device, Executable, Task
from rl_toolkit.devices.reference import NumPyRunner
from rl_toolkit.program.cache import Cache
from rl_toolkit.program.ir import Array
from rl_toolkit.program.loops import on_arrays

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
        logging.getLogger("rl_toolkit").warning(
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
