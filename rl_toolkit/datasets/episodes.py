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
from rl_toolkit.datasets.schema import TableSchema, label_indices
from rl_toolkit.datasets.validation import Column, actions_within, parts_of
from rl_toolkit.envs.actions import action_indexer
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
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
        leaves = self.spaces.observations.leaves()
        return [
            values[self.frame_numbers(stack, states)].reshape(len(states), *leaf.shape)
            for (values, stack), (_, leaf) in zip(self.frames, leaves, strict=True)
        ]

    def actions_at(self, steps: Array) -> Raw:
        return map_leaves(lambda x: x[steps], self.action)

    @functools.cached_property
    def digest(self) -> str:
        return archive.digest(self.to_document())

    def to_document(self) -> Document:
        # Names and labels are the user's, so they go as text.
        table_schema = self.table_schema and self.table_schema.to_json()
        described = [[x.to_json() for x in self.spaces], table_schema]
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        if self.spaces.actions.children:
            arrays["action"] = self.spaces.actions.split(self.action)
        return arrays | {"described": json.dumps(described), "frames": self.frames}

    @staticmethod
    def from_document(saved: Document) -> EpisodeData:
        spaces, table_schema = json.loads(saved["described"])
        spaces, arrays = Spaces(*map(Space.from_json, spaces)), {x: saved[x] for x in _ARRAYS}
        actions = arrays["action"] if spaces.actions.children else [arrays["action"]]
        episodes = EpisodeData(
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


def convert_to_spaces(
    episodes: EpisodeData, spaces: Spaces, table_schema: TableSchema | None
) -> EpisodeData:
    """Return the data in `spaces`, which may be wider than those inferred from the data."""
    if episodes.spaces == spaces and table_schema in (None, episodes.table_schema):
        return episodes
    try:
        states, action = episodes.parts(np.arange(len(episodes.episode_of_state))), episodes.action
        if table_schema and episodes.table_schema:
            states, action = _relabelled(episodes.table_schema, table_schema, states, action)
        elif episodes.spaces.observations.treedef != spaces.observations.treedef:
            raise InputError("Their observations have other parts.")
        leaves = zip(states, spaces.observations.leaves(), strict=True)
        states = [Column("obs", x).within(leaf) for x, (_, leaf) in leaves]
        if episodes.spaces.actions.treedef != spaces.actions.treedef:
            raise InputError("Their actions have other parts.")
        action = actions_within(parts_of("action", action, spaces.actions), spaces.actions)
        _require_same_columns(episodes, spaces, table_schema)
    except InputError as error:
        raise InputError(
            f"The data has {episodes.spaces}, but {spaces} are needed. {error}"
        ) from None
    return replace(
        episodes,
        spaces=spaces,
        table_schema=table_schema,
        frames=frames_of(states, episodes.lengths),
        action=action,
    )


def _relabelled(
    old: TableSchema, new: TableSchema, states: list[Array], action: Array
) -> tuple[list[Array], Array]:
    table, labels, numbers = {}, iter(states[0].T), iter(states[-1].T)
    for name, shape, names in old.columns:
        if names:
            table[name] = np.array(names, object)[next(labels)]
        else:
            cells = [next(numbers) for _ in np.ndindex(shape)]
            table[name] = np.column_stack(cells).reshape(-1, *shape)
    if old.actions:
        action = np.array(old.actions, object)[action]
    if new.actions:
        action = label_indices(Column("action", action), new.actions)
    return new.space.split(new.observation(table)), action


def _discrete_choices(actions: Space) -> list[tuple[int, int]]:
    """Return the number of choices and the lowest value of each discrete component."""
    indexers = (action_indexer(x, None) for x in actions.parts if x.kind != "box")
    return [pair for x in indexers for pair in zip(x.sizes, x.starts, strict=True)]


def _require_same_columns(
    episodes: EpisodeData, spaces: Spaces, table_schema: TableSchema | None
) -> None:
    ours, theirs = (_discrete_choices(x.actions) for x in (episodes.spaces, spaces))
    old, new = episodes.table_schema, table_schema
    relabelled = old and new and old.actions != new.actions
    if episodes.masks is not None and (relabelled or ours != theirs):
        raise InputError("Its masks are over other actions.")


def refuse_labels(table_schema: TableSchema | None) -> None:
    """Refuse text actions for an environment, since nothing says which number each one is."""
    if table_schema and table_schema.actions:
        raise InputError(
            f"The actions are labels, {short_repr(table_schema.actions)}, and an environment takes "
            "numbers. Put its numbers in the table's column, or evaluate a function that turns the "
            "agent's answer into one."
        )
