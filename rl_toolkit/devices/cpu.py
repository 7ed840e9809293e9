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


@functools.cache
def _compiler() -> Callable[[Task, int], Executable]:
    try:
        from rl_toolkit.devices.llvm.engine import NativeCode, host

        host()
    except (ImportError, OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        logging.getLogger("rl_toolkit").warning(
            "LLVM could not be loaded (%s); running on NumPy, which is slower.", cause
        )
        return lambda task, threads: functools.partial(NumPyRunner, task)
    return NativeCode


class Processor(Device):
    def put(self, array: Array) -> Array:
        return array

    apply = staticmethod(on_arrays)

    def compile(self, task: Task, threads: int = 1) -> Executable:
        return executables.get((task, threads), lambda: _compiler()(task, threads))


CPU = Processor("cpu")
