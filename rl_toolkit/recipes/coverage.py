"""Measures which actions a dataset covers in which states, by behaviour cloning."""

from dataclasses import dataclass, replace

import numpy as np

from rl_toolkit.agents import losses
from rl_toolkit.agents.base import AgentSpec, indexer_of
from rl_toolkit.agents.builder import CustomParts, build_agent
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.dqn import DQNAgent
from rl_toolkit.agents.update import Loss
from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.optim import LinearSchedule
from rl_toolkit.program.ir import FLOAT32, Array
from rl_toolkit.replay.batch import Batch

_BATCH, _PROBE_BATCHES = 64, 64
_EPOCHS = 4  # With more, the network would memorise a small dataset and find all else rare.
# An action is rare below this multiple of uniform. An epsilon of 0.4 gives at least 0.4.
_RARE = 0.15
UNIT_FREE = DQNConfig(
    normalize_obs=True, standardizer="unit_free", layer_norm=True, conv_norm=True, loss="mse"
)


@dataclass(frozen=True)
class Coverage:
    """The actions that a dataset hardly ever takes.

    Attributes:
        states: A sample of the states in which the dataset has an action.
        rare: For each of those states, the legal actions that are hardly ever taken there.
        alternatives: The total number of legal actions there, not counting one per state.
    """

    states: Array
    rare: Array
    alternatives: int

    @property
    def narrowness(self) -> float:
        """0 for a dataset that tries every action, and 1 for one that never explores."""
        return float(self.rare.sum() / max(self.alternatives, 1))


def coverage_of(episodes: EpisodeData, like: DQNConfig) -> Coverage:
    """Measure a dataset's coverage. `like` says how to read its images and actions."""
    config = replace(UNIT_FREE, branching=like.branching, image_layout=like.image_layout)
    spec = AgentSpec(episodes.spaces, network="built-in")
    model = build_agent(DQNAgent, spec, config, CustomParts(loss_fn=_imitation), seed=0)
    updates = min(max(_EPOCHS * len(episodes) // _BATCH, 20), 1500)
    model.optimizer.lr = LinearSchedule(3e-3, 0, updates)
    actions, space = indexer_of(model), episodes.spaces.observations
    legal, generator = masks_for(actions, episodes.masks), np.random.default_rng(0)

    def legal_in(states: Array) -> Array:
        return np.ones((len(states), actions.n), bool) if legal is None else legal[states]

    for rows in generator.integers(len(episodes), size=(updates, _BATCH)):
        states, unused = episodes.before[rows], np.zeros(_BATCH)
        obs, action = space.join(episodes.parts(states)), episodes.actions_at(rows)
        model.update(Batch(obs, action, unused, None, unused, mask=legal_in(states)), model)

    chunks = generator.choice(episodes.before, (_PROBE_BATCHES, _BATCH))
    q = np.concatenate([model.q_values(space.join(episodes.parts(x))) for x in chunks])
    logits, mask = actions.split_branches(tensor(q), tensor(legal_in(chunks.ravel())))
    assert mask is not None
    often = losses.soft_policy(logits, mask, temperature=1)[0] * mask.sum(1, keepdims=True)
    rare = actions.merge_branches(((often < _RARE) & mask).astype(FLOAT32)).numpy() > 0
    return Coverage(chunks.ravel(), rare, int(mask.sum()) - len(mask))


def _imitation(model: DQNAgent, batch: Batch, _: DQNAgent) -> Loss:
    """Return the behaviour cloning loss: the CQL penalty alone makes Q the actions' logits."""
    branches, q = indexer_of(model), model.model(model.encoder(batch.obs))
    logits, mask = branches.split_branches(q, batch.mask)
    taken = branches.index_in_branch(model.action_index(batch.action))
    each = branches.mean_over_branches(losses.conservative_penalty(logits, taken, mask))
    return Loss(each.mean(), *[each.detach()] * 3)
