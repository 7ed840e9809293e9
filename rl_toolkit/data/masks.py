"""The action masks of a log."""

import numpy as np

from rl_toolkit.data.columns import Column
from rl_toolkit.envs.actions import Actions, Branched, Joint, actions_of
from rl_toolkit.envs.kinds import Raw
from rl_toolkit.envs.spaces import Space
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array


def columns_in(name: str, given: Raw) -> list[Column]:
    """A tuple has one for each component of an action."""
    return [Column(name, x) for x in (given if isinstance(given, tuple) else [given])]


def read(columns: list[Column], space: Space) -> Array:
    parts = tuple(x.truths() for x in columns)
    try:
        return actions_of(space, None).mask(parts if len(parts) > 1 else parts[0], len(parts[0]))
    except InputError as error:
        raise InputError(f"In column {short_repr(columns[0].name)}, {error}.") from None


def require_legal(column: Column, action: Array, masks: Array, space: Space) -> None:
    numbers = actions_of(space, None).numbers_of(action).reshape(len(action), -1)
    column.require(np.take_along_axis(masks, numbers, 1), "is illegal by its mask")


def over(actions: Actions, masks: Array) -> Array:
    """A log's masks, with the columns of an agent that may have `branching`."""
    joint = actions_of(actions.space, None)
    if not (isinstance(actions, Branched) and isinstance(joint, Joint)):
        return masks
    each = np.stack([masks[:, (joint.components == i).any(1)].any(1) for i in range(actions.n)], 1)
    if (each[:, joint.components].all(-1) != masks).any():
        raise InputError(
            "The data's masks rule out combinations of actions, which `branching` cannot do."
        )
    return each
