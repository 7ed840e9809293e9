"""Joins a loop of tasks into one XLA program, which runs without coming back to the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from rl_toolkit.devices import flow
from rl_toolkit.devices.base import Buffer, Task
from rl_toolkit.devices.flow import If, Step, While

Lowered = Callable[..., tuple[list[Buffer], Buffer]]
"""From a task and its inputs to its outputs, and whether each check passed."""
_LAUNCH = 100  # The nanoseconds that an instruction may cost a device, however small it is.


class Placed(NamedTuple):
    """A task, and the number of each of its cells among those of the whole loop."""

    task: Task
    cells: tuple[int, ...]


class _Progress(NamedTuple):
    values: dict[int, Buffer]
    fuel: Buffer
    sound: Buffer


def run_loop(
    lowered: Lowered, loop: Step, values: Sequence[Buffer], fuel: int
) -> tuple[dict[int, Buffer], Buffer, Buffer]:
    """The new values of the cells that it writes, the fuel left, and whether all checks passed."""
    start = _Progress(dict(enumerate(values)), jnp.int64(fuel), jnp.bool(True))
    return _only_written(loop, _steps(lowered, [loop], start, may_leave=True))


def _only_written(step: Step, now: _Progress) -> _Progress:
    """XLA may copy what a loop or a branch carries, so it carries no more than it must."""
    written = {i for x in flow.leaves_in([step]) for i in x.cells[: x.task.n_writes]}
    return now._replace(values={i: now.values[i] for i in written})


def _task(lowered: Lowered, placed: Placed, now: _Progress) -> tuple[_Progress, list[Buffer]]:
    task, cells = placed
    outputs, passed = lowered(task, *(now.values[i] for i in cells))
    values = now.values | dict(zip(cells[: task.n_writes], outputs, strict=False))
    cost = flow.cost_of(task.program) + _LAUNCH * len(task.program.instructions)
    return _Progress(values, now.fuel - cost, now.sound & passed.all()), outputs[task.n_writes :]


def _steps(lowered: Lowered, steps: Sequence[Step], now: _Progress, may_leave: bool) -> _Progress:
    """Only a loop that nothing follows may be left for want of fuel."""
    for i, step in enumerate(steps, 1):
        if isinstance(step, If | While):
            now = _nested(lowered, step, now, may_leave and i == len(steps))
        else:
            now, _ = _task(lowered, step, now)
    return now


def _nested(lowered: Lowered, step: If | While, before: _Progress, may_leave: bool) -> _Progress:
    def whole(carried: _Progress) -> _Progress:
        return carried._replace(values=before.values | carried.values)

    def body(carried: _Progress) -> _Progress:
        return _only_written(step, _steps(lowered, step.body, whole(carried), may_leave))

    def tested(carried: _Progress) -> tuple[_Progress, Buffer]:
        now, (holds,) = _task(lowered, step.test, whole(carried))
        leaves = may_leave and isinstance(step, While)
        return _only_written(step, now), holds & now.sound & (now.fuel >= 0 if leaves else True)

    now, holds = tested(before)
    if isinstance(step, If):
        return whole(lax.cond(holds, body, lambda x: x, now))
    return whole(lax.while_loop(lambda x: x[1], lambda x: tested(body(x[0])), (now, holds))[0])
