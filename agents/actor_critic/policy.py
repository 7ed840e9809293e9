"""Runs an actor-critic's networks: from observations to actions, and from actions to values.

A mixed action is chosen in two steps. The policy estimates the value of each discrete choice, as a
DQN does, and the best one is taken. The policy then gives the continuous components for it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from rl_toolkit.agents.action_selection import (
    EXPLORED,
    NOT_FINITE,
    Exploration,
    PolicyOutput,
    epsilon_greedy,
    select_actions,
)
from rl_toolkit.agents.actor_critic.networks import ActorCriticNetwork, Embeddings, policy_width
from rl_toolkit.agents.base import BaseActorCritic, BaseAgent
from rl_toolkit.agents.encoders import Encoded
from rl_toolkit.agents.heads import Prediction, head_of, weighted_sum
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.functions import concatenate
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor, full, where
from rl_toolkit.autodiff.trees import Tree, leaves_of
from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.spaces import Space
from rl_toolkit.errors import DivergenceError, InputError
from rl_toolkit.nn import Module
from rl_toolkit.nn.module import Mode, inference

_LOG_STD_RANGE = -20, 2


def continuous_codec(agent: BaseAgent, size: int) -> ContinuousCodec:
    """Return the agent's codec. Without spaces, an action has `size` components from -1 to 1."""
    unit_box = Space("box", (size,), "float32", low=(-1.0,) * size, high=(1.0,) * size)
    return cast(ContinuousCodec, action_codec(agent.spec.actions or unit_box, None))


def features_of(model: Module, x: Encoded) -> Tree:
    """Return the input of the policy and the critics, which is `x` if the model has no features."""
    with scope(default_device=model.device):
        return x if (features := getattr(model, "features", None)) is None else features(x)


def embeddings_of(model: Module) -> Embeddings | None:
    return model.embeddings if isinstance(model, ActorCriticNetwork) else None


