"""The checked episodes of a dataset, stored end to end. T steps pass through T + 1 states."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rl_toolkit.aliases import RenamedAttributes
from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.datasets.schema import TableSchema
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array
from rl_toolkit.storage import archive
from rl_toolkit.storage.archive import Document


class Frames(NamedTuple):
    """One observation array for all states. Stacked frames that overlap are stored only once."""

    values: Array
    stack: int

    @staticmethod
    def of(states: Array, lengths: Array) -> Frames:
        first_steps = np.cumsum(lengths + 1) - lengths - 1
        if states.ndim < 3 or states.shape[1] < 2:
            return Frames(states, 1)
        slides = np.ones(len(states), bool)
        for i in range(1, states.shape[1]):
            slides[1:] &= (states[1:, i - 1] == states[:-1, i]).reshape(len(states) - 1, -1).all(1)
        slides[first_steps] = True
        if not slides.all():
            return Frames(states, 1)
        new = np.zeros(states.shape[:2], bool)
        new[first_steps] = new[:, -1] = True
        return Frames(states[new], states.shape[1])


@dataclass(frozen=True, eq=False, kw_only=True)
class EpisodeData(RenamedAttributes):
    """The arrays behind a `Dataset`.

    Attributes:
        frames: The observations of all states, one entry per leaf of the space.
        masks: The legal actions of each state, in the columns of `action_codec(space, None)`.
        action: The action of each step, in the structure of the action space.
        lengths: The number of steps in each episode.
        terminated: Whether each episode reached a terminal state.
        unfollowed: For each episode, the reward of a table's last row if that row is not a step.
        final_action: For a table, the action in each episode's last row.
        infers_actions: Whether the action space was inferred from arrays, and not given.
        notices: What was noticed when the data was read.
        summary: How each column of a table was read.
        file: The path or id that the data was loaded from.
    """

    spaces: Spaces
    table_schema: TableSchema | None = None
    frames: tuple[Frames, ...]
    masks: Array | None
    action: Raw
    reward: Array
    lengths: Array
    terminated: Array
    unfollowed: Array
    final_action: Array | None = None
    infers_actions: bool = False
    notices: tuple[str, ...] = ()
    summary: tuple[str, ...] = ()
    file: str | None = None

    def __len__(self) -> int:
        return len(self.reward)

    @functools.cached_property
    def last_steps(self) -> Array:
        """The index of each episode's last step."""
        return np.asarray(np.cumsum(self.lengths) - 1)

    @property
    def first_steps(self) -> Array:
        return np.asarray(self.last_steps - self.lengths + 1)

    @functools.cached_property
    def before(self) -> Array:
        """The index of the state in which each step was taken. The step led to the next state."""
        episodes = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return np.asarray(np.arange(len(self)) + episodes)

    @functools.cached_property
    def episode_of_state(self) -> Array:
        return np.repeat(np.arange(len(self.lengths)), self.lengths + 1)

    def at_ends(self, each: Array) -> Array:
        """Spread one flag per episode to one per step, which is set only at the last step."""
        steps = np.zeros(len(self), bool)
        steps[self.last_steps] = each
        return steps

    def frame_numbers(self, stack: int, states: Array) -> Array:
        first = states + (stack - 1) * self.episode_of_state[states]
        return np.asarray(first[:, None] + np.arange(stack))

    def parts(self, states: Array) -> list[Array]:
        """Return the observations of the given states, as one array per leaf of the space."""
        leaves = zip(self.frames, self.spaces.observations.parts, strict=True)
        return [self.leaf_of(frames, leaf, states) for frames, leaf in leaves]

    def leaf_of(self, frames: Frames, leaf: Space, states: Array) -> Array:
        values = frames.values[self.frame_numbers(frames.stack, states)]
        return np.asarray(values.reshape(len(states), *leaf.shape))

    def table(self) -> dict[str | int, Array]:
        """Return the cells of all states by column, or {} if the data is not from a table."""
        states = np.arange(len(self.episode_of_state))
        return self.table_schema.decoded(self.parts(states)) if self.table_schema else {}

    def without_table(self) -> EpisodeData:
        """Return the bare arrays, whose spaces stand as they are."""
        return replace(self, table_schema=None, final_action=None, infers_actions=False)

    def held_out(self, share: float) -> Array:
        """Mark a share of the episodes, the same on every call. A smaller share is part of it."""
        count = len(self.lengths)
        if share and count < 2:
            raise InputError("`holdout` needs at least two episodes, and the data has one.")
        size = min(max(round(share * count), 1), count - 1) if share else 0
        return np.asarray(np.random.RandomState(0).permutation(count) < size)  # Stable for good.

    def subset(self, chosen: Array) -> EpisodeData:
        """Return the episodes for which `chosen`, shape (episodes,), is true."""

        def rows_of(x: Array, extra_rows: int) -> Array:
            return np.asarray(x[np.repeat(chosen, self.lengths + extra_rows)])

        return replace(
            self,
            frames=tuple(Frames(rows_of(x, stack), stack) for x, stack in self.frames),
            masks=None if self.masks is None else rows_of(self.masks, 1),
            action=map_leaves(lambda x: rows_of(x, 0), self.action),
            reward=rows_of(self.reward, 0),
            final_action=None if self.final_action is None else self.final_action[chosen],
            **{x: getattr(self, x)[chosen] for x in ("lengths", "terminated", "unfollowed")},
        )

    def actions_at(self, steps: Array) -> Raw:
        return map_leaves(lambda x: x[steps], self.action)

    @functools.cached_property
    def digest(self) -> str:
        """A digest of all that training depends on, which a resumed run compares."""
        schema = self.table_schema and replace(self.table_schema, booleans=())
        return archive.digest(self._contents(schema))

    def to_document(self) -> Document:
        notes = {"notices": self.notices, "summary": self.summary}
        details = {"final_action": self.final_action, "infers_actions": self.infers_actions}
        return self._contents(self.table_schema) | details | {"notes": json.dumps(notes)}

    def _contents(self, schema: TableSchema | None) -> Document:
        # Names and labels are the user's, so they go as text.
        described = [[x.to_json() for x in self.spaces], schema and schema.to_json()]
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        if self.spaces.actions.children:
            arrays["action"] = self.spaces.actions.split(self.action)
        return arrays | {"described": json.dumps(described), "frames": self.frames}

    @staticmethod
    def from_document(saved: Document) -> EpisodeData:
        spaces, table_schema = json.loads(saved["described"])
        spaces, arrays = Spaces(*map(Space.from_json, spaces)), {x: saved[x] for x in _ARRAYS}
        actions = arrays["action"] if spaces.actions.children else [arrays["action"]]
        notes = json.loads(saved.get("notes", "{}"))
        episodes = EpisodeData(
            final_action=saved.get("final_action"),
            infers_actions=saved.get("infers_actions", False),
            notices=tuple(notes.get("notices", ())),
            summary=tuple(notes.get("summary", ())),
            spaces=spaces,
            table_schema=table_schema and TableSchema.from_json(table_schema),
            frames=tuple(Frames(*x) for x in saved["frames"]),
            **arrays | {"action": spaces.actions.join(actions)},
        )
        steps, count = len(episodes), len(episodes.lengths)
        counts = {len(x) - n * count for x, n in episodes.frames}
        counts |= {*map(len, actions), episodes.lengths.sum()}
        if counts != {steps} or episodes.lengths.min() < 1:
            raise ValueError("its columns differ in length")
        return episodes


_ARRAYS = ("masks", "action", "reward", "lengths", "terminated", "unfollowed")


def frames_of(states: Sequence[Array], lengths: Array) -> tuple[Frames, ...]:
    return tuple(Frames.of(x, lengths) for x in states)
