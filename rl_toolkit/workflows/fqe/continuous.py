"""FQE for continuous and mixed actions.

The dataset gets a column with the agent's action in each next state. A new critic is then fitted to
the target r + gamma Q(s', agent(s')).
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import cast

import numpy as np

from rl_toolkit.agents.actor import ArrayPolicy
from rl_toolkit.agents.actor_critic.agent import ActorCriticAgent
from rl_toolkit.agents.actor_critic.losses import NextAction, critic_loss
from rl_toolkit.agents.actor_critic.policy import Policy, action_values, critic_input, features_of
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import AgentSpec, LossFunction, codec_of
from rl_toolkit.agents.builder import CustomParts, build_agent
from rl_toolkit.agents.update import Loss
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.storage import storage_of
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
from rl_toolkit.workflows.fqe.problem import Problem, in_batches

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
_CLONING_BATCH, _CLONING_UPDATES = 128, 1500


class ContinuousProblem(Problem):
    n_steps = 1  # The data practically never takes the agent's very action.

    def __init__(self, agent: Agent, episodes: EpisodeData) -> None:
        self._agent, self._episodes = agent, episodes
        self._actions = actions = cast(ContinuousCodec, codec_of(agent))
        self._chosen = self._choices(agent, np.arange(len(episodes.episode_of_state)))
        policy = PolicySpec(extras={_NEXT_ACTION: Type(actions.shape, FLOAT32)})
        schema, columns = policy.schema(episodes.spaces, False), self._chosen[episodes.before + 1]
        self.storage = storage_of(episodes, schema, RewardScaling(), {_NEXT_ACTION: columns})
        self.weights = np.ones(len(episodes))

    def _choices(self, agent: Agent, states: Array) -> Array:
        policy, episodes = ArrayPolicy(agent), self._episodes

        def choose(batch: Array) -> Array:
            mask = None if episodes.masks is None else episodes.masks[batch]
            return np.asarray(policy(episodes.parts(batch), mask, None).action)

        return in_batches(choose, states)

    def _new_agent(self, trained: str, loss_fn: LossFunction, seed: int) -> Agent:
        """Return a new actor-critic in which only the features and the `trained` part learn."""
        agent = self._agent
        kept = {x: getattr(agent.config, x) for x in ("gamma", "image_layout", "threads")}
        spec, custom = (
            AgentSpec(agent.spec.spaces, network="built-in"),
            CustomParts(loss_fn=loss_fn),
        )
        config = replace(_NEW_CRITIC, **kept)
        new = build_agent(ActorCriticAgent, spec, config, custom, device=agent.device, seed=seed)
        for path, parameter in new.model.named_parameters():
            parameter.requires_grad = path.startswith(("features.", trained))
        return new

    def new_critic(self, seed: int) -> Agent:
        return self._new_agent("critics", _evaluation_loss, seed)

    def values(self, critic: Agent, states: Array) -> Array:
        def of_batch(batch: Array) -> Array:
            obs, action = self._episodes.parts(batch), self._actions[self._chosen[batch]]
            action = map_leaves(lambda x: x.astype(float) if x.dtype.kind == "f" else x, action)
            return np.asarray(call(action_values, critic, obs, action).numpy())

        return in_batches(of_batch, states)

    def uncovered(self) -> float:
        """Compare the continuous components with those of a clone of the data's behaviour."""
        episodes, size = self._episodes, self._actions.size
        clone, space = self._new_agent("policy", _cloning_loss, 0), episodes.spaces.observations
        clone.optimizer.lr = LinearSchedule(3e-3, 0, _CLONING_UPDATES)
        unused, shape = np.zeros(_CLONING_BATCH), (_CLONING_UPDATES, _CLONING_BATCH)
        for rows in np.random.default_rng(0).integers(len(episodes), size=shape):
            obs = space.join(episodes.parts(episodes.before[rows]))
            clone.update(Batch(obs, episodes.actions_at(rows), unused, None, unused), clone)
        taken, chosen = (
            encoded_actions(self._actions, episodes.action),
            self._chosen[episodes.before],
        )

        def usual(encoded: Array) -> Array:
            def of_batch(rows: Array) -> Array:
                obs = space.join(episodes.parts(episodes.before[rows]))
                return np.asarray(call(_usual, clone, obs, encoded[rows]).numpy())

            return in_batches(of_batch, np.arange(len(episodes)))

        spread = np.sqrt(((taken[:, :size] - usual(taken)) ** 2).mean(0))
        far = abs(chosen[:, :size] - usual(chosen)) > np.maximum(_DEVIATIONS * spread, _NEAR)
        return float(far.any(1).mean())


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
