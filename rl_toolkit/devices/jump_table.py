"""The table through which native code runs a routine's tasks, and the driver that reads it.

The driver runs rows until one needs Python. It is compiled once, since the tasks and jumps are only
data to it.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from rl_toolkit.devices.base import Runner
from rl_toolkit.devices.control_flow import FUEL, Jump

AT, FUEL_LEFT, MARKS = range(3)
"""The places in `Itinerary.head`."""


_FUNCTION, _POINTERS, _ANSWER, _YES, _NO, _LEAST_FUEL, _COST, _MARK = range(8)


class JumpTable:
    """The rows of a routine in memory, as the native driver reads them.

    Args:
        brief_visits: Whether the routine returns to Python every few microseconds.

    Attributes:
        head: The row to start at, the fuel left, and a bit for each row that has written state.
        follow: Runs the native rows from `head[AT]` on, and returns the first row that needs
            Python.
    """

    def __init__(self, rows: Sequence[Jump], *, brief_visits: bool) -> None:
        self._memory = np.zeros(3 + 8 * (len(rows) + 1), np.int64)
        self._table = self._memory[3:].reshape(-1, 8)
        for place, row in zip(self._table, rows, strict=False):
            place[_YES:_COST] = row.yes, row.no, 0 if row.loops else -(2**63)
        self._runners: dict[int, Runner] = {}  # They own the code and the memory that rows name.
        self._brief_visits = brief_visits
        self.head: memoryview[int] = self._memory[:3].data
        self.head[FUEL_LEFT] = FUEL
        self.follow: Callable[[], int] = functools.partial(self.head.__getitem__, AT)

    def enter(self, at: int, runner: Runner, cost: int, mark: int) -> None:
        """Make row `at` run natively from now on, if its runner is native."""
        if runner.addresses is None:
            return
        row = self._table[at]
        row[_FUNCTION], row[_POINTERS] = runner.addresses
        row[_ANSWER] = (runner.results[0] if row[_YES] != row[_NO] else row).ctypes.data
        row[_COST], row[_MARK], self._runners[at] = cost, mark, runner
        # Releasing the GIL costs more than other threads could gain from small tasks.
        small = self._brief_visits and self._table[:, _COST].max() < 50_000
        self.follow = _driver_for(self._memory.ctypes.data, holds_lock=small)

    def clear(self) -> None:
        self._table[:, _FUNCTION] = 0
        self._runners.clear()


# The layouts are those of `JumpTable`. A task that fails has changed nothing, so it is left
# to Python, which runs it again and raises.
_DRIVER = """
%Head = type { i64, i64, i64 }
%Row = type { ptr, ptr, ptr, i64, i64, i64, i64, i64 }

define i64 @run(ptr %head) nounwind {
start:
  %fuel.place = getelementptr %Head, ptr %head, i64 0, i32 1
  %marks.place = getelementptr %Head, ptr %head, i64 0, i32 2
  %rows = getelementptr %Head, ptr %head, i64 1
  %first = load i64, ptr %head
  br label %look
look:
  %at = phi i64 [%first, %start], [%next, %go.on]
  %row.place = getelementptr %Row, ptr %rows, i64 %at
  %row = load %Row, ptr %row.place
  %function = extractvalue %Row %row, 0
  %least.fuel = extractvalue %Row %row, 5
  %fuel = load volatile i64, ptr %fuel.place
  %in.python = icmp eq ptr %function, null
  %empty = icmp slt i64 %fuel, %least.fuel
  %stops = or i1 %in.python, %empty
  br i1 %stops, label %end, label %call
call:
  %pointers = extractvalue %Row %row, 1
  %status = call i32 %function(ptr %pointers)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %end, label %go.on
go.on:
  %cost = extractvalue %Row %row, 6
  %before = load volatile i64, ptr %fuel.place
  %left = sub i64 %before, %cost
  store volatile i64 %left, ptr %fuel.place
  %mark = extractvalue %Row %row, 7
  %marks = load i64, ptr %marks.place
  %marked = or i64 %marks, %mark
  store i64 %marked, ptr %marks.place
  %answer.place = extractvalue %Row %row, 2
  %answer = load i8, ptr %answer.place
  %holds = icmp ne i8 %answer, 0
  %yes = extractvalue %Row %row, 3
  %no = extractvalue %Row %row, 4
  %next = select i1 %holds, i64 %yes, i64 %no
  br label %look
end:
  ret i64 %at
}
"""


@functools.cache
def _loaded() -> tuple[object, int]:
    from rl_toolkit.devices.llvm.engine import load_module  # The core works without LLVM.

    return load_module(_DRIVER)


def _driver_for(head: int, *, holds_lock: bool) -> functools.partial[int]:
    """Return a function that runs the table at `head`, and returns the row where it stopped."""
    _, address = _loaded()
    kind = ctypes.PYFUNCTYPE if holds_lock else ctypes.CFUNCTYPE
    return functools.partial(kind(ctypes.c_int64, ctypes.c_void_p)(address), ctypes.c_void_p(head))
