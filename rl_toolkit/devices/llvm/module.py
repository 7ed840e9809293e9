"""Writes a schedule as one LLVM module, whose entry is `i32 run(ptr table)`."""

import collections
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from rl_toolkit.devices.llvm import contractions, loops, moves, thread_pool
from rl_toolkit.devices.llvm.emit import (
    INT32,
    UINT8,
    Counter,
    Cursor,
    Function,
    Literal,
    Pointer,
    Reg,
)
from rl_toolkit.devices.llvm.systems import System
from rl_toolkit.devices.native.kernels import (
    Assertion,
    Contraction,
    CumulativeSum,
    Kernel,
    LoopKernel,
    MoveRows,
    Sort,
    Transposition,
)
from rl_toolkit.devices.native.schedule import Launch, Repetition, Schedule
from rl_toolkit.devices.native.views import Buffer, View
from rl_toolkit.program.ir import INT64

_LINES = 400  # LLVM's time grows faster than a function's length.
_EMITTERS: dict[type[Kernel], Callable[..., None]] = {
    LoopKernel: loops.emit_loop,
    CumulativeSum: loops.emit_cumsum,
    Contraction: contractions.emit_contraction,
    MoveRows: moves.emit_rows,
    Sort: moves.emit_sort,
    Transposition: moves.emit_transposition,
}


class ModuleText:
    def __init__(self, schedule: Schedule, threads: int, system: System) -> None:
        self._machine, self._system = schedule.machine, system
        self._declarations: dict[str, str] = {}
        self._names: dict[object, str] = {}
        bits = self._machine.vector_bytes * 8
        self._parts = [f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" }}']
        self._parts.append(system.denormals)
        divided = [thread_pool.divide(launch, threads) for launch in schedule.launches]
        undoing = [launch for _, launch in schedule.undoing]
        self._uses = collections.Counter(_key(x) for shares in (*divided, undoing) for x in shares)
        self._n_stages = itertools.count()
        stages = self._launches(divided)
        if undoing:
            self._undo(schedule.undoing)
        self._entry(stages, max(map(len, divided), default=1) - 1, bool(undoing))

    def __str__(self) -> str:
        return "\n\n".join([*self._declarations.values(), *self._parts])

    def _function(self) -> Function:
        return Function(self._machine, self._declarations)

    def _entry(self, stages: Sequence[str], helpers: int, undoes: bool) -> None:
        """Emit `run`. It flushes denormals for the call, since they slow down Adam's moments."""
        f = self._function()
        mode = f.value("call i64 @flush_denormals()", INT64)
        with thread_pool.running_pool(f, helpers) if helpers else nullcontext("null") as address:
            status = f.first_status([f"call i32 {x}(ptr %table, ptr {address})" for x in stages])
        if undoes:
            f.when(status > 0, f"call void @undo(ptr %table, {status})")
        f.line(f"call void @restore_mode({mode})")
        f.line(f"ret {status}")
        self._parts.append(f.text("i32 @run(ptr %table)"))

    def _launches(self, divided: Sequence[Sequence[Launch]]) -> list[str]:
        """Emit the launches as functions to call in turn, and return their names."""
        f, names, stages = self._function(), list[str](), list[str]()
        for i, shares in enumerate(divided, 1):
            if len(shares) == 1:
                self._call(f, shares[0])
            else:
                names += map(self._share, shares)
                f.line(f"call void @finish_shares(ptr %team, i64 {len(names)})")
            if len(f) > _LINES or i == len(divided):
                f.line("ret i32 0")
                stages.append(f"@stage{next(self._n_stages)}")
                self._parts.append(f.text(f"internal i32 {stages[-1]}(ptr %table, ptr %team)"))
                f = self._function()
        if names:
            self._parts += self._system.threads, thread_pool.runtime(names)
        return stages

    def _undo(self, launches: Sequence[tuple[int, Launch]]) -> None:
        f = self._function()
        for passed, launch in sorted(launches, key=lambda pair: pair[0]):
            f.when(Reg(f, "%status", INT32) <= passed, "ret void")
            self._call(f, launch)
        f.line("ret void")
        self._parts.append(f.text("internal void @undo(ptr %table, i32 %status)"))

    def _share(self, launch: Launch) -> str:
        f = self._function()
        self._call(f, launch)
        f.line("ret void")
        name = f"@share{len(self._parts)}"
        self._parts.append(f.text(f"internal void {name}(ptr %table)"))
        return name

    def _call(self, f: Function, launch: Launch) -> None:
        addresses = [_address(f, view) for view in launch.views if view.in_memory]
        if isinstance(launch.kernel, Assertion):
            (ok,) = _cursors(f, launch.views, addresses)
            f.when(ok.load().equals(False), f"ret i32 {launch.kernel.status}")
        elif isinstance(launch.kernel, Repetition):
            self._repeat(f, launch.kernel, _cursors(f, launch.views, addresses))
        elif self._uses[_key(launch)] <= 1 and not isinstance(launch.kernel, Contraction):
            # Each function costs LLVM a millisecond, but a product needs all registers to itself.
            _EMITTERS[type(launch.kernel)](f, launch.kernel, _cursors(f, launch.views, addresses))
        else:
            arguments = ", ".join(f"ptr {address}" for address in addresses)
            f.line(f"call void {self._define(launch.kernel, launch.views)}({arguments})")

    def _repeat(self, f: Function, kernel: Repetition, cursors: list[Cursor]) -> None:
        stages = self._launches([[launch] for launch in kernel.body.launches])
        table = f.scratch(len(cursors), INT64)
        with f.nest([kernel.along], cursors) as at:
            for slot, cursor in enumerate(at):
                if isinstance(cursor, Pointer):
                    f.line(f"store ptr {cursor.name}, ptr {(table + slot).name}")
            status = f.first_status([f"call i32 {x}(ptr {table.name}, ptr null)" for x in stages])
            f.when(status > 0, f"ret {status}")

    def _define(self, kernel: Kernel, views: Sequence[View]) -> str:
        key = _key(Launch(kernel, views))
        if key not in self._names:
            name = self._names[key] = f"@{type(kernel).__name__}{len(self._names)}"
            f = self._function()
            parameters = [f"%p{i}" for i, view in enumerate(views) if view.in_memory]
            _EMITTERS[type(kernel)](f, kernel, _cursors(f, views, parameters))
            f.line("ret void")
            listed = ", ".join(f"ptr {parameter}" for parameter in parameters)
            self._parts.append(f.text(f"internal void {name}({listed})"))
        return self._names[key]


def _key(launch: Launch) -> object:
    """Return a key that is equal for launches that can share their code."""
    return launch.kernel, tuple(
        (v.dtype, v.in_memory or (v.source, v.offset)) for v in launch.views
    )


def _address(f: Function, view: View) -> str:
    assert isinstance(view.source, Buffer)
    slot = Pointer(f, "%table", INT64) + view.source.slot
    start = Pointer(f, f.assign(f"load ptr, ptr {slot.name}"), UINT8)
    return (start + (view.source.offset + view.offset * view.dtype.itemsize)).name


def _cursors(f: Function, views: Sequence[View], addresses: Sequence[str]) -> list[Cursor]:
    remaining = iter(addresses)

    def cursor(view: View) -> Cursor:
        if isinstance(view.source, Buffer):
            return Pointer(f, next(remaining), view.dtype)
        if isinstance(view.source, bytes):
            return Literal(f, np.frombuffer(view.source, view.dtype)[0], view.dtype)
        return Counter(Reg(f, str(view.offset), INT64))

    return [cursor(view) for view in views]
