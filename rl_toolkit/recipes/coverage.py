"""Estimates a dataset's logging policy by behaviour cloning, and how much of it explores."""

from dataclasses import replace

import numpy as np

from rl_toolkit.agents import losses
from rl_toolkit.agents.base import AgentSpec, indexer_of
from rl_toolkit.agents.builder import CustomParts, build_agent
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.dqn import DQNAgent
from rl_toolkit.agents.dqn_loss import Loss
from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.support import Support
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.optim import LinearSchedule
from rl_toolkit.program.ir import FLOAT32, Array
from rl_toolkit.replay.batch import Batch

_BATCH, _PROBE_BATCHES = 64, 64
_EPOCHS = 4  # With more, the network would memorise a small dataset and find all else rare.
# An action is rare below this multiple of uniform. An epsilon of 0.4 gives at least 0.4.
RARE = 0.15
UNIT_FREE = DQNConfig(
    normalize_obs=True, standardizer="unit_free", layer_norm=True, conv_norm=True, loss="mse"
)


class LoggingPolicy:
    """A network that has learned which actions a dataset takes in which states.

    Args:
        episodes: The dataset, with discrete actions.
        like: The settings that say how to read its images and actions.
        generator: The source of the batches.
        least_updates: The number of updates for a small dataset.
    """

    def __init__(
        self,
        episodes: EpisodeData,
        like: DQNConfig,
        generator: np.random.Generator,
        least_updates: int = 20,
    ) -> None:
        config = replace(UNIT_FREE, branching=like.branching, image_layout=like.image_layout)
        spec = AgentSpec(episodes.spaces, network="built-in")
        model = build_agent(DQNAgent, spec, config, CustomParts(loss_fn=_imitation), seed=0)
        self._episodes, self._model, self.actions = episodes, model, indexer_of(model)
        self._masks = masks_for(self.actions, episodes.masks)
        self._existing = Support.of(episodes).existing(self.actions)

        updates = min(max(_EPOCHS * len(episodes) // _BATCH, least_updates), 1500)
        model.optimizer.lr = LinearSchedule(3e-3, 0, updates)
        for rows in generator.integers(len(episodes), size=(updates, _BATCH)):
            states, unused = episodes.before[rows], np.zeros(_BATCH)
            obs, action, mask = self._obs(states), episodes.actions_at(rows), self.legal(states)
            model.update(Batch(obs, action, unused, None, unused, mask=mask), model)

    def _obs(self, states: Array) -> object:
        return self._episodes.spaces.observations.join(self._episodes.parts(states))

    def legal(self, states: Array) -> Array:
        if self._masks is None:
            return np.tile(self._existing, (len(states), 1))
        return np.asarray(self._masks[states])

    def logits(self, states: Array) -> Array:
        """Return the unnormalised log-probability of each action, shape (states, actions)."""
        return self._model.q_values(self._obs(states))


def narrowness_of(episodes: EpisodeData, like: DQNConfig) -> float:
    """Return the fraction of the alternatives to a dataset's usual actions that it hardly takes.

    It is 0 for a dataset that tries every action, and 1 for one that never explores.
    """
    generator, rare, alternatives = np.random.default_rng(0), 0, 0
    policy = LoggingPolicy(episodes, like, generator)
    for states in generator.choice(episodes.before, (_PROBE_BATCHES, _BATCH)):
        q, legal = tensor(policy.logits(states)), tensor(policy.legal(states))
        logits, mask = policy.actions.split_branches(q, legal)
        assert mask is not None
        often = losses.soft_policy(logits, mask, temperature=1)[0] * mask.sum(1, keepdims=True)
        rare += int(((often < RARE) & mask).astype(FLOAT32).sum().item())
        alternatives += int(mask.sum().item()) - len(mask)
    return rare / max(alternatives, 1)


def _imitation(model: DQNAgent, batch: Batch, _: DQNAgent) -> Loss:
    """Return the behaviour cloning loss: the CQL penalty alone makes Q the actions' logits."""
    branches, q = indexer_of(model), model.model(model.encoder(batch.obs))
    logits, mask = branches.split_branches(q, batch.mask)
    taken = branches.index_in_branch(model.action_index(batch.action))
    each = branches.mean_over_branches(losses.conservative_penalty(logits, taken, mask))
    return Loss(each.mean(), *[each.detach()] * 3)
