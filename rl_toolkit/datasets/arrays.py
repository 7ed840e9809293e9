"""Reads a dataset from arrays that have one row per transition."""

from collections.abc import Mapping

import gymnasium as gym
import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.datasets.columns import Column, same_length
from rl_toolkit.datasets.episodes import EpisodeData, frames_of
from rl_toolkit.datasets.validation import (
    actions_within,
    discrete_space_spanning,
    mask_columns,
    observation_space_for,
    parts_of,
    read_masks,
    require_legal,
)
from rl_toolkit.envs.actions import action_indexer, action_space_of
from rl_toolkit.envs.codecs.base import MAX_ACTIONS
from rl_toolkit.envs.spaces import MASK_KEY, Space, Spaces
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array


def from_arrays(
    given: Mapping[str, Raw], observation_space: object, action_space: object
) -> EpisodeData:
    """Check the arrays that `Dataset` was given, and group their rows into episodes."""
    if observation_space is None:
        space = observation_space_for("obs", given["obs"], given["next_obs"])
    else:
        space = Space.of(observation_space)
    sides = [parts_of(name, given[name], space) for name in ("obs", "next_obs")]
    reward, *ends = (Column(x, given[x]) for x in ("reward", "terminated"))
    ends += [] if given["truncated"] is None else [Column("truncated", given["truncated"])]
    legal, next_legal = _mask_columns(given, space)
    if action_space is None:
        actions = _inferred_action_space("action", given["action"], legal)
    else:
        actions = action_space_of(action_space)
    action = parts_of("action", given["action"], actions)
    same_length([*sides[0], *action, reward, *sides[1], *ends, *legal, *next_legal])

    leaves = [leaf for _, leaf in space.leaves()]
    obs, next_obs = (list(map(Column.within, side, leaves)) for side in sides)
    flags = [x.single().booleans() for x in ends]
    is_last, notices = _ends(np.any(flags, 0), obs, next_obs)
    last_steps = np.flatnonzero(is_last)
    lengths = np.diff(last_steps, prepend=-1)
    taken, masks = actions_within(action, actions), None

    def with_final_states(before: Array, after: Array) -> Array:
        return np.insert(before, last_steps + 1, after[last_steps], 0)

    if legal:
        now = read_masks(legal, actions)
        require_legal(action[0], taken, now, actions)
        later = read_masks(next_legal, actions) if next_legal else np.ones_like(now)
        masks = with_final_states(now, later)
    return EpisodeData(
        spaces=Spaces(space, actions),
        frames=frames_of(list(map(with_final_states, obs, next_obs)), lengths),
        masks=masks,
        action=trees.map_leaves(np.copy, taken),
        reward=reward.single().numbers().astype(float),
        lengths=lengths,
        terminated=flags[0][last_steps],
        unfollowed=np.zeros(len(last_steps)),
        infers_actions=action_space is None,
        notices=notices,
    )


def _mask_columns(given: Mapping[str, Raw], space: Space) -> tuple[list[Column], list[Column]]:
    now, later = given["mask"], given["next_mask"]
    if now is None and space.mask_space:
        now, later = given["obs"][MASK_KEY], given["next_obs"][MASK_KEY]
    if now is None and later is not None:
        raise InputError("`next_mask` needs `mask` too.")
    return mask_columns("mask", now), mask_columns("next_mask", later)


def _ends(flagged: Array, obs: list[Array], next_obs: list[Array]) -> tuple[Array, tuple[str, ...]]:
    """Mark each episode's last step: it is flagged, or the next row starts somewhere else.

    Also return a notice if some are not flagged.
    """
    parted, notices = np.zeros_like(flagged), []
    for before, after in zip(obs, next_obs, strict=True):
        parted[:-1] |= (before[1:] != after[:-1]).any(tuple(range(1, before.ndim)))
    if (unflagged := np.flatnonzero(parted & ~flagged)).size:
        notices.append(
            f"{len(unflagged):,} rows, first row {unflagged[0] + 1}, do not start where the row "
            "before them led, so each begins an episode. `returns` and `estimate` need the rows of "
            "an episode in order."
        )
    parted[-1] = True
    return np.asarray(flagged | parted), tuple(notices)


def _inferred_action_space(name: str, given: Raw, legal: list[Column]) -> Space:
    """Infer the space of an array of actions, or of a dict or a tuple of arrays."""
    if isinstance(given, Mapping) and given:
        kind, keys = "dict", sorted(given)
    elif isinstance(given, tuple) and any(np.ndim(x) != np.ndim(given[0]) for x in given):
        kind, keys = "tuple", list(range(len(given)))
    else:
        column = Column(name, given)
        same_length([column])
        return action_space_for(column, legal)
    parts = ((x, _inferred_action_space(f"{name}[{x!r}]", given[x], [])) for x in keys)
    return Space(kind, children=tuple(parts))


def action_space_for(action: Column, legal: list[Column]) -> Space:
    """Infer an action space from the smallest and largest action, widened to fit the masks.

    It is discrete if all values are whole numbers, and a Box otherwise.
    """
    values = action.numbers()
    if (values % 1 != 0).any():
        low, high = np.asarray(values.min(0)), np.asarray(values.max(0))
        return action_space_of(gym.spaces.Box(low, high, low.shape, values.dtype.type))
    space = discrete_space_spanning(values.reshape(-1) if values.size == len(values) else values)
    if space is None:
        raise InputError(f"The actions span more than {MAX_ACTIONS:,} values. Number them from 0.")
    widths = tuple(x.cells.shape[-1] for x in legal)
    if len(widths) == len(space.sizes):
        starts = tuple(
            0 if 0 <= low <= n - size else low
            for low, size, n in zip(space.starts, space.sizes, widths, strict=True)
        )
        space = Space("discrete", space.shape, space.dtype, widths, starts)
    action_indexer(space, None)
    return space
