"""Checks a transition that a user adds, before any of it is stored."""

import math
from collections.abc import Sequence

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import DTYPES, Array, Type, numbers_in
from rl_toolkit.replay.table import RowFormat
from rl_toolkit.replay.transition import Transition


def in_parts(obs: trees.Tree) -> tuple[trees.TreeDef, list[Array]]:
    """Text under a dict's keys is left out, as it is by the agent."""
    if isinstance(obs, dict):
        obs = {key: value for key, value in obs.items() if not isinstance(value, str)}
    leaves: list[object] = []
    treedef = trees.flatten(obs, leaves, trees.records)
    return treedef, [numbers_in(np.asarray(x)) for x in leaves]


def _is_finite(x: Array) -> bool:
    if x.dtype.kind != "f":
        return x.dtype in DTYPES
    # For a few numbers, Python is several times quicker than NumPy.
    return (
        all(map(math.isfinite, x.ravel().tolist())) if x.size < 32 else bool(np.isfinite(x).all())
    )


def require_finite(**fields: Sequence[Array]) -> None:
    for name, arrays in fields.items():
        for x in arrays:
            if not _is_finite(x):
                raise InputError(f"`{name}` must hold finite numbers, but has {short_repr(x)}.")


def require_same(name: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise InputError(f"This transition does not fit in its {name}: {found}, not {wanted}.")


def conform(step: Transition, form: RowFormat) -> None:
    """Give the step's observations the table's dtypes, once all of it is seen to fit."""
    shapes = [x.shape for x in form.leaves]
    require_same("shapes", [x.shape for x in (*step.obs, *step.next_obs)], shapes + shapes)
    require_same("action", step.action.shape, form.action.shape)
    require_same("reward", np.shape(step.reward), ())
    for mask in step.next_mask, step.mask:
        require_same("mask", () if mask is None else mask.shape, form.mask or ())
    step.obs = list(map(_as_stored, step.obs, form.leaves))
    step.next_obs = list(map(_as_stored, step.next_obs, form.leaves))
    step.action = step.action.astype(form.action.dtype)[()]
    step.reward = float(step.reward)


def _as_stored(array: Array, type_: Type) -> Array:
    if array.dtype == type_.dtype:
        return array
    stored = array.astype(type_.dtype)
    if stored.dtype.kind != "f" and not np.array_equal(stored, array):
        raise InputError(
            f"Replay holds {stored.dtype}, as it was first given, which cannot hold {short_repr(array)}."
        )
    return stored


def evident_stack(obs: Array, next_obs: Array) -> int:
    """How many frames an observation stacks, if this step shifts them by one."""
    if obs.dtype != np.uint8 or obs.ndim < 3:
        return 1
    frames, height, width = obs.shape[:3]
    # Three planes are taken for colours, which a blank screen would also seem to shift.
    screens = frames != 3 and frames <= 16 and min(height, width) > 32
    return frames if screens and np.array_equal(obs[1:], next_obs[:-1]) else 1
