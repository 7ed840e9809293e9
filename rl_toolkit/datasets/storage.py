"""Puts a dataset into replay storage, so that every sampler and transform can read it."""

from collections.abc import Mapping

import numpy as np

from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.program.ir import Array, Type
from rl_toolkit.replay.frames import FrameRing
from rl_toolkit.replay.schema import MASK, NEXT_MASK, RowSchema
from rl_toolkit.replay.storage import Storage
from rl_toolkit.replay.writer import RewardScaling


def storage_of(
    episodes: EpisodeData, schema: RowSchema, rewards: RewardScaling, columns: Mapping[str, Array]
) -> Storage:
    """Return storage with one row for each step. Extras that `columns` lacks are zeros.

    The dataset stays apart from replay, so that nothing overwrites it and a checkpoint needs only
    its digest.
    """
    rings = {
        i: FrameRing(Type(x.shape[1:], x.dtype), n, len(x))
        for i, (x, n) in enumerate(episodes.frames)
    }
    storage, previous = Storage(schema, len(episodes), rings), np.arange(len(episodes)) - 1
    previous[episodes.first_steps] = -1
    values = schema.by_column(episodes.action)
    values |= {"terminated": episodes.at_ends(episodes.terminated), "previous": previous}
    values["reward"] = rewards.apply(episodes.reward)
    for i, (frames, stack) in enumerate(episodes.frames):
        numbers = episodes.frame_numbers(stack, episodes.before)
        values |= {f"obs{i}": numbers, f"next{i}": numbers + 1, f"frames{i}": frames}
    for name, column in (values | dict(columns)).items():
        storage.array(name)[...] = column
    storage.set_stored(range(len(episodes)))
    return storage


def mask_columns_of(episodes: EpisodeData, legal: Array | None) -> dict[str, Array]:
    """Turn one mask for each state into replay's two mask columns."""
    before = episodes.before
    return {} if legal is None else {MASK: legal[before], NEXT_MASK: legal[before + 1]}
