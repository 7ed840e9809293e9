"""Samplers choose the rows to learn from, in tensor operations that compile into the update."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from rl_toolkit.aliases import released_names
from rl_toolkit.autodiff.functions import maximum, minimum, stack
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import Execution, PreparedCall
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.routines import LoopSteps, Routine
from rl_toolkit.autodiff.stateful import Stateful, variables_in
from rl_toolkit.autodiff.tensor import Tensor, arange, host_array, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import While
from rl_toolkit.program.ir import FLOAT32, FLOAT64, INT64
from rl_toolkit.replay.frames import frame_rings
from rl_toolkit.replay.schema import RowSchema
from rl_toolkit.replay.storage import OLDEST, TOTAL, Storage
from rl_toolkit.replay.sum_tree import FILL_WIDTH, Priorities, SumTree
from rl_toolkit.storage.archive import Document


class Sampler(Stateful, ABC):
    """Chooses rows of `storage` with replacement, using the random numbers of `stream`."""

    def __init__(self, storage: Storage, stream: RandomStream) -> None:
        self.storage, self.stream = storage, stream

    def __execution__(self) -> Execution:
        return Execution(device=self.storage.device)

    @abstractmethod
    def sample_rows(self, size: int, beta: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return `size` rows, and any importance weights to the power `beta`."""

    def build_refresh_steps(self) -> LoopSteps:
        """Return the loop steps that account for new and evicted rows. They precede sampling."""
        return []

    def refresh(self) -> None:
        """Run the steps of `build_refresh_steps` now."""

    def update_priorities(self, rows: Tensor, priorities: Tensor) -> None:
        """Set the priorities of sampled rows. A uniform sampler ignores them."""

    def state_dict(self) -> Document:
        return {"stream": self.stream.numpy(), "tree": None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the sampler. Its storage must have been restored first."""
        self.stream.assign(state["stream"])


class UniformSampler(Sampler):
    def sample_rows(self, size: int, beta: Tensor | None) -> tuple[Tensor, Tensor | None]:
        storage, uniform = self.storage, self.stream.uniform((size,), FLOAT64)
        oldest, total = storage.visible()
        rows = oldest % storage.capacity + (uniform * (total - oldest)).astype(INT64)
        return where(rows < storage.capacity, rows, rows - storage.capacity), None


class PrioritizedSampler(Sampler):
    """Proportional prioritization: Schaul et al., "Prioritized experience replay", 2016.

    Attributes:
        synced: The storage's cursors when the tree was last refreshed.
    """

    _unlisted = frozenset({"_routine"})

    def __init__(self, storage: Storage, stream: RandomStream, priorities: Priorities) -> None:
        super().__init__(storage, stream)
        self.tree, self.synced = SumTree(storage.capacity, *priorities), Variable([0, 0], INT64)
        self._routine: Routine | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_routine": None}

    def sample_rows(self, size: int, beta: Tensor | None) -> tuple[Tensor, Tensor]:
        strata = arange(size, self.storage.device)
        rows = self.tree.find((strata + self.stream.uniform((size,), FLOAT64)) / size)
        mass = take_rows(self.tree.levels[0], rows)
        ratio = (mass.min() / mass).astype(FLOAT32).clip(min=1e-30)
        return rows, ratio if beta is None else (ratio.log() * beta.astype(FLOAT32)).exp()

    def build_refresh_steps(self) -> LoopSteps:
        fill = PreparedCall(PrioritizedSampler._fill, self)
        return [While(PreparedCall(PrioritizedSampler._is_behind, self), [fill])]

    def refresh(self) -> None:
        self._routine = self._routine or Routine(self.build_refresh_steps())
        while not self._routine.run():
            pass

    def _first_evicted(self) -> Tensor:
        """Return the first row that may have been evicted early. Older ones were overwritten."""
        return maximum(self.synced[OLDEST], self.storage.visible()[TOTAL] - self.storage.capacity)

    def _is_behind(self) -> Tensor:
        oldest, total = self.storage.visible()
        return (self._first_evicted() < oldest) | (self.synced[TOTAL] < total)

    def _fill(self) -> None:
        """Clear the priorities of a few evicted rows, or else set those of a few new rows."""
        (oldest, total), synced = self.storage.visible(), self.synced[TOTAL]
        evicting = self._first_evicted() < oldest
        start = where(evicting, self._first_evicted(), maximum(synced, oldest))
        stop = minimum(start + FILL_WIDTH, where(evicting, oldest, total))
        self.tree.fill(start, stop - start, ~evicting)
        self.synced.assign(where(evicting, stack([stop, synced]), stack([oldest, stop])))

    def update_priorities(self, rows: Tensor, priorities: Tensor) -> None:
        self.tree.update(rows, priorities)

    def state_dict(self) -> Document:
        self.refresh()
        tree = {path: host_array(x) for path, x in variables_in(self.tree).items()}
        return super().state_dict() | {"tree": tree}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.tree.load_state_dict(state["tree"])
        self.synced.assign(self.storage.visible())


def new_storage(schema: RowSchema, capacity: int, stack: int | None, prioritized: bool) -> Storage:
    """Make empty storage, unless it and any sum tree would not fit in memory."""
    tree_bytes = SumTree.BYTES_PER_ROW * capacity if prioritized else 0
    return Storage(schema, capacity, frame_rings(schema.observations, capacity, stack), tree_bytes)


def sampler_for(storage: Storage, stream: RandomStream, priorities: Priorities | None) -> Sampler:
    if priorities:
        return PrioritizedSampler(storage, stream, priorities)
    return UniformSampler(storage, stream)


__getattr__ = released_names(__name__)
