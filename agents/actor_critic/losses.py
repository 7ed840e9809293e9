"""The losses of an actor-critic.

TD3: Fujimoto, van Hoof and Meger, "Addressing function approximation error in actor-critic
methods", 2018. SAC: Haarnoja et al., "Soft actor-critic algorithms and applications", 2018.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from rl_toolkit.agents.actor_critic.policy import (
    Policy,
    continuous_codec,
    critic_input,
    embeddings_of,
    features_of,
    predictions,
)
from rl_toolkit.agents.base import BaseActorCritic, BaseAgent
from rl_toolkit.agents.dqn_loss import (
    Loss,
    cql_penalty,
    discount_of,
    expect_rows,
    td_loss,
    weighted_mean,
    with_caution,
)
from rl_toolkit.agents.encoders import Encoded
from rl_toolkit.agents.heads import head_of
from rl_toolkit.agents.losses import bootstrap, greedy_policy
from rl_toolkit.autodiff.context import context, no_grad
from rl_toolkit.autodiff.creation import ones_like, zeros_like
from rl_toolkit.autodiff.derivatives import custom_vjp, vjp
from rl_toolkit.autodiff.functions import concatenate, stack
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import Tree, leaves_of, map_leaves
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.nn.module import differentiable_inference, inference
from rl_toolkit.program.ir import FLOAT32
from rl_toolkit.replay.batch import ONE_STEP_OBS, Batch


class NextAction(NamedTuple):
    """The action to bootstrap from, as the critics take it, and SAC's entropy bonus for it."""

    action: Tensor
    bonus: Tensor | None = None


@td_loss.register
def _td_loss(agent: BaseActorCritic, batch: Batch, target: BaseAgent) -> Loss:
    features = features_of(agent.model, agent.encoder(batch.obs))
    loss = critic_loss(agent, batch, target, features, _next_action)
    if not context.grad_enabled:
        return loss
    # The policy must not change the features to suit itself.
    of_policy = policy_loss(agent, batch, map_leaves(Tensor.detach, features))
    others = of_policy + embedding_loss(agent, batch, target, features)
    return loss._replace(value=loss.value + _only_gradient(others))


# The reported value is the critics' alone, as a DQN's would be.
_only_gradient = custom_vjp(zeros_like, lambda cotangent, *_: cotangent)


def critic_loss(
    agent: BaseAgent,
    batch: Batch,
    target: BaseAgent,
    features: Tree,
    next_action: Callable[[BaseAgent, Batch, BaseAgent, Encoded], NextAction],
) -> Loss:
    """Fit every critic to y = r + gamma**steps * Q_target(s', a'), with a' from `next_action`."""
    head, normalizer = head_of(agent.config), agent.units
    actions, encoded = _taken(agent, batch)
    each = predictions(agent, features, critic_input(actions, *actions.split(encoded)))
    expect_rows(batch, encoded, len(each[0].q))

    reward = batch.reward.astype(FLOAT32)
    returns, probabilities = reward[:, None], ones_like(reward)[:, None]
    if batch.next_obs is not None:
        normalizer.observe_rewards(reward, discount := discount_of(agent, batch))
        with inference():
            x = agent.encoder(batch.next_obs)
            following, probabilities = _next_returns(
                agent, target, x, next_action(agent, batch, target, x)
            )
        returns = bootstrap(reward_t=reward, discount=discount, returns_next=following)

    expected = (returns * probabilities).sum(1)
    normalizer.update(expected)
    returns = normalizer.normalize(returns)
    per_row = stack([head.loss(x, ones_like(x.q), returns, probabilities) for x in each], 1)
    q = concatenate([x.q for x in each], 1).detach()
    abs_error = abs(normalizer.normalize(expected)[:, None] - q)
    priority = (abs_error if agent.config.head == "scalar" else per_row.detach().relu()).max(1)
    q_taken = normalizer.denormalize(q.mean(1))
    return Loss(weighted_mean(batch, per_row.sum(1)), expected - q_taken, priority, q_taken)


def _taken(agent: BaseAgent, batch: Batch) -> tuple[ContinuousCodec, Tensor]:
    actions = continuous_codec(agent, leaves_of(batch.action)[0].shape[-1])
    return actions, actions.encode(batch.action)


def _next_action(agent: BaseAgent, batch: Batch, target: BaseAgent, x: Encoded) -> NextAction:
    config, chooser = agent.config, agent if agent.config.double else target
    policy = Policy(chooser, features_of(chooser.model, x))
    actions, choice = policy.actions, policy.best_choice(batch.next_mask)
    normal = agent.stream.normal((len(policy.scores), actions.size))
    if config.max_entropy:
        continuous, log_density = policy.sample(choice, normal)
        bonus = -_log_temperature(agent).exp() * log_density
        return NextAction(critic_input(actions, continuous, choice), bonus)
    # TD3's target policy smoothing keeps the target off narrow peaks of a critic's error.
    noise = (config.target_policy_noise * normal).clip(
        -config.target_noise_clip, config.target_noise_clip
    )
    return NextAction(critic_input(actions, policy.with_noise(choice, noise), choice))


