"""Decides where each value of a schedule lives: in the state that it replaces, or in the arena."""

from collections.abc import Sequence
from dataclasses import replace

from rl_toolkit.devices.native.kernels import Axis, LoopKernel
from rl_toolkit.devices.native.schedule import Launch, Schedule
from rl_toolkit.devices.native.views import Buffer, View


def assign_outputs(schedule: Schedule, outputs: Sequence[tuple[View, View]], n_writes: int) -> None:
    """Get each value to its destination, by computing it there if that is safe, or by a copy.

    The first `n_writes` outputs are state, which is overwritten only after its last read. A loop
    that overwrites state before the last assertion keeps the old values, for `Schedule.undoing`.
    """
    launches = schedule.launches
    uses: dict[object, list[int]] = {}
    for i, launch in enumerate(launches):
        for view in launch.views:
            uses.setdefault(view.source, []).append(i)
    checks = {i: x.kernel.last_status for i, x in enumerate(launches) if x.kernel.last_status}
    sources = {value.source for value, _ in outputs}
    targets = {target.source for _, target in outputs}
    copies, idle = [], set()
    for number, (value, target) in enumerate(outputs):
        buffer, home = value.source, target.source
        assert isinstance(home, Buffer)
        if not home.nbytes or value == target:
            continue
        if isinstance(buffer, Buffer) and not buffer.slot and home not in sources:
            first, last_read = uses[buffer][0], max(uses.get(home, [-1]))
            whole = (buffer.nbytes, value.strides) == (home.nbytes, target.strides)
            early = number < n_writes and first <= max(checks, default=-1)
            in_step = last_read == first and _can_run_in_place(launches[first], home, buffer)
            only_copies = in_step and _only_copies(launches[first])
            if whole and ((in_step and not only_copies) if early else in_step or last_read < first):
                buffer.slot = home.slot
                if early:
                    passed = max((status for i, status in checks.items() if i < first), default=0)
                    _keep_old(schedule, first, target, passed)
                elif only_copies:
                    idle.add(first)
                continue
        if buffer in targets:
            value = schedule.copy(value, View.fresh(value.type))
        copies.append((value, target))
    schedule.launches = [launch for i, launch in enumerate(launches) if i not in idle]
    for value, target in copies:
        schedule.copy(value, target)


def _can_run_in_place(launch: Launch, read: Buffer, written: Buffer) -> bool:
    """Return whether a launch writes each element of one buffer as it reads that of another."""
    kernel, views = launch
    if not isinstance(kernel, LoopKernel) or read.nbytes != written.nbytes:
        return False
    both = [v for v in views if v.source in (read, written)]
    places = {(v.strides, v.offset, v.dtype.itemsize) for v in both}
    is_total = kernel.reduction is not None and views[-1].source is written
    covers = both[0].type.size * both[0].dtype.itemsize == written.nbytes
    return len(places) == 1 and covers and not is_total


def _only_copies(launch: Launch) -> bool:
    kernel = launch.kernel
    return isinstance(kernel, LoopKernel) and not kernel.body.steps and kernel.body.n_loads == 1


def _keep_old(schedule: Schedule, index: int, state: View, passed: int) -> None:
    """Make a loop also store the state that it overwrites. `passed` assertions come before it."""
    kernel, views = schedule.launches[index]
    assert isinstance(kernel, LoopKernel)
    load = next(i for i, view in enumerate(views) if view.source is state.source)
    kept, at = View.fresh(state.type), kernel.body.n_loads

    def with_store(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(Axis(n, (*s[:at], s[load], *s[at:])) for n, s in axes)

    body = kernel.body._replace(stores=(load, *kernel.body.stores))
    schedule.launches[index] = Launch(
        replace(
            kernel, kept=with_store(kernel.kept), reduced=with_store(kernel.reduced), body=body
        ),
        [*views[:at], replace(views[load], source=kept.source), *views[at:]],
    )
    undo = Schedule(schedule.machine)
    undo.copy(kept, state)
    schedule.undoing += [(passed, launch) for launch in undo.launches]


def plan_arena(schedule: Schedule) -> int:
    """Give each temporary an offset, reusing the memory of dead ones. Return the arena's size."""
    launches = [*schedule.launches, *(launch for _, launch in schedule.undoing)]
    lives: dict[Buffer, list[int]] = {}
    for i, launch in enumerate(launches):
        for view in launch.views:
            if isinstance(view.source, Buffer) and not view.source.slot:
                lives.setdefault(view.source, [i, i])[1] = i
    size = 0
    alive: list[Buffer] = []
    for buffer, (born, _) in lives.items():
        alive = sorted((b for b in alive if lives[b][1] >= born), key=lambda b: b.offset)
        # Writing over what a loop has just read for the last time finds the line in cache.
        dying = (b for b in alive if lives[b][0] < born == lives[b][1])
        if spent := next((b for b in dying if _can_run_in_place(launches[born], b, buffer)), None):
            alive.remove(spent)
            buffer.offset = spent.offset
        else:
            buffer.offset = _first_gap(alive, buffer.nbytes)
        alive.append(buffer)
        size = max(size, buffer.offset + buffer.nbytes)
    return size


def _first_gap(alive: Sequence[Buffer], nbytes: int) -> int:
    offset = 0
    for other in alive:
        if offset + nbytes <= other.offset:
            break
        offset = max(offset, -(-(other.offset + other.nbytes) // 64) * 64)
    return offset
