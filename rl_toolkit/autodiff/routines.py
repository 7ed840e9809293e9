"""Loops and branches of prepared calls, which run without returning to Python in between."""

import operator
from collections.abc import Callable, Sequence

from rl_toolkit.autodiff.calls import Call
from rl_toolkit.autodiff.dependencies import Guard
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.variable import Structure
from rl_toolkit.devices import CPU
from rl_toolkit.devices.base import WholeLoop
from rl_toolkit.devices.control_flow import (
    FUEL,
    If,
    Statement,
    While,
    cost_of,
    map_tasks,
    tasks_in,
    to_jumps,
)
from rl_toolkit.devices.jump_table import AT, FUEL_LEFT, MARKS, JumpTable

# A prepared call or a Python function, without arguments. As a condition it returns one boolean.
LoopStep = PreparedCall | Callable[[], object]
LoopSteps = Sequence[LoopStep | If | While]
_PYTHON_COST = 100_000


class Routine:
    """Runs a list of steps, `If`s and `While`s, natively wherever the steps are compiled.

    `run` may return at any `While` and is then started again from the top, so the steps must allow
    that. A call is compiled when it is first reached, and again when its dependencies change.
    """

    def __init__(self, steps: LoopSteps) -> None:
        self._loops: list[_DeviceLoop] = []
        rows = to_jumps(self._with_device_loops(steps))
        assert len(rows) < 64, "Each row's mark is one bit of a word."
        self._rows = [
            (x.leaf, isinstance(x.leaf, PreparedCall), x.yes, x.no, x.loops) for x in rows
        ]
        visits = not all(isinstance(row.leaf, PreparedCall) for row in rows)
        self._jumps = JumpTable(rows, brief_visits=visits)
        self._calls: dict[int, Call] = {}
        self._guards: list[Guard] = []
        self._epoch: object = None

    def leave(self) -> None:
        """Make `run` return at the next `While`. A step or a signal handler may call this."""
        self._jumps.head[FUEL_LEFT] = -1

    def run(self) -> bool:
        """Run for at most some hundredths of a second. Return whether the end was reached."""
        head = self._jumps.head
        for loop in self._loops:
            loop.begin(head)
        try:
            return self._follow()
        finally:
            head[FUEL_LEFT] = FUEL  # Only now, so that no `leave` from before the start is lost.

    def _follow(self) -> bool:
        rows, jumps, guards = self._rows, self._jumps, self._guards
        head, at, end = jumps.head, 0, len(rows)
        while True:
            if self._epoch is not Structure.epoch or (
                guards and not all(map(operator.call, guards))
            ):
                self._forget_calls()
            head[AT] = at
            at = jumps.follow()
            if head[MARKS]:
                self._count_writes()
            if at == end:
                return True
            work, is_call, yes, no, loops = rows[at]
            if loops and head[FUEL_LEFT] < 0:
                return False
            answer = self._run_call(at, work) if is_call else work()
            at = yes if yes == no or answer else no

    def _run_call(self, at: int, work: PreparedCall) -> object:
        results = work.run()
        self._jumps.head[FUEL_LEFT] -= _PYTHON_COST
        if at not in self._calls and (call := work.bound()) and call.runner.addresses:
            self._calls[at] = call
            self._guards += call.dependencies.guards
            cost = cost_of(call.traced.task.program)
            self._jumps.enter(at, call.runner, cost, mark=1 << at if call.written else 0)
        return results[0] if results else None

    def _forget_calls(self) -> None:
        self._epoch = Structure.epoch
        self._jumps.clear()
        self._calls.clear()
        self._guards.clear()

    def _count_writes(self) -> None:
        head = self._jumps.head
        marks, head[MARKS] = head[MARKS], 0
        while marks:
            self._calls[(at := marks.bit_length() - 1)].count_writes()
            marks ^= 1 << at

    def _with_device_loops(self, steps: LoopSteps) -> LoopSteps:
        return [self._offered(x) if isinstance(x, If | While) else x for x in steps]

    def _offered(self, step: If | While) -> Statement:
        """Give a loop whose calls are all on one accelerator to that device to run as a whole."""
        calls = [x for x in tasks_in([step]) if isinstance(x, PreparedCall)]
        places = {isinstance(x, PreparedCall) and x.compiles_for() for x in tasks_in([step])}
        if isinstance(step, If) or len(places) > 1 or places & {False, None, CPU}:
            return type(step)(step.test, self._with_device_loops(step.body))
        self._loops.append(loop := _DeviceLoop(step, calls))
        return While(step.test, [If(loop.declines, step.body)])


class _DeviceLoop:
    def __init__(self, loop: While, calls: Sequence[PreparedCall]) -> None:
        self._loop, self._prepared = loop, calls
        self._calls: list[Call | None] = []
        self._whole: WholeLoop | None = None

    def begin(self, head: "memoryview[int]") -> None:
        self._head = head

    def declines(self) -> bool:
        """Try to run the loop on the device. Return True if Python must run it instead."""
        calls = [x.bound() for x in self._prepared]
        if calls != self._calls:
            self._calls, self._whole = calls, self._joined(calls)
        if self._whole is None:
            return True
        try:
            fuel = self._whole(self._head[FUEL_LEFT])
            self._head[FUEL_LEFT] = min(fuel, self._head[FUEL_LEFT])
        finally:
            for call in filter(None, calls):
                call.count_writes()
        return False

    def _joined(self, calls: Sequence[Call | None]) -> WholeLoop | None:
        runners = (call.runner for call in calls if call)
        devices = {call and call.traced.device for call in calls}
        if len(devices) > 1 or not (device := devices.pop()):
            return None
        return device.whole_loop(map_tasks(lambda _: next(runners), self._loop))