class Policy:
    """The outputs of a policy network for a batch.

    Attributes:
        scores: The estimated value of each discrete choice, shape (batch, actions.n).
    """

    def __init__(self, agent: BaseAgent, features: Tree) -> None:
        if embeddings := embeddings_of(agent.model):
            features = concatenate([features, embeddings.of_state(features).detach()], 1)
        with scope(default_device=agent.device):
            outputs = cast(Any, agent.model).policy(features)
        self._stochastic, shape = agent.config.max_entropy, getattr(outputs, "shape", ())
        size = max(shape[-1] // (1 + self._stochastic), 1) if shape else 1
        self.actions = actions = continuous_codec(agent, size)
        if not isinstance(outputs, Tensor) or shape[1:] != (policy_width(actions, agent.config),):
            raise InputError(
                f"For {actions.space}, the model's `policy` must return a tensor of shape (batch, "
                f"{policy_width(actions, agent.config)}), not {shape or type(outputs).__name__}."
            )
        self._outputs, self.scores = outputs, outputs[:, : actions.n]

    def best_choice(self, mask: Tensor | None) -> Tensor | None:
        """Return the index of the best legal discrete choice, or None without a discrete part."""
        discrete = self.actions.discrete
        return discrete.argmax(self.scores, mask) if discrete else None

    def outputs_for(self, choice: Tensor | None) -> Tensor:
        """Return the outputs for the continuous components, given the discrete choice.

        After the scores, the network gives one group of outputs for each score. A group holds the
        components before their tanh, and then a stochastic policy's log standard deviations.
        """
        discrete = self.actions.discrete
        if discrete is None or choice is None:
            return self._outputs
        groups = self._outputs[:, discrete.n :].reshape(len(choice), discrete.n, -1)
        return weighted_sum(discrete.weights(choice, self.scores), groups)

    def mode(self, choice: Tensor | None) -> Tensor:
        """Return the continuous components without any noise, shape (batch, size)."""
        return self.outputs_for(choice)[:, : self.actions.size].tanh()

    def with_noise(self, choice: Tensor | None, noise: Tensor) -> Tensor:
        """Add `noise` to the components. A stochastic policy first scales it by its own spread."""
        if self._stochastic:
            return self.sample(choice, noise)[0]
        return (self.mode(choice) + noise).clip(-1, 1)

    def sample(self, choice: Tensor | None, normal: Tensor) -> tuple[Tensor, Tensor]:
        """Return the components for standard `normal` noise, and their log density."""
        outputs, size = self.outputs_for(choice), self.actions.size
        log_std = outputs[:, size:].clip(*_LOG_STD_RANGE)
        unsquashed = outputs[:, :size] + log_std.exp() * normal
        gaussian = -0.5 * normal**2 - log_std - 0.5 * math.log(math.tau)
        # This is log(1 - tanh²), in a form that stays finite.
        log_slope = 2 * (math.log(2) - unsquashed - (-2 * unsquashed).softplus())
        return unsquashed.tanh(), (gaussian - log_slope).sum(1)


def critic_input(actions: ContinuousCodec, continuous: Tensor, choice: Tensor | None) -> Tensor:
    """Return the continuous components, followed by any discrete choice in one-hot form."""
    if actions.discrete is None or choice is None:
        return continuous
    like = full((len(choice), actions.n), 0, continuous.dtype, continuous.device)
    ones = actions.discrete.weights(choice, like) * len(actions.discrete.branches)
    return concatenate([continuous, ones], 1)


def predictions(
    agent: BaseAgent, features: Tree, action: Tensor, count: int | None = None
) -> list[Prediction]:
    """Run the first `count` critics, or all. Each prediction has an axis for its one action."""
    head, rows = head_of(agent.config), len(action)
    if embeddings := embeddings_of(agent.model):
        # Only their own loss trains the embeddings, but a slope by the action passes through them.
        z = embeddings.of_action(features, action)
        features = concatenate([features, z if action.requires_grad else z.detach()], 1)

    def predict(critic: Callable[..., Tensor]) -> Prediction:
        with scope(default_device=action.device):
            outputs = critic(features, action)
        shapes = (rows, *head.shape), (rows, 1, *head.shape)
        if not isinstance(outputs, Tensor) or outputs.shape not in shapes:
            found = getattr(outputs, "shape", type(outputs).__name__)
            raise InputError(
                f"For the {agent.config.head} head and a batch of {rows}, a critic must return a "
                f"tensor of shape {shapes[0]}, not {found}."
            )
        return head.predict(lambda _: outputs.reshape(shapes[1]), action)

    return [predict(critic) for critic in list(cast(Any, agent.model).critics)[:count]]


def _observed(agent: BaseAgent, obs: Sequence[Tensor]) -> Tree:
    space = agent.spec.observations
    return features_of(agent.model, agent.encoder(space.join(obs) if space else obs[0]))


def action_values(agent: BaseAgent, obs: Sequence[Tensor], action: Tree) -> Tensor:
    """Return the critics' mean for the environment's actions, in its reward units: (batch,)."""
    actions = continuous_codec(agent, leaves_of(action)[0].shape[-1])
    given = critic_input(actions, *actions.split(actions.encode(action)))
    with inference():
        each = [x.q for x in predictions(agent, _observed(agent, obs), given)]
    return agent.units.denormalize(concatenate(each, 1).mean(1))


@select_actions.register
def _select_actions(
    agent: BaseActorCritic,
    obs: Sequence[Tensor],
    mask: Tensor | None,
    rnn_state: Tensor | None,
    exploration: Exploration | Tensor | None = None,
    mode: Mode = Mode.EVAL,
) -> PolicyOutput:
    with inference(mode):
        policy = Policy(agent, _observed(agent, obs))
    actions, choice = policy.actions, policy.best_choice(mask)
    ensure(policy.outputs_for(choice).isfinite(), DivergenceError, NOT_FINITE)
    if exploration is None:
        return PolicyOutput(actions.join(policy.mode(choice), choice), None, {})
    if isinstance(exploration, Tensor):
        uniform = agent.stream.uniform((len(policy.scores), 1 + actions.shape[0]))
        exploration = epsilon_greedy(
            actions.sample(uniform[:, 1:], mask), uniform[:, 0], exploration
        )
    random, applies, explored, noise = exploration
    if choice is not None:  # The continuous components should suit a random choice too.
        greedy = actions.join(policy.mode(choice), choice)
        choice = actions.split(where(applies, random, greedy))[1]
    continuous = policy.mode(choice) if noise is None else policy.with_noise(choice, noise)
    action = where(applies, random, actions.join(continuous, choice))
    return PolicyOutput(action, None, {EXPLORED: explored})
