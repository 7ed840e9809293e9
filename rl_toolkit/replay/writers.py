"""Writers append to a table. Each lane has its own, so that no two episodes run into each other."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.program.ir import Array
from rl_toolkit.replay.table import OLDEST, TOTAL, Table
from rl_toolkit.replay.transition import Transition

_CROWDED = (
    "Replay has room for the images of only %d of its %d transitions, since episodes are very "
    "short or `stacked_frames` is wrong. The oldest transitions leave early."
)


class RewardRule(NamedTuple):
    """Rewards are stored as they are learned from: scaled, then clipped to this size."""

    scale: float = 1.0
    clip: float = math.inf


class Writer:
    """Stores the steps of one lane. Each continues the one before, until an episode ends."""

    def __init__(self, table: Table, rewards: RewardRule, latest: Array | None = None) -> None:
        self.table, self.rewards = table, rewards
        self.latest = np.full(1, -1) if latest is None else latest
        """The number of the open episode's last transition, or -1."""
        self._scale, self._clip = rewards
        self._arrays = arrays = table.arrays
        self._cursors, self._capacity = table.counts, table.capacity
        self._stores, self._frame_stores = list(enumerate(table.stores)), table.frame_stores
        scalars = [arrays[name] for name in ("reward", "terminated", "previous", "next")]
        # A memoryview sets one number in half the time that NumPy takes.
        self._action: Any = arrays["action"] if table.form.action.shape else arrays["action"].data
        self._views: list[memoryview[Any]] = [x.data for x in (self.latest, *scalars)]
        self._explored: Any = arrays["explored"].data if table.form.cuts else None

    def __reduce__(self) -> tuple[object, ...]:
        return Writer, (self.table, self.rewards, self.latest)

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
        for i, store in self._stores:
            store.write(row, earlier, step.obs[i], step.next_obs[i])
        latest[0] = -1 if step.ended else total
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


class VectorWriter:
    """Stores a step of several lanes, with one operation per column where it can."""

    def __init__(self, table: Table, rewards: RewardRule, lanes: int) -> None:
        self.table, self.rewards = table, rewards
        self.latest = np.full(lanes, -1)
        self._all = np.arange(lanes)
        in_turn = table.frame_stores or lanes > table.capacity
        self._each = [Writer(table, rewards, self.latest[i : i + 1]) for i in self._all if in_turn]

    def write(self, steps: Transition, explored: Array) -> None:
        """`explored` has an entry for every lane, even one that made no step."""
        lanes = self._all if steps.lanes is None else steps.lanes
        if self._each:
            for i, lane in enumerate(lanes.tolist()):
                self._each[lane].write(steps.pick(i), bool(explored[lane]))
            return
        table, arrays, (scale, clip) = self.table, self.table.arrays, self.rewards
        first, total = table.counts[TOTAL], table.counts[TOTAL] + len(lanes)
        oldest = max(table.counts[OLDEST], total - table.capacity)
        numbers, previous = np.arange(first, total), self.latest[lanes]
        rows, linked = numbers % table.capacity, previous >= oldest
        reward = steps.reward if scale == 1 else steps.reward * scale
        arrays["action"][rows] = steps.action
        arrays["reward"][rows] = reward.clip(-clip, clip) if clip < math.inf else reward
        arrays["terminated"][rows] = steps.terminated
        arrays["previous"][rows] = previous
        arrays["next"][rows] = -1
        arrays["next"][previous[linked] % table.capacity] = rows[linked]
        if table.form.cuts:
            arrays["explored"][rows] = explored[lanes]
        if steps.next_mask is not None:
            arrays["mask"][rows], arrays["next_mask"][rows] = steps.mask, steps.next_mask
        for store, obs, next_obs in zip(table.stores, steps.obs, steps.next_obs, strict=True):
            store.write(rows, -1, obs, next_obs)
        self.latest[lanes] = np.where(steps.ended, -1, numbers)
        table.counts[OLDEST], table.counts[TOTAL] = oldest, total

    def cut(self) -> None:
        self.latest[:] = -1
