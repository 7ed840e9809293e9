"""Which actions a log covers where, by a small network that learns to tell its actions."""

from dataclasses import dataclass, replace

import numpy as np

from rl_toolkit.agents import losses
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.base import AgentSpec, indexer_of
from rl_toolkit.agents.builder import CustomParts, build_agent
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.update import Loss
from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.optim import LinearSchedule
from rl_toolkit.program.ir import FLOAT32, Array
from rl_toolkit.replay.batch import Batch

_BATCH, _LOOKED_AT = 64, 64
_EPOCHS = 4  # With more, it would learn a small log by heart, and so find all else rare.
_RARE = 0.15  # Times as often as by chance. Taking 40% of actions at random gives at least 0.4.
UNIT_FREE = DQNConfig(
    normalize_obs=True, standardizer="unit_free", layer_norm=True, conv_norm=True, loss="mse"
)


@dataclass(frozen=True)
class Coverage:
    states: Array
    """A sample of those in which the log acted."""
    rare: Array
    """For each, the legal actions that the log hardly ever takes there."""
    alternatives: int
    """How many legal actions they have in all, besides the likeliest of each."""

    @property
    def narrowness(self) -> float:
        """0 for a log that tries everything, and 1 for one that never does."""
        return float(self.rare.sum() / max(self.alternatives, 1))


def coverage_of(episodes: EpisodeData, like: DQNConfig) -> Coverage:
    """`like` says how to read its images and actions."""
    config = replace(UNIT_FREE, branching=like.branching, image_layout=like.image_layout)
    own = CustomParts(loss_fn=_imitation)
    model = build_agent(
        DQNAgent, AgentSpec(episodes.spaces, network="built-in"), config, own, seed=0
    )
    updates = min(max(_EPOCHS * len(episodes) // _BATCH, 20), 1500)
    model.optimizer.lr = LinearSchedule(3e-3, 0, updates)
    actions, space, generator = (
        indexer_of(model),
        episodes.spaces.observations,
        np.random.default_rng(0),
    )
    legal = masks_for(actions, episodes.masks)

    def legal_in(states: Array) -> Array:
        return np.ones((len(states), actions.n), bool) if legal is None else legal[states]

    for rows in generator.integers(len(episodes), size=(updates, _BATCH)):
        states, unused = episodes.before[rows], np.zeros(_BATCH)
        obs = space.join(episodes.parts(states))
        model.update(
            Batch(obs, episodes.action[rows], unused, None, unused, mask=legal_in(states)), model
        )

    chunks = generator.choice(episodes.before, (_LOOKED_AT, _BATCH))
    q = np.concatenate([model.q_values(space.join(episodes.parts(x))) for x in chunks])
    branches = actions
    logits, mask = branches.split_branches(tensor(q), tensor(legal_in(chunks.ravel())))
    assert mask is not None
    often = losses.soft_policy(logits, mask, temperature=1)[0] * mask.sum(1, keepdims=True)
    rare = branches.merge_branches(((often < _RARE) & mask).astype(FLOAT32)).numpy() > 0
    return Coverage(chunks.ravel(), rare, int(mask.sum()) - len(mask))


def _imitation(model: DQNAgent, batch: Batch, _: DQNAgent) -> Loss:
    """With nothing else in the loss, the penalty makes Q the logits of the logged actions."""
    branches, q = indexer_of(model), model.model(model.encoder(batch.obs))
    logits, mask = branches.split_branches(q, batch.mask)
    taken = branches.index_in_branch(model.action_index(batch.action))
    each = branches.mean_over_branches(losses.conservative_penalty(logits, taken, mask))
    return Loss(each.mean(), *[each.detach()] * 3)
