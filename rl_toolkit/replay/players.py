"""Gives each player of a team its own return, from two extra columns of replay."""

from collections.abc import Sequence
from dataclasses import replace

from rl_toolkit.autodiff.indexing import take_along_axis
from rl_toolkit.players import ABSENT, TERMINATED
from rl_toolkit.program.ir import FLOAT32
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.schema import PLAYER_REWARDS, PLAYER_STATUS
from rl_toolkit.replay.storage import Storage
from rl_toolkit.replay.transforms import discounted_sum, follow_links
from rl_toolkit.replay.writer import RewardScaling


def with_own_returns(
    batch: Batch, storage: Storage, discounts: Sequence[float], scaling: RewardScaling
) -> Batch:
    """Give `reward`, `terminated` and `weight` the shape (batch, players), if replay has players.

    The batch's rewards are those of the team, summed with `discounts`. A player who did not act
    has the weight 0.
    """
    if not storage.schema.extra(PLAYER_STATUS):
        return batch
    rows, _ = follow_links(storage.next_rows, batch.index, len(discounts) - 1)
    steps = (batch.index * 0 + 1 if batch.steps is None else batch.steps)[:, None]
    # Adding only the difference from the team's reward keeps any bonus that the batch has.
    own = scaling.apply(storage.read(PLAYER_REWARDS, rows))
    difference = discounted_sum(own - storage.read("reward", rows)[:, :, None], discounts, steps)
    last = take_along_axis(rows.T, steps - 1, 1)[:, 0]
    terminated = storage.read(PLAYER_STATUS, last) == TERMINATED
    acted = storage.read(PLAYER_STATUS, batch.index) != ABSENT
    return replace(
        batch,
        reward=batch.reward[:, None] + difference,
        terminated=batch.terminated[:, None] | terminated | ~acted,
        weight=acted.astype(FLOAT32) * (1 if batch.weight is None else batch.weight[:, None]),
    )
