"""A log as a table that samplers can read."""

from dataclasses import replace

import numpy as np

from rl_toolkit.data.log import Frames, Log
from rl_toolkit.envs.actions import Actions
from rl_toolkit.program.ir import INT64, Array, Type
from rl_toolkit.replay.observations import Layout, Store
from rl_toolkit.replay.table import RowFormat, Table
from rl_toolkit.replay.writers import RewardRule

_UNCHANGED = RewardRule()


class _LoggedStore(Store):
    """Rows hold the numbers of frames, as in a `FrameStore`, but none is ever added."""

    def __init__(self, name: str, frames: Frames, steps: int) -> None:
        numbers = Type((steps, frames.stack), INT64)
        self.layout: Layout = {
            f"obs{name}": numbers,
            f"next{name}": numbers,
            f"frames{name}": Type(frames.values.shape, frames.values.dtype),
        }


def table_of(
    log: Log,
    actions: Actions,
    legal: Array | None,
    rewards: RewardRule = _UNCHANGED,
    memory: int = 0,
    explored: Array | None = None,
) -> Table:
    """`legal` has a mask over the actions for each state. `memory` is the width of blank ones.

    A window of steps ends before one that is `explored`.
    """
    space, action = log.spaces.observations, np.zeros(actions.space.shape, int)
    form = RowFormat.like(space.treedef, space.zeros(), action, None if legal is None else legal[0])
    form = replace(form, memory=memory, cuts=explored is not None)
    stores = [_LoggedStore(str(i), x, len(log)) for i, x in enumerate(log.frames)]
    table = Table(form, len(log), stores)

    previous = np.arange(len(log)) - 1
    previous[log.firsts] = -1
    columns = {
        "action": log.action,
        "reward": (log.reward * rewards.scale).clip(-rewards.clip, rewards.clip),
        "terminated": log.at_ends(log.terminated),
        "previous": previous,
    }
    if explored is not None:
        columns["explored"] = explored
    if legal is not None:
        columns |= {"mask": legal[log.before], "next_mask": legal[log.before + 1]}
    for i, (values, stack) in enumerate(log.frames):
        numbers = log.frame_numbers(stack, log.before)
        columns |= {f"obs{i}": numbers, f"next{i}": numbers + 1, f"frames{i}": values}
    for name, values in columns.items():
        table.arrays[name][...] = values
    table.hold(range(len(log)))
    return table
