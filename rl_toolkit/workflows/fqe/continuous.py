"""Off-policy evaluation for continuous and mixed actions.

The dataset gets a column with the policy's action in each next state. A new critic is then fitted
to the target r + gamma Q(s', policy(s')).
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import cast

import numpy as np

from rl_toolkit.agents.actor_critic.agent import ActorCriticAgent
from rl_toolkit.agents.actor_critic.losses import NextAction, critic_loss
from rl_toolkit.agents.actor_critic.policy import Policy, action_values, critic_input, features_of
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import AgentSpec, LossFunction, codec_of
from rl_toolkit.agents.builder import CustomParts, build_agent
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.dqn_loss import Loss
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.storage import storage_of
from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.codecs.base import encoded_actions
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.types import Raw
from rl_toolkit.nn.module import inference
from rl_toolkit.optim.schedules import LinearSchedule
from rl_toolkit.program.ir import FLOAT32, Array, Type
from rl_toolkit.recipes.coverage import UNIT_FREE
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.writer import RewardScaling
from rl_toolkit.training.step_state import PolicySpec
from rl_toolkit.workflows.fqe.decisions import Decisions, logged_actions
from rl_toolkit.workflows.fqe.problem import Problem
from rl_toolkit.workflows.replaying import in_batches

_NEXT_ACTION = "next_action"
_NEW_CRITIC = replace(
    UNIT_FREE,
    normalize_returns=True,
    return_normalizer="bounded",
    net_arch=(128, 128),
    n_critics=1,
    policy_delay=1,
)
# An action is uncovered beyond this many of the data's deviations from its usual action, and
# beyond this fraction of the half range.
_DEVIATIONS, _NEAR = 3, 0.1
_NEAREST = 0.2  # The kernel's width reaches this fraction of the data's actions.
_CLONING_BATCH, _CLONING_UPDATES = 128, 1500


class ContinuousProblem(Problem):
    """The problem of a policy whose action in each state is `chosen`. See `DiscreteProblem`."""

    n_steps = 1  # The data practically never takes the policy's very action.

    def __init__(
        self, episodes: EpisodeData, decisions: Decisions, chosen: Raw, like: DQNConfig
    ) -> None:
        self._episodes, self._states = episodes, decisions.state
        self._config = replace(_NEW_CRITIC, image_layout=like.image_layout, cnn=like.cnn)
        self._actions = actions = cast(ContinuousCodec, action_codec(episodes.spaces.actions, None))
        self._chosen = encoded_actions(actions, chosen)
        self._taken = encoded_actions(actions, logged_actions(episodes))
        policy = PolicySpec(extras={_NEXT_ACTION: Type(actions.shape, FLOAT32)})
        schema, columns = policy.schema(episodes.spaces, False), self._chosen[episodes.before + 1]
        self.storage = storage_of(episodes, schema, RewardScaling(), {_NEXT_ACTION: columns})
        self.fit_weights = np.ones(len(episodes))

    def _new_agent(self, trained: str, loss_fn: LossFunction, gamma: float, seed: int) -> Agent:
        """Return a new actor-critic in which only the features and the `trained` part learn."""
        spec = AgentSpec(self._episodes.spaces, network="built-in")
        config, custom = replace(self._config, gamma=gamma), CustomParts(loss_fn=loss_fn)
        new = build_agent(ActorCriticAgent, spec, config, custom, seed=seed)
        for path, parameter in new.model.named_parameters():
            parameter.requires_grad = path.startswith(("features.", trained))
        return new

    def new_critic(self, gamma: float, seed: int) -> Agent:
        return self._new_agent("critics", _evaluation_loss, gamma, seed)

    def values(self, critic: Agent) -> tuple[Array, Array]:
        def of_batch(states: Array, encoded: Array) -> Array:
            obs, action = self._episodes.parts(states), self._actions[encoded]
            action = map_leaves(lambda x: x.astype(float) if x.dtype.kind == "f" else x, action)
            return np.array(call(action_values, critic, obs, action).numpy(), float)

        return self._for_both(of_batch)

    def _for_both(self, function: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
        """Apply a function of states and encoded actions to the policy's, and to the data's."""
        chosen, taken, states = self._chosen, self._taken, self._states
        return (
            in_batches(lambda x: function(x, chosen[x]), np.arange(len(chosen))),
            in_batches(lambda x: function(states[x], taken[x]), np.arange(len(taken))),
        )

    def coverage(self, features: Array) -> tuple[Array, Array]:
        """Weigh decisions by a Gaussian kernel, and compare the policy with a clone of the data."""
        size, space = self._actions.size, self._episodes.spaces.observations
        clone, chosen, taken = self._cloned(), self._chosen, self._taken

        def usual(states: Array, encoded: Array) -> Array:
            obs = space.join(self._episodes.parts(states))
            return np.array(call(_usual, clone, obs, encoded).numpy())

        beside_chosen, beside_taken = self._for_both(usual)
        spread = np.sqrt(((taken[:, :size] - beside_taken) ** 2).mean(0))
        is_far = abs(chosen[:, :size] - beside_chosen) > np.maximum(_DEVIATIONS * spread, _NEAR)

        offset = taken - chosen[self._states]
        distance = (offset[:, :size] ** 2).sum(1, dtype=float)
        width = max(float(np.quantile(distance, _NEAREST)), 1e-12)
        is_close = (distance <= _DEVIATIONS**2 * width) & (offset[:, size:] == 0).all(1)
        return np.exp(-distance / width / 2) * is_close, np.asarray(is_far.any(1))

    def _cloned(self) -> Agent:
        episodes, clone = self._episodes, self._new_agent("policy", _cloning_loss, 0, 0)
        clone.optimizer.lr = LinearSchedule(3e-3, 0, _CLONING_UPDATES)
        unused, shape = np.zeros(_CLONING_BATCH), (_CLONING_UPDATES, _CLONING_BATCH)
        for rows in np.random.default_rng(0).integers(len(episodes), size=shape):
            obs = episodes.spaces.observations.join(episodes.parts(episodes.before[rows]))
            clone.update(Batch(obs, episodes.actions_at(rows), unused, None, unused), clone)
        return clone


def _evaluation_loss(critic: Agent, batch: Batch, target: Agent) -> Loss:
    actions = cast(ContinuousCodec, codec_of(critic))
    given = NextAction(critic_input(actions, *actions.split((batch.extras or {})[_NEXT_ACTION])))
    features = features_of(critic.model, critic.encoder(batch.obs))
    return critic_loss(critic, batch, target, features, lambda *_: given)


def _usual(clone: Agent, obs: Raw, encoded: Tensor, learning: bool = False) -> Tensor:
    """Return the clone's continuous components for the discrete choice in `encoded`."""
    with nullcontext() if learning else inference():
        policy = Policy(clone, features_of(clone.model, clone.encoder(obs)))
    return policy.mode(policy.actions.split(encoded)[1])


def _cloning_loss(clone: Agent, batch: Batch, _: Agent) -> Loss:
    taken = codec_of(clone).encode(batch.action)
    usual = _usual(clone, batch.obs, taken, learning=True)
    each = ((usual - taken[:, : usual.shape[1]]) ** 2).mean(1)
    return Loss(each.mean(), *[each.detach()] * 3)
