"""Compiles LLVM IR to machine code with llvmlite, and calls it."""

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from rl_toolkit.devices.base import Cell, DeviceArray, Runner, Task, aligned_zeros
from rl_toolkit.devices.control_flow import cost_of
from rl_toolkit.devices.llvm.emit import UINT8
from rl_toolkit.devices.llvm.module import ModuleText
from rl_toolkit.devices.llvm.systems import system_of
from rl_toolkit.devices.native.kernels import VectorUnit
from rl_toolkit.devices.native.lowering import lower
from rl_toolkit.devices.native.memory import plan_arena
from rl_toolkit.resources import require_memory

Failures = Sequence[tuple[type[Exception], str]]
_SMALL_ARENA = 1e8  # For fewer bytes, it is not worth asking the system for its limits.
_LOWER_SIZES = "Use smaller tensors: lower `batch_size`, `n_quantiles`, `n_atoms` or `net_arch`."
_compiling = threading.Lock()
# llvmlite 0.44, which numba holds some users to, must be started, and asked for opaque pointers.
_IS_OLD = llvm.llvm_version_info < (16,)


def _acquire_llvm() -> None:
    """Take LLVM's locks before a fork, or the child could inherit them held by another thread."""
    _compiling.acquire()
    llvm.ffi.lib._lock.__enter__()


def _release_llvm() -> None:
    llvm.ffi.lib._lock.__exit__(None, None, None)
    _compiling.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_llvm, after_in_parent=_release_llvm, after_in_child=_release_llvm
    )


class Host(NamedTuple):
    triple: str
    cpu: str
    features: str
    machine: VectorUnit


@functools.cache
def host() -> Host:
    if _IS_OLD:
        llvm.initialize()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if features.get("sse4a"):
        features["sse4a"] = False  # Between AVX instructions, its shuffles take hundreds of cycles.
    if features.get("avx512f"):
        machine = VectorUnit(64, 32)
    elif features.get("avx"):
        machine = VectorUnit(32, 16)
    else:
        machine = VectorUnit(16, 16 if triple.startswith("x86") else 32)
    return Host(triple, llvm.get_host_cpu_name(), features.flatten(), machine)


def _processor(target: Host) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


# All modules share one target machine, since it builds a megabyte of tables on first use.
_generator = functools.cache(_processor)


def object_code(text: str, target: Host) -> bytes:
    with _compiling:
        module = _parsed(text, target)
        module.data_layout = str(_generator(target).target_data)
        module.verify()
        return bytes(_generator(target).emit_object(module))


def _parsed(text: str, target: Host) -> llvm.ModuleRef:
    """Parse a module in its own context, since LLVM frees constants only with their context."""
    opaque = llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True)) if _IS_OLD else None
    module = llvm.parse_assembly(text, opaque or llvm.create_context())
    module.triple = target.triple
    return module


def load_module(text: str, target: Host | None = None) -> tuple[object, int]:
    """Compile a module. Return the engine that keeps the code alive, and the address of `run`."""
    target = target or host()
    code = object_code(text, target)
    with _compiling:
        engine = llvm.create_mcjit_compiler(_parsed("", target), _processor(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine, engine.get_function_address("run")


def _require_room(size: int) -> None:
    if size > _SMALL_ARENA:
        require_memory(size, "One compiled call", _LOWER_SIZES)


def text_of(task: Task, threads: int, target: Host) -> tuple[str, int, Failures]:
    """Return a task's LLVM module, the size of its arena, and the error of each failure status."""
    # A product is always stored, and lowering a huge one would itself take minutes.
    products = [x.type for x in task.program.instructions if x.op.name == "matmul"]
    _require_room(max((x.size * x.dtype.itemsize for x in products), default=0))
    schedule, failures = lower(task, target.machine)
    arena_size = plan_arena(schedule)
    _require_room(arena_size)
    return str(ModuleText(schedule, threads, system_of(target.triple))), arena_size, failures


class NativeCode:
    """A compiled task."""

    def __init__(self, task: Task, threads: int = 1, target: Host | None = None) -> None:
        self.task, target = task, target or host()
        text, self.arena_size, self.failures = text_of(task, threads, target)
        self._engine, self.address = load_module(text, target)
        # Releasing the GIL costs more than other threads could gain from a tiny program.
        tiny = cost_of(task.program) < 15_000
        self.function = (ctypes.PYFUNCTYPE if tiny else ctypes.CFUNCTYPE)(
            ctypes.c_int32, ctypes.c_void_p
        )(self.address)

    def __call__(self, cells: Sequence[Cell]) -> Runner:
        return NativeRunner(self, cells)


class NativeRunner(Runner):
    """Calls native code with one table of pointers, since CPU cells never move in memory."""

    def __init__(self, code: NativeCode, cells: Sequence[Cell]) -> None:
        super().__init__(code.task)
        program, n_arguments, n_writes = code.task
        types = program.types
        self.results = [aligned_zeros(*types[value]) for value in program.outputs[n_writes:]]
        held = [cell._data for cell in cells]
        for array, type_ in zip(held, program.inputs[n_arguments:], strict=True):
            if (array.shape, array.dtype) != type_ or not array.flags.c_contiguous:
                raise ValueError(f"Compiled code expects a contiguous {type_} array.")
        self._arrays = [
            aligned_zeros((code.arena_size,), UINT8),
            *self.arguments,
            *held,
            *self.results,
        ]
        self._table = np.array([array.ctypes.data for array in self._arrays], np.uint64)
        self._code, self.addresses = code, (code.address, self._table.ctypes.data)
        self._has_large = any(x.nbytes >= 1 << 18 for x in self.arguments)
        self._call = functools.partial(code.function, ctypes.c_void_p(self._table.ctypes.data))

    def run(self) -> None:
        if status := self._call():
            error, message = self._code.failures[status - 1]
            raise error(message)

    def __call__(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        """Run on `arrays`, reading large ones in place instead of copying them."""
        if not self._has_large:
            return super().__call__(arrays)
        own = self._table.copy()
        held = [
            np.require(x, to.dtype, ("C", "A"))
            for x, to in zip(arrays, self.arguments, strict=True)
        ]
        self._table[1 : 1 + len(held)] = [x.ctypes.data for x in held]
        try:
            self.run()
        finally:
            self._table[:] = own
        return [result.copy() for result in self.results]
