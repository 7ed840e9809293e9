"""Writers append to a table. Each lane has its own, so that no two episodes run into each other."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.autodiff.functions import concatenate, maximum, stack
from rl_toolkit.autodiff.indexing import put_rows
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, host_array, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import INT64, Array
from rl_toolkit.replay.schema import Transition
from rl_toolkit.replay.storage import OLDEST, TOTAL, Storage

_CROWDED = (
    "Replay has room for the images of only %d of its %d transitions, since episodes are very "
    "short or `stacked_frames` is wrong. The oldest transitions leave early."
)


class RewardScaling(NamedTuple):
    """Rewards are stored as they are learned from: scaled, then clipped to this size."""

    scale: float = 1.0
    clip: float = math.inf


class Writer:
    """Stores the steps of one lane in Python. Each continues the last, until an episode ends."""

    def __init__(self, lanes: "LaneWriter", lane: int) -> None:
        self._lanes, self._lane = lanes, lane
        self.table = table = lanes.table
        self.latest = host_array(lanes.latest)[lane : lane + 1]
        self._scale, self._clip = lanes.rewards
        self._arrays = arrays = table.arrays
        self._cursors, self._capacity = table.counts, table.capacity
        self._stores, self._frame_stores = list(enumerate(table.stores)), table.frame_stores
        scalars = [arrays[name] for name in ("reward", "terminated", "previous", "next")]
        # A memoryview sets one number in half the time that NumPy takes.
        self._action: Any = arrays["action"] if table.form.action.shape else arrays["action"].data
        self._views: list[memoryview[Any]] = [x.data for x in (self.latest, *scalars)]
        self._explored: Any = arrays["explored"].data if table.form.cuts else None
        self._memory = arrays.get("memory")

    def __reduce__(self) -> tuple[object, ...]:
        return Writer, (self._lanes, self._lane)

    def write(self, step: Transition, explored: bool = False) -> None:
        latest, rewards, terminals, before, after = self._views
        cursors, capacity = self._cursors, self._capacity
        oldest, total = cursors[OLDEST], cursors[TOTAL]
        row, previous, reward = total % capacity, latest[0], step.reward * self._scale
        if total - oldest == capacity:
            cursors[OLDEST] = oldest = oldest + 1
        if not -self._clip <= reward <= self._clip:
            reward = math.copysign(self._clip, reward)
        self._action[row] = step.action
        rewards[row] = reward
        terminals[row] = step.terminated
        before[row] = previous
        after[row] = earlier = -1
        if previous >= oldest:
            earlier = previous % capacity
            after[earlier] = row
        if self._explored is not None:
            self._explored[row] = explored
        if step.next_mask is not None:
            self._arrays["mask"][row] = step.mask
            self._arrays["next_mask"][row] = step.next_mask
        if self._memory is not None:
            self._memory[row] = 0 if step.memory is None else step.memory
        for i, store in self._stores:
            store.write(row, earlier, step.obs[i], step.next_obs[i])
        latest[0] = -1 if step.terminated or step.truncated else total
        cursors[TOTAL] = total + 1
        if self._frame_stores:
            self._drop_rows_without_frames()

    def _drop_rows_without_frames(self) -> None:
        cursors, capacity = self._cursors, self._capacity
        for store in self._frame_stores:
            while store.may_be_lost(cursors[OLDEST] % capacity):
                cursors[OLDEST] += 1
                held = cursors[TOTAL] - cursors[OLDEST]
                if not store.crowded and held < 0.9 * capacity:
                    store.crowded = True
                    logging.getLogger("rl_toolkit").warning(_CROWDED, held, capacity)

    def ended_in(self, obs: Sequence[Array]) -> bool:
        """Whether the lane's last step led to this observation."""
        row = self.latest[0] % self.table.capacity
        return all(store.ends_in(row, obs[i]) for i, store in self._stores)

    def cut(self) -> None:
        """End the open episode, as a truncation does."""
        self.latest[:] = -1


class LaneWriter(Stateful):
    """Stores a step of every lane, in tensor operations. A table with frames needs `Writer`."""

    def __init__(self, table: Storage, rewards: RewardScaling, lanes: int) -> None:
        self.table, self.rewards = table, rewards
        self.latest = Variable(np.full(lanes, -1), INT64)
        """The number of each open episode's last transition, or -1."""

    def write(self, steps: Transition, real: Tensor, explored: Tensor) -> None:
        """Lanes that are not `real` made no step."""
        table, capacity, (scale, clip) = self.table, self.table.capacity, self.rewards
        columns, previous = dict(table.columns), self.latest.detach()
        numbers = table.cursors[TOTAL] + real.cumsum(0) - 1
        total = numbers[-1] + 1
        oldest = maximum(table.cursors[OLDEST], total - capacity)
        # What is not to be stored goes into the spare row after the last.
        rows = where(real & (numbers >= oldest), numbers % capacity, capacity)
        earlier = where(real & (previous >= oldest), previous % capacity, capacity)
        values = {
            "action": steps.action,
            "reward": (steps.reward * scale).clip(-clip, clip),
            "terminated": steps.terminated,
            "previous": previous,
            "explored": explored,
            "mask": steps.mask,
            "next_mask": steps.next_mask,
            "memory": steps.memory,
        }
        for i, (obs, next_obs) in enumerate(zip(steps.obs, steps.next_obs, strict=True)):
            values |= {f"obs{i}": obs, f"next{i}": next_obs}
        for name, column in table.columns:
            if name in values:
                column.assign(put_rows(column, rows, values[name].astype(column.dtype)))
        links = concatenate([rows, earlier]), concatenate([rows * 0 - 1, rows])
        columns["next"].assign(put_rows(columns["next"], *links))
        ended = steps.terminated | steps.truncated
        self.latest.assign(where(real, where(ended, -1, numbers), previous))
        table.cursors.assign(stack([oldest, total]))

    def cut(self) -> None:
        self.latest.assign(np.full(len(self.latest), -1))
