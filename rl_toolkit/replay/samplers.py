"""Samplers choose the rows to learn from, in tensor operations that compile into the update."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from rl_toolkit.autodiff.functions import maximum, minimum, stack
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import Execution, PreparedCall, call
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.routines import LoopSteps, Routine
from rl_toolkit.autodiff.stateful import Stateful, variables_in
from rl_toolkit.autodiff.tensor import Tensor, arange, host_array, where
from rl_toolkit.autodiff.trees import Tree, map_leaves, unflatten
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import While
from rl_toolkit.program.ir import FLOAT32, FLOAT64, INT64, Array
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.frames import stores_for
from rl_toolkit.replay.storage import OLDEST, TOTAL, Discounts, RowSchema, Storage, discounts_for
from rl_toolkit.replay.sum_tree import FILL_WIDTH, Priorities, SumTree
from rl_toolkit.replay.transforms import Sequencing
from rl_toolkit.storage.archive import Document

_NO_COLUMNS = dict.fromkeys(Batch.__annotations__)


@dataclass(slots=True)
class _Drawing:
    key: object
    names: tuple[str, ...]
    """Of the results, up to any observations in parts."""
    call: PreparedCall


class Sampler(Stateful, ABC):
    _unlisted = frozenset({"_drawing", "_routine"})

    def __init__(self, table: Storage, stream: RandomStream, sequencing: Sequencing | None) -> None:
        self.table, self.stream, self.sequencing = table, stream, sequencing
        self._drawing: _Drawing | None = None
        self._routine: Routine | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(self._unlisted)

    def __execution__(self) -> Execution:
        return Execution(device=self.table.device)

    @abstractmethod
    def _pick(self, size: int, beta: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Rows, and any importance weights."""

    def draw(self, size: int, discounts: Discounts, beta: Tensor | None) -> Batch:
        """With replacement. `beta` is the exponent of any importance weights."""
        rows, weight = self._pick(size, beta)
        return self.read(rows, discounts, weight)

    def read(self, rows: Tensor, discounts: Discounts, weight: Tensor | None = None) -> Batch:
        """Those transitions, or a sequence around each."""
        if self.sequencing:
            return self.sequencing.around(self.table, rows, discounts, weight, self.stream)
        return self.table.gather(rows, discounts, weight)

    def sample(self, size: int, gamma: float, n_steps: int, beta: float) -> Batch:
        """A batch of arrays, outside any compiled update."""
        self.catch_up()
        if self.sequencing:
            whole = call(_draw_whole, self, np.array(beta), _numbers(gamma, n_steps), size)
            return cast(Batch, map_leaves(lambda x: x if x is None else x.numpy(), whole))
        key = size, gamma, n_steps, threading.get_ident()
        if not (drawing := self._drawing) or drawing.key != key:
            names = *self._columns(n_steps), "obs", "next_obs"
            prepared = PreparedCall(_draw, self, np.ones(()), _numbers(gamma, n_steps), size, names)
            plain = names[:-2] if self.table.form.treedef else names
            drawing = self._drawing = _Drawing(key, plain, prepared)
        results = drawing.call.run((beta,))
        arrays = map(np.ndarray.copy if type(results[0]) is np.ndarray else np.array, results)
        batch = object.__new__(Batch)  # Its own constructor would take as long as the draw.
        vars(batch).update(_NO_COLUMNS)
        vars(batch).update(zip(drawing.names, arrays, strict=False))
        if (treedef := self.table.form.treedef) is not None:
            vars(batch).update(obs=unflatten(treedef, arrays), next_obs=unflatten(treedef, arrays))
        return batch

    def _columns(self, n_steps: int) -> tuple[str, ...]:
        """Those of its batches, but for the observations."""
        masks = ("mask", "next_mask") if self.table.form.mask else ()
        windows = ("steps", "gamma") if n_steps > 1 else ()
        return "action", "reward", "terminated", "index", *masks, *windows

    def build_refresh_steps(self) -> LoopSteps:
        """They take note of the rows that have come and gone, and must come before `draw`."""
        return []

    def catch_up(self) -> None:
        """Take those steps now."""

    def reprioritize(self, rows: Tensor, priorities: Tensor) -> None:
        """Hear how much there was to learn from rows that were drawn."""

    def state_dict(self) -> Document:
        return {"stream": self.stream.numpy(), "tree": None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The table comes first."""
        self.stream.assign(state["stream"])


class UniformSampler(Sampler):
    def _pick(self, size: int, beta: Tensor | None) -> tuple[Tensor, Tensor | None]:
        table, fractions = self.table, self.stream.uniform((size,), FLOAT64)
        oldest, total = table.cursors[OLDEST], table.cursors[TOTAL]
        rows = oldest % table.capacity + (fractions * (total - oldest)).astype(INT64)
        return where(rows < table.capacity, rows, rows - table.capacity), None


class PrioritizedSampler(Sampler):
    """Schaul et al., "Prioritized experience replay", 2016."""

    def __init__(
        self,
        table: Storage,
        stream: RandomStream,
        sequencing: Sequencing | None,
        priorities: Priorities,
    ) -> None:
        super().__init__(table, stream, sequencing)
        self.tree = SumTree(table.capacity, *priorities)
        self._known = Variable(
            [0, 0], INT64
        )  # The table's cursors, as the tree last heard of them.

    def _pick(self, size: int, beta: Tensor | None) -> tuple[Tensor, Tensor]:
        strata = arange(size, self.table.device)
        rows = self.tree.find((strata + self.stream.uniform((size,), FLOAT64)) / size)
        mass = take_rows(self.tree.levels[0], rows)
        share = (mass.min() / mass).astype(FLOAT32).clip(min=1e-30)
        weight = share if beta is None else (share.log() * beta.astype(FLOAT32)).exp()
        return rows, weight

    def build_refresh_steps(self) -> LoopSteps:
        return [
            While(
                PreparedCall(PrioritizedSampler._is_behind, self),
                [PreparedCall(PrioritizedSampler._fill, self)],
            )
        ]

    def _columns(self, n_steps: int) -> tuple[str, ...]:
        return *super()._columns(n_steps), "weight"

    def catch_up(self) -> None:
        self._routine = self._routine or Routine(self.build_refresh_steps())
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

    def state_dict(self) -> Document:
        self.catch_up()
        tree = {path: host_array(x) for path, x in variables_in(self.tree).items()}
        return super().state_dict() | {"tree": tree}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.tree.load_state_dict(state["tree"])
        self._known.assign(self.table.cursors)


def _numbers(gamma: float, n_steps: int) -> Array:
    return np.array([gamma, *discounts_for(gamma, n_steps)])


def _draw_whole(sampler: Sampler, beta: Tensor, numbers: Tensor, size: int) -> Batch:
    batch = sampler.draw(size, numbers[1:].astype(FLOAT32), beta)
    if batch.steps is None:
        return batch
    return replace(batch, gamma=numbers[0].broadcast_to(batch.steps.shape))


def _draw(sampler: Sampler, beta: Tensor, numbers: Tensor, size: int, names: Sequence[str]) -> Tree:
    batch = _draw_whole(sampler, beta, numbers, size)
    return [getattr(batch, name) for name in names]


def open_table(
    form: RowSchema,
    capacity: int,
    frames: int | None,
    stream: RandomStream,
    priorities: Priorities | None,
    sequencing: Sequencing | None,
) -> Sampler:
    """A new table, under the sampler that reads it."""
    extra = 0 if priorities is None else SumTree.BYTES_PER_ROW * capacity
    table = Storage(form, capacity, stores_for(form.leaves, capacity, frames), extra)
    return sampler_for(table, stream, priorities, sequencing)


def sampler_for(
    table: Storage,
    stream: RandomStream,
    priorities: Priorities | None,
    sequencing: Sequencing | None,
) -> Sampler:
    if priorities is None:
        return UniformSampler(table, stream, sequencing)
    return PrioritizedSampler(table, stream, sequencing, priorities)
