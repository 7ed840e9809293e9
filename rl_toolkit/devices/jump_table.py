"""New."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from rl_toolkit.devices.base import Runner
from rl_toolkit.devices.control_flow import FUEL, Jump

AT, FUEL_LEFT, MARKS = range(3)
"""The places in `Itinerary.head`."""


_FUNCTION, _POINTERS, _ANSWER, _YES, _NO, _LEAST_FUEL, _COST, _MARK = range(8)


class JumpTable:
    def __init__(self, rows: Sequence[Jump], *, brief_visits: bool) -> None:
        """`brief_visits` says that Python has a turn every few microseconds."""
        self._memory = np.zeros(3 + 8 * (len(rows) + 1), np.int64)
        self._table = self._memory[3:].reshape(-1, 8)
        for place, row in zip(self._table, rows, strict=False):
            place[_YES:_COST] = row.yes, row.no, 0 if row.loops else -(2**63)
        self._runners: dict[int, Runner] = {}  # They own the code and the memory that rows name.
        self._brief_visits = brief_visits
        self.head: memoryview[int] = self._memory[:3].data
        """The row to start at, the fuel, and the marks of the rows that have run."""
        self.head[FUEL_LEFT] = FUEL
        self.follow: Callable[[], int] = functools.partial(self.head.__getitem__, AT)
        """Run the rows that have been entered, and give the number of the first that is left."""

    def enter(self, at: int, runner: Runner, cost: int, mark: int) -> None:
        """From now on the row runs without Python, if its runner can."""
        if runner.addresses is None:
            return
        from rl_toolkit.devices.llvm.driver import driver_for

        row = self._table[at]
        row[_FUNCTION], row[_POINTERS] = runner.addresses
        row[_ANSWER] = (runner.results[0] if row[_YES] != row[_NO] else row).ctypes.data
        row[_COST], row[_MARK], self._runners[at] = cost, mark, runner
        # Letting go of Python's lock costs more than other threads could gain from small tasks.
        small = self._brief_visits and self._table[:, _COST].max() < 50_000
        self.follow = driver_for(self._memory.ctypes.data, holds_lock=small)

    def clear(self) -> None:
        self._table[:, _FUNCTION] = 0
        self._runners.clear()
