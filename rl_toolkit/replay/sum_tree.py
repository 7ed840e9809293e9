"""A sum tree in tensor operations, so that prioritized sampling compiles into the update."""

from typing import NamedTuple

from rl_toolkit.autodiff.functions import maximum, minimum
from rl_toolkit.autodiff.indexing import ensure, put_rows, take_rows
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, arange, where
from rl_toolkit.autodiff.variable import Variable, lazy_zeros
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import FLOAT64

FAN_OUT = 16  # Wide nodes mean few levels, and so few cache misses.
FILL_WIDTH = 8


class Priorities(NamedTuple):
    """A row's sampling probability is proportional to (priority + `eps`) ** `alpha`."""

    alpha: float
    eps: float = 1e-6


class SumTree(Stateful):
    """Level 0 holds each row's priority to the power alpha, and a node the sum of its children."""

    BYTES_PER_ROW = 9

    def __init__(self, capacity: int, alpha: float, eps: float) -> None:
        self.capacity, self.alpha, self.eps = capacity, alpha, eps
        self.largest = Variable(1.0, FLOAT64)
        levels: list[Variable] = []
        size = capacity
        while not levels or size > 1:
            size = -(-size // FAN_OUT)
            levels.append(lazy_zeros((size * FAN_OUT,), FLOAT64))
        self.levels = tuple(levels)

    def total(self) -> Tensor:
        return self.levels[-1].sum()

    def find(self, fractions: Tensor) -> Tensor:
        """Return the row at each fraction of the total. A row of priority 0 is never returned."""
        mass = (fractions * self.total())[:, None]
        node = arange(len(fractions), fractions.device) * 0
        for level in reversed(self.levels):
            running = take_rows(level.reshape(-1, FAN_OUT), node).cumsum(1)
            # Rounding may leave the mass beyond the last child that has any; stop at that child.
            passed = (running <= mass) & (running < running[:, -1:])
            node = node * FAN_OUT + passed.sum(1)
            mass = mass - where(passed, running, 0).max(1, keepdims=True)
        return node

    def update(self, rows: Tensor, priorities: Tensor) -> None:
        message = "Priorities must be finite and not negative. The old ones are kept."
        ensure(priorities.isfinite() & (priorities >= 0), InputError, message)
        raw = priorities.astype(FLOAT64) + self.eps
        self.largest.assign(maximum(self.largest, raw.max()))
        self._set(rows, self._leaf(raw))

    def fill(self, start: Tensor, count: Tensor, present: Tensor) -> None:
        """Give up to FILL_WIDTH rows the largest priority so far, or 0 unless `present`."""
        rows = (start + minimum(arange(FILL_WIDTH, start.device), count - 1)) % self.capacity
        self._set(rows, where(present, self._leaf(self.largest), 0).broadcast_to(rows.shape))

    def _leaf(self, raw: Tensor) -> Tensor:
        # A floor keeps the total above zero, so there is always a row to find.
        return maximum(raw.sqrt() if self.alpha == 0.5 else raw**self.alpha, 1e-30)

    def _set(self, rows: Tensor, values: Tensor) -> None:
        # Sums are recomputed from the children, so rounding errors never build up.
        for level in self.levels:
            level.assign(put_rows(level, rows, values))
            rows = rows // FAN_OUT
            values = take_rows(level.reshape(-1, FAN_OUT), rows).sum(1)
