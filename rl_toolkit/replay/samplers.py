"""Samplers choose the rows to learn from, in tensor operations that compile into the update."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from rl_toolkit.autodiff.functions import maximum, minimum, stack
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import Execution, Prepared, as_arrays, call
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.routines import Routine, Steps
from rl_toolkit.autodiff.stateful import Stateful, variables_in
from rl_toolkit.autodiff.tensor import Tensor, arange, memory_of, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.flow import While
from rl_toolkit.program.ir import FLOAT32, FLOAT64, INT64
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.priorities import FILL_WIDTH, Priorities, SumTree
from rl_toolkit.replay.table import OLDEST, TOTAL, Discounts, RowFormat, Table, discounts_for
from rl_toolkit.storage.archive import Document


class Sampler(Stateful, ABC):
    def __init__(self, table: Table, stream: RandomStream) -> None:
        self.table, self.stream = table, stream

    def __execution__(self) -> Execution:
        return Execution(device=self.table.device)

    @abstractmethod
    def draw(self, size: int, discounts: Discounts, beta: Tensor | None) -> Batch:
        """With replacement. `beta` is the exponent of any importance weights."""

    def catching_up(self) -> Steps:
        """They take note of the rows that have come and gone, and must come before `draw`."""
        return []

    def catch_up(self) -> None:
        """Take those steps now."""

    def reprioritize(self, rows: Tensor, priorities: Tensor) -> None:
        """Hear how much there was to learn from rows that were drawn."""

    def state(self) -> Document:
        return {"stream": self.stream.numpy(), "tree": None}

    def load(self, state: Document) -> None:
        """The table comes first."""
        self.stream.assign(state["stream"])


class Uniform(Sampler):
    def draw(self, size: int, discounts: Discounts, beta: Tensor | None) -> Batch:
        table, fractions = self.table, self.stream.uniform((size,), FLOAT64)
        oldest, total = table.cursors[OLDEST], table.cursors[TOTAL]
        rows = oldest % table.capacity + (fractions * (total - oldest)).astype(INT64)
        return table.gather(where(rows < table.capacity, rows, rows - table.capacity), discounts)


class Prioritized(Sampler):
    """Schaul et al., "Prioritized experience replay", 2016."""

    _unlisted = frozenset({"_routine"})

    def __init__(self, table: Table, stream: RandomStream, priorities: Priorities) -> None:
        super().__init__(table, stream)
        self.tree = SumTree(table.capacity, *priorities)
        self._known = Variable(
            [0, 0], INT64
        )  # The table's cursors, as the tree last heard of them.
        self._routine: Routine | None = None

    def draw(self, size: int, discounts: Discounts, beta: Tensor | None) -> Batch:
        strata = arange(size, self.table.device)
        rows = self.tree.find((strata + self.stream.uniform((size,), FLOAT64)) / size)
        mass = take_rows(self.tree.levels[0], rows)
        share = (mass.min() / mass).astype(FLOAT32).clip(min=1e-30)
        weight = share if beta is None else (share.log() * beta.astype(FLOAT32)).exp()
        return self.table.gather(rows, discounts, weight)

    def catching_up(self) -> Steps:
        return [While(Prepared(Prioritized._is_behind, self), [Prepared(Prioritized._fill, self)])]

    def catch_up(self) -> None:
        self._routine = self._routine or Routine(self.catching_up())
        while not self._routine.run():
            pass

    def _first_to_have_left(self) -> Tensor:
        """Rows that left early lose their priority. The others have been overwritten."""
        return maximum(self._known[OLDEST], self.table.cursors[TOTAL] - self.table.capacity)

    def _is_behind(self) -> Tensor:
        oldest, total = self.table.cursors
        return (self._first_to_have_left() < oldest) | (self._known[TOTAL] < total)

    def _fill(self) -> None:
        (oldest, total), known = self.table.cursors, self._known[TOTAL]
        leaving = self._first_to_have_left() < oldest
        start = where(leaving, self._first_to_have_left(), maximum(known, oldest))
        stop = minimum(start + FILL_WIDTH, where(leaving, oldest, total))
        self.tree.fill(start, stop - start, ~leaving)
        self._known.assign(where(leaving, stack([stop, known]), stack([oldest, stop])))

    def reprioritize(self, rows: Tensor, priorities: Tensor) -> None:
        self.tree.update(rows, priorities)

    def state(self) -> Document:
        self.catch_up()
        tree = {path: memory_of(x) for path, x in variables_in(self.tree).items()}
        return super().state() | {"tree": tree}

    def load(self, state: Document) -> None:
        super().load(state)
        self.tree.load_state_dict(state["tree"])
        self._known.assign(self.table.cursors)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_routine": None}


def sample(sampler: Sampler, size: int, gamma: float, n_steps: int, beta: float = 1.0) -> Batch:
    """A batch of arrays, outside any compiled update."""
    sampler.catch_up()
    # One array, since every further argument costs the call a microsecond or two.
    numbers = np.array([beta, gamma, *discounts_for(gamma, n_steps)])
    batch: Batch = as_arrays(call(_draw, sampler, size, numbers))
    return batch


def _draw(sampler: Sampler, size: int, numbers: Tensor) -> Batch:
    beta, gamma, discounts = numbers[0], numbers[1], numbers[2:].astype(FLOAT32)
    batch = sampler.draw(size, discounts, beta)
    return batch if batch.steps is None else replace(batch, gamma=gamma.broadcast_to((size,)))


def open_table(
    form: RowFormat,
    capacity: int,
    frames: int | None,
    stream: RandomStream,
    priorities: Priorities | None,
) -> Sampler:
    """A new table, under the sampler that reads it."""
    if priorities is None:
        return Uniform(Table(form, capacity, frames), stream)
    table = Table(form, capacity, frames, extra_bytes=SumTree.BYTES_PER_ROW * capacity)
    return Prioritized(table, stream, priorities)