def _next_returns(
    agent: BaseAgent, target: BaseAgent, x: Encoded, following: NextAction
) -> tuple[Tensor, Tensor]:
    """Return the next state's possible returns and their probabilities, each (batch, width)."""
    each = predictions(target, features_of(target.model, x), following.action)
    weights = _critic_weights(agent, concatenate([x.q for x in each], 1))
    outputs = concatenate([x.outputs for x in each], 1)
    values, probabilities = head_of(agent.config).mixture(weights, outputs)
    if following.bonus is None:
        return agent.units.bound(target.units.denormalize_target(values)), probabilities
    # With the bonus, values may exceed what the rewards add up to, so they are not bounded.
    return target.units.denormalize_target(values + following.bonus[:, None]), probabilities


def _critic_weights(agent: BaseAgent, q: Tensor) -> Tensor:
    """Weigh the critics (batch, critics). Full pessimism is clipped double Q-learning."""
    pessimism, count = agent.config.pessimism, q.shape[1]
    return pessimism * greedy_policy(-q.detach()) + (1 - pessimism) / count


def embedding_loss(
    agent: BaseAgent, batch: Batch, target: BaseAgent, features: Tree
) -> Tensor | float:
    """Return the squared error of z(s, a) from the target's z(s'), or 0 without embeddings."""
    own, theirs = embeddings_of(agent.model), embeddings_of(target.model)
    if not (own and theirs) or batch.next_obs is None:
        return 0.0
    next_obs = (batch.extras or {}).get(ONE_STEP_OBS, batch.next_obs)
    with inference():
        following = theirs.of_state(features_of(target.model, agent.encoder(next_obs)))
    actions, encoded = _taken(agent, batch)
    predicted = own.of_action(features, critic_input(actions, *actions.split(encoded)))
    return ((predicted - following) ** 2).mean()


def policy_loss(agent: BaseAgent, batch: Batch, features: Tree) -> Tensor:
    """Return a loss whose gradient moves the policy's actions towards higher Q-values."""
    config, policy = agent.config, Policy(agent, features)
    actions, encoded = _taken(agent, batch)
    # Using the batch's discrete choices improves the continuous components for every one of them.
    taken, choice = actions.split(encoded)
    if config.max_entropy:
        continuous, log_density = policy.sample(choice, agent.stream.normal(taken.shape))
    else:
        continuous = policy.mode(choice)
    q, slope = _value_and_slope(agent, features, actions, continuous.detach(), choice)
    per_row = -(slope * continuous).sum(1)
    if config.saturation_penalty:
        # A saturated tanh passes no gradient. The slope's size keeps the penalty free of units.
        unsquashed = policy.outputs_for(choice)[:, : actions.size]
        per_row += config.saturation_penalty * abs(slope).mean() * (unsquashed**2).sum(1)
    if config.max_entropy:
        log_temperature = _log_temperature(agent)
        shortfall = log_density.detach() + config.target_entropy * actions.size
        per_row += log_temperature.detach().exp() * log_density - log_temperature * shortfall
    if actions.discrete and choice is not None:
        per_row += (
            (actions.discrete.weights(choice, policy.scores) * policy.scores).sum(1) - q
        ) ** 2
    if config.conservative:
        # TD3+BC: Fujimoto and Gu, "A minimalist approach to offline reinforcement learning", 2021.
        # Standardised values may all be near 0, which must not switch the term off.
        size = abs(q).mean().clip(min=1 if config.normalize_returns else 0)
        penalty = size * ((policy.mode(choice) - taken) ** 2).mean(1)
        if actions.discrete and choice is not None:
            penalty += cql_penalty(actions.discrete, policy.scores, choice, batch.mask)
        per_row += config.conservative * with_caution(batch, penalty)
    return weighted_mean(batch, per_row)


def _value_and_slope(
    agent: BaseAgent,
    features: Tree,
    actions: ContinuousCodec,
    continuous: Tensor,
    choice: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return Q and its derivative by the continuous components, so that no critic gets a gradient.

    TD3 follows its first critic, and SAC the same mixture that it bootstraps from.
    """

    def value(continuous: Tensor) -> Tensor:
        count = None if agent.config.max_entropy else 1
        each = predictions(agent, features, critic_input(actions, continuous, choice), count)
        q = concatenate([x.q for x in each], 1)
        return (_critic_weights(agent, q) * q).sum(1)

    with differentiable_inference():
        q, pullback = vjp(value, continuous)
    with no_grad():
        (slope,) = pullback(ones_like(q))
    return q.detach(), slope.detach()


def _log_temperature(agent: BaseAgent) -> Tensor:
    return cast(Tensor, cast(Any, agent.model).log_temperature)
