"""Infers spaces from a dataset's columns, and checks its actions and masks."""

from collections.abc import Mapping

import numpy as np

from rl_toolkit.datasets.columns import Column
from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.codecs.base import MAX_ACTIONS, ActionCodec, encoded_actions
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.codecs.discrete import BranchedIndexer, JointIndexer
from rl_toolkit.envs.spaces import Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array


def discrete_space_spanning(array: Array) -> Space | None:
    """Return the smallest discrete space that holds the values, or None if there is none."""
    low, high = array.min(0).astype(float), array.max(0).astype(float)
    if (array % 1 != 0).any() or (high - low + 1).sum() > MAX_ACTIONS or abs(low).max() > 2**53:
        return None
    sizes, starts = (tuple(np.ravel(x).astype(int).tolist()) for x in (high - low + 1, low))
    return Space("discrete", array.shape[1:], "int64", sizes, starts)


def observation_space_for(name: str, obs: Raw, next_obs: Raw) -> Space:
    """Infer an observation space: Discrete for one integer per row, and a Box otherwise."""
    if not isinstance(obs, Mapping | tuple):
        arrays = [Column(x, y).numbers() for x, y in ((name, obs), (f"next_{name}", next_obs))]
        dtype, shape = np.result_type(*arrays), arrays[0].shape[1:]
        counts = dtype.kind in "iu" and arrays[0].ndim == arrays[1].ndim == 1 and arrays[0].size
        box = Space("box", shape, dtype.name, pixels=dtype == np.uint8 and len(shape) > 1)
        return (discrete_space_spanning(np.concatenate(arrays)) if counts else None) or box
    keys = sorted(obs) if isinstance(obs, Mapping) else range(len(obs))
    try:
        parts = [(x, observation_space_for(f"{name}[{x!r}]", obs[x], next_obs[x])) for x in keys]
    except (LookupError, TypeError):
        parts = []
    if not parts:
        raise InputError(f"`{name}` and `next_{name}` must have the same parts, and at least one.")
    return Space("dict" if isinstance(obs, Mapping) else "tuple", children=tuple(parts))


def parts_of(name: str, given: Raw, space: Space) -> list[Column]:
    """Return one column for each leaf of the space."""
    names = (name + "".join(f"[{key!r}]" for key in path) for path, _ in space.leaves())
    what = "an action" if name == "action" else "an observation"
    return list(map(Column, names, space.split(given, what)))


def actions_within(columns: list[Column], space: Space) -> Raw:
    """Return checked actions in the structure of `space`, given a column for each leaf."""
    return space.join(map(Column.within, columns, space.parts))


def mask_columns(name: str, given: Raw) -> list[Column]:
    """Return no column for None, one for an array, and one per component for a tuple."""
    parts = () if given is None else given if isinstance(given, tuple) else (given,)
    return [Column(name, x) for x in parts]


def read_masks(columns: list[Column], space: Space) -> Array:
    parts = tuple(x.booleans() for x in columns)
    try:
        return action_codec(space, None).mask(parts if len(parts) > 1 else parts[0], len(parts[0]))
    except InputError as error:
        raise InputError(f"In column {short_repr(columns[0].name)}, {error}.") from None


def require_legal(column: Column, action: Raw, masks: Array, space: Space) -> None:
    codec = action_codec(space, None)
    index = encoded_actions(codec, action)
    index = codec.split(index)[1] if isinstance(codec, ContinuousCodec) else index
    numbers = np.reshape(index, (len(masks), -1))
    column.require(np.take_along_axis(masks, numbers, 1), "is illegal by its mask")


def masks_for(actions: ActionCodec, masks: Array | None) -> Array | None:
    """Convert a dataset's masks to the columns of an agent that may use `branching`."""
    joint = action_codec(actions.space, None)
    if masks is None or not (
        isinstance(actions, BranchedIndexer) and isinstance(joint, JointIndexer)
    ):
        return masks
    each = np.stack([masks[:, (joint.components == i).any(1)].any(1) for i in range(actions.n)], 1)
    if (each[:, joint.components].all(-1) != masks).any():
        raise InputError(
            "The data's masks rule out combinations of actions, which `branching` cannot do."
        )
    return each
