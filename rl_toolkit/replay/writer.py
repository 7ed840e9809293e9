"""Appends transitions to storage, and links those of each sub-environment into episodes."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.functions import concatenate, maximum, stack
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.prepared import Execution, PreparedCall
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, full, host_array, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.errors import logger
from rl_toolkit.program.ir import BOOL, FLOAT64, INT64, Array, Type
from rl_toolkit.replay.schema import PerEnv, Transition
from rl_toolkit.replay.storage import OLDEST, TOTAL, Storage

_EVICTED_EARLY = (
    "Replay has room for the images of only %d of its %d transitions, since episodes are very "
    "short or `stacked_frames` is wrong. The oldest transitions are dropped early."
)


class RewardScaling(NamedTuple):
    """Rewards are stored as they are learned: multiplied by `scale`, then clipped to ±`clip`."""

    scale: float = 1.0
    clip: float = math.inf

    def apply(self, reward: PerEnv) -> PerEnv:
        return (reward * self.scale).clip(-self.clip, self.clip)


class Writer(Stateful):
    """Writes one transition for each of `n_envs` sub-environments, in tensor operations.

    Images need Python, because frames are compared before they are shared. So with a frame ring,
    call `store_frames` before `write`, and `evict_rows_without_frames` after it.

    Attributes:
        latest: The number of the last transition in each running episode, or -1.
    """

    _unlisted = frozenset({"_warned"})

    def __init__(self, storage: Storage, rewards: RewardScaling, n_envs: int) -> None:
        self.storage, self.rewards, self._warned = storage, rewards, False
        self.latest = Variable(np.full(n_envs, -1), INT64)
        self._frame_numbers = tuple(
            (name, Variable(np.zeros((n_envs, *storage.array(name).shape[1:])), INT64))
            for i in storage.frames
            for name in (f"obs{i}", f"next{i}", f"mark{i}")
        )

    def write(self, steps: Transition, valid: Tensor) -> None:
        """Store the transition of each sub-environment for which `valid` is true."""
        storage, capacity = self.storage, self.storage.capacity
        previous = self.latest.detach()
        numbers = storage.cursors[TOTAL] + valid.cumsum(0) - 1
        total = numbers[-1] + 1
        oldest = maximum(storage.cursors[OLDEST], total - capacity)
        # Whatever must not be stored goes into the spare row, whose index is `capacity`.
        rows = where(valid & (numbers >= oldest), numbers % capacity, capacity)
        earlier = where(valid & (previous >= oldest), previous % capacity, capacity)
        values = storage.schema.by_column(steps.action)
        values |= {"terminated": steps.terminated, "previous": previous}
        values |= {"reward": self.rewards.apply(steps.reward), **steps.extras}
        for i, (obs, next_obs) in enumerate(zip(steps.obs, steps.next_obs, strict=True)):
            values |= {f"obs{i}": obs, f"next{i}": next_obs}
        for name, value in (values | dict(self._frame_numbers)).items():
            storage.write(name, rows, value)
        storage.write("next", concatenate([rows, earlier]), concatenate([rows * 0 - 1, rows]))
        ended = steps.terminated | steps.truncated
        self.latest.assign(where(valid, where(ended, -1, numbers), previous))
        storage.cursors.assign(stack([oldest, total]))

    def store_frames(self, steps: Transition, envs: Iterable[int]) -> None:
        """Add the new frames of these sub-environments, and keep their numbers for `write`."""
        storage, latest = self.storage, host_array(self.latest).tolist()
        staged = [host_array(x) for _, x in self._frame_numbers]
        for env, (k, (i, ring)) in itertools.product(envs, enumerate(storage.frames.items())):
            obs, next_obs, mark = staged[3 * k : 3 * k + 3]
            shared = storage.array(f"next{i}")[latest[env] % storage.capacity].tolist()
            shared = shared if latest[env] >= storage.stored.start else []
            mark[env], images = ring.count, (steps.obs[i][env], steps.next_obs[i][env])
            obs[env], next_obs[env] = ring.add(storage.array(f"frames{i}"), shared, *images)

    def evict_rows_without_frames(self) -> None:
        storage, cursors = self.storage, host_array(self.storage.cursors)
        for i, ring in storage.frames.items():
            marks, oldest_frame = storage.array(f"mark{i}"), ring.count - ring.room
            while ring.first_needed(marks.item(cursors.item(OLDEST) % len(marks))) < oldest_frame:
                cursors[OLDEST] += 1
                if not self._warned and (size := len(storage.stored)) < 0.9 * len(marks):
                    self._warned = True
                    logger.warning(_EVICTED_EARLY, size, len(marks))

    def end_episodes(self) -> None:
        """Make sure that the next transitions continue no earlier ones, as after a truncation."""
        self.latest.assign(np.full(len(self.latest), -1))


class SingleWriter(Writer):
    """Takes single transitions from Python, and passes them to `write` in one compiled call.

    A transition continues the one before it only if it starts where that one ended.
    """

    _unlisted = Writer._unlisted | {"_arrays", "_slots", "_extra_slots", "_call"}  # noqa: SLF001

    def __init__(self, storage: Storage, rewards: RewardScaling) -> None:
        super().__init__(storage, rewards, 1)
        schema, flag = storage.schema, Type((), BOOL)
        types = [*schema.observations * 2, *schema.actions, Type((), FLOAT64), flag, flag]
        types += [type_ for _, type_ in schema.extras]
        self._staged = tuple(Variable(np.zeros((1, *x.shape), x.dtype)) for x in types)
        self._prepare()

    def _transition(self, fields: Sequence[PerEnv]) -> Transition:
        schema, n = self.storage.schema, len(self.storage.schema.observations)
        action = trees.unflatten(schema.action_treedef, iter(fields[2 * n :]))
        reward, terminated, truncated, *extras = fields[2 * n + len(schema.actions) :]
        named = {name: x for (name, _), x in zip(schema.extras, extras, strict=True)}
        obs, next_obs = fields[:n], fields[n : 2 * n]
        return Transition(obs, action, reward, next_obs, terminated, truncated, named)

    def _prepare(self) -> None:
        arrays = list(map(host_array, self._staged))
        self._arrays, slots = self._transition(arrays), list(map(_slot, arrays))
        self._extra_slots = self._transition(slots).extras
        self._slots = [
            (i, *slot) for i, slot in enumerate(slots[: len(slots) - len(self._extra_slots)])
        ]
        self._call = PreparedCall(SingleWriter._check_and_write, self)

    def __execution__(self) -> Execution:
        return Execution()

    def __getstate__(self) -> dict[str, object]:
        return dict(self._members()) | {"_warned": False}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._prepare()

    def add(self, fields: Sequence[PerEnv], extras: Mapping[str, PerEnv] | None = None) -> None:
        """Store a transition. Extras that the schema lacks are ignored.

        `fields` holds the leaves of both observations and of the action, then the reward,
        `terminated` and `truncated`. A field that is not finite, or not of the schema's type,
        raises TypeError, ValueError or OverflowError before anything is stored.
        """
        for i, view, key in self._slots:
            view[key] = fields[i]
        if extras:
            for name in extras.keys() & self._extra_slots.keys():
                view, key = self._extra_slots[name]
                view[key] = extras[name]
        if self.storage.frames:
            self._add_with_frames()
        else:
            self._call.run()

    def _add_with_frames(self) -> None:
        storage, step, latest = self.storage, self._arrays, host_array(self.latest)
        fields = *step.obs, *step.next_obs, step.reward, *trees.leaves_of(step.action)
        if not all(np.isfinite(x).all() for x in fields if x.dtype.kind == "f"):
            raise ValueError
        for i, ring in storage.frames.items():
            numbers = storage.array(f"next{i}")[latest[0] % storage.capacity]
            if storage.array(f"frames{i}")[numbers % ring.room].tobytes() != step.obs[i].tobytes():
                latest[0] = -1
        self.store_frames(step, [0])
        self._call.run()
        self.evict_rows_without_frames()

    def _check_and_write(self) -> None:
        step, storage = self._transition(self._staged), self.storage
        for x in self._staged:
            if x.dtype.kind == "f":
                ensure(x.isfinite(), ValueError, "")
        for i, obs in enumerate(step.obs):
            if i not in storage.frames:
                continues = (storage.read(f"next{i}", self.latest % storage.capacity) == obs).all()
                self.latest.assign(where(continues, self.latest, -1))
        self.write(step, valid=full((1,), True, BOOL))


def _slot(staged: Array) -> tuple[Any, object]:
    """Return `(view, key)`, such that `view[key] = value` sets `staged[0]` or refuses a cast.

    A memoryview does this check itself, and in half the time that NumPy takes for a copy.
    """
    if staged.ndim == 1:
        return staged.data, 0
    return (staged[0].data, slice(None)) if staged.ndim == 2 else (_ExactCopy(staged), 0)


class _ExactCopy:
    def __init__(self, staged: Array) -> None:
        self._row = staged[0]

    def __setitem__(self, key: object, value: PerEnv) -> None:
        if type(value) is not np.ndarray or value.shape != self._row.shape:
            raise TypeError
        np.copyto(self._row, value, "no")
