"""A log as a table that samplers can read."""

from dataclasses import replace

import numpy as np

from rl_toolkit.datasets.episodes import EpisodeData, Frames
from rl_toolkit.envs.actions import ActionIndexer
from rl_toolkit.program.ir import INT64, Array, Type
from rl_toolkit.replay.frames import Layout, Store
from rl_toolkit.replay.storage import RowSchema, Storage
from rl_toolkit.replay.writer import RewardScaling

_UNCHANGED = RewardScaling()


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
    episodes: EpisodeData,
    actions: ActionIndexer,
    legal: Array | None,
    rewards: RewardScaling = _UNCHANGED,
    memory: int = 0,
    explored: Array | None = None,
) -> Storage:
    """`legal` has a mask over the actions for each state. `memory` is the width of blank ones.

    A window of steps ends before one that is `explored`.
    """
    space, action = episodes.spaces.observations, np.zeros(actions.space.shape, int)
    form = RowSchema.like(space.treedef, space.zeros(), action, None if legal is None else legal[0])
    form = replace(form, memory=memory, cuts=explored is not None)
    stores = [_LoggedStore(str(i), x, len(episodes)) for i, x in enumerate(episodes.frames)]
    table = Storage(form, len(episodes), stores)

    previous = np.arange(len(episodes)) - 1
    previous[episodes.first_steps] = -1
    columns = {
        "action": episodes.action,
        "reward": (episodes.reward * rewards.scale).clip(-rewards.clip, rewards.clip),
        "terminated": episodes.at_ends(episodes.terminated),
        "previous": previous,
    }
    if explored is not None:
        columns["explored"] = explored
    if legal is not None:
        columns |= {"mask": legal[episodes.before], "next_mask": legal[episodes.before + 1]}
    for i, (values, stack) in enumerate(episodes.frames):
        numbers = episodes.frame_numbers(stack, episodes.before)
        columns |= {f"obs{i}": numbers, f"next{i}": numbers + 1, f"frames{i}": values}
    for name, values in columns.items():
        table.arrays[name][...] = values
    table.hold(range(len(episodes)))
    return table
