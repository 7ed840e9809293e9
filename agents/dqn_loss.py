"""The DQN loss, for every head and every kind of target."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

from rl_toolkit.agents import losses
from rl_toolkit.agents.base import BaseAgent, indexer_of, legal_actions, plain_indexer
from rl_toolkit.agents.heads import Prediction, head_of
from rl_toolkit.agents.independent import Forward, PlayerForward, player_batch
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.agents.rows import masked_mean, unfold
from rl_toolkit.agents.unroll import SequenceForward
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor, full, where
from rl_toolkit.envs.codecs.base import expect_shape
from rl_toolkit.envs.codecs.discrete import ActionIndexer, BranchedIndexer
from rl_toolkit.nn import Module
from rl_toolkit.nn.module import inference
from rl_toolkit.program.ir import BOOL
from rl_toolkit.replay.batch import Batch


class Loss(NamedTuple):
    """The result of a loss function.

    Attributes:
        value: The scalar tensor to minimise.
        td_error: The target's mean minus the Q-value, shape (batch,).
        priority: The new priority of each transition in prioritized replay, shape (batch,).
        q: The Q-value of each action that was taken, shape (batch,).
    """

    value: Tensor
    td_error: Tensor
    priority: Tensor
    q: Tensor


class BatchForward:
    """Runs models on a batch's observations, which the agent's encoder converts only once."""

    def __init__(self, agent: BaseAgent, batch: Batch) -> None:
        self._head = head_of(agent.config)
        self._encoded = functools.cache(lambda field: agent.encoder(getattr(batch, field)))

    def current(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._head.predict(model, self._encoded("obs"), stream)

    def next(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._head.predict(model, self._encoded("next_obs"), stream)


@functools.singledispatch
def td_loss(agent: BaseAgent, batch: Batch, target: BaseAgent) -> Loss:
    """Return the built-in temporal-difference `Loss`. A custom `loss_fn` may build on it.

        y = r + gamma**steps * Q_target(s', a'),  or r alone where the episode terminated

        loss = mean(weight * (head_loss(Q(s, a), y) + CQL penalty))

    The next action a' is the target's best legal one, or with `double` the agent's. With
    `munchausen`, r gains its bonus, and the bootstrap is Σ π (Q - τ log π). Unlike in NoisyNet
    (Fortunato et al., 2018), targets are computed without weight noise.

    For an `ActorCriticAgent`, the policy chooses a', and the value is the sum of the critics'
    losses. Its gradient also holds that of the policy's loss.

    For a team, Q(s, a) is the mean over the players. If `batch.reward` has a column for each
    player, each one's own value is fitted to its own target instead.

    Args:
        agent: The agent that is being trained.
        batch: The transitions, as a `Batch` of tensors.
        target: The agent whose network is bootstrapped from.
    """
    forward = (SequenceForward if is_recurrent(agent.model) else BatchForward)(agent, batch)
    if not (agent.spec.team and batch.reward.ndim == 2):
        return _loss(agent, batch, target, forward, functools.partial(indexer_of, agent))
    team = cast(BranchedIndexer, indexer_of(agent))
    rows, forward_by_row = player_batch(batch, team), PlayerForward(forward, team)
    value, *each = _loss(agent, rows, target, forward_by_row, plain_indexer)
    acted = (
        full((len(rows.reward),), True, BOOL, value.device)
        if rows.weight is None
        else rows.weight > 0
    )
    size = len(batch.reward)
    return Loss(value, *(masked_mean(*unfold((x, acted), size)) for x in each))


def _loss(
    agent: BaseAgent,
    batch: Batch,
    target: BaseAgent,
    forward: Forward,
    indexer: Callable[[int], ActionIndexer],
) -> Loss:
    """Return `td_loss`. `indexer` numbers the actions, given how many columns Q has."""
    head, normalizer = head_of(agent.config), agent.units
    prediction = forward.current(agent.model, agent.stream)
    q, actions = prediction.q, indexer(prediction.q.shape[1])
    action = actions.encode(batch.action)
    expect_rows(batch, action, len(q))
    taken = actions.weights(action, q)
    mask = legal_actions(agent, batch.obs, batch.mask, len(q))
    next_mask = legal_actions(agent, batch.next_obs, batch.next_mask, len(q))
    batch = replace(batch, mask=mask, next_mask=next_mask)

    if batch.next_obs is not None:
        normalizer.observe_rewards(batch.reward, discount_of(agent, batch))
    with inference():
        returns, probabilities = _targets(agent, batch, target, forward, actions, action)

    expected = (returns * probabilities).sum(1)
    normalizer.update(expected)
    per_row = head.loss(prediction, taken, normalizer.normalize(returns), probabilities)

    q_normalized = (taken * q.detach()).sum(1)
    q_taken = normalizer.denormalize(q_normalized)
    abs_error = abs(normalizer.normalize(expected) - q_normalized)
    priority = abs_error if agent.config.head == "scalar" else per_row.detach().relu()
    if agent.config.conservative:
        penalty = cql_penalty(actions, q, action, batch.mask)
        per_row = per_row + agent.config.conservative * with_caution(batch, penalty)
    return Loss(weighted_mean(batch, per_row), expected - q_taken, priority, q_taken)


def expect_rows(batch: Batch, action: Tensor, rows: int) -> None:
    """Raise unless the batch's fields, and its encoded `action`, have one value for each row."""
    expect_shape((rows,), reward=batch.reward, terminated=batch.terminated, steps=batch.steps)
    expect_shape((rows,), weight=batch.weight, caution=batch.caution)
    expect_shape((rows, *action.shape[1:]), action=action)


def weighted_mean(batch: Batch, per_row: Tensor) -> Tensor:
    """Return the mean of a loss over the batch, with any importance weights."""
    return (
        per_row if batch.weight is None else per_row * batch.weight.astype(per_row.dtype)
    ).mean()


def cql_penalty(branches: ActionIndexer, q: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
    q_t, mask_t = branches.split_branches(q, mask)
    penalty = losses.conservative_penalty(q_t, branches.index_in_branch(action), mask_t)
    return branches.mean_over_branches(penalty)


def with_caution(batch: Batch, penalty: Tensor) -> Tensor:
    return penalty if batch.caution is None else penalty * batch.caution.astype(penalty.dtype)


def discount_of(agent: BaseAgent, batch: Batch) -> Tensor:
    """Return the factor of each next state's value, which is 0 where the episode has ended."""
    continues = ~batch.terminated.astype(bool)
    if batch.next_mask is not None:
        continues &= batch.next_mask.any(-1)
    steps = 1 if batch.steps is None else batch.steps.astype("float32")
    return where(continues, agent.config.gamma**steps, 0)


def _targets(
    agent: BaseAgent,
    batch: Batch,
    target: BaseAgent,
    forward: Forward,
    branches: ActionIndexer,
    action: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the target distribution: its returns and their probabilities, each (batch, width)."""
    config, head = agent.config, head_of(agent.config)
    reward = batch.reward.astype("float32")
    if batch.next_obs is None:
        return reward[:, None], full((len(reward), 1), 1, reward.dtype, reward.device)

    following = forward.next(target.model, agent.stream)
    # Van Hasselt, Guez and Silver, "Deep reinforcement learning with double Q-learning", 2016.
    q_next = forward.next(agent.model, agent.stream).q if config.double else following.q
    discount = discount_of(agent, batch)

    rows_next = branches.split_branches(q_next, batch.next_mask)
    if config.munchausen:
        temperature = config.munchausen_temperature
        policy, scaled_log = losses.soft_policy(*rows_next, temperature=temperature)
        entropy = -branches.mean_over_branches((policy * scaled_log).sum(1))
        q_t, mask_t = branches.split_branches(forward.current(target.model).q, batch.mask)
        bonus = losses.munchausen_bonus(
            q_t,
            branches.index_in_branch(action),
            mask_t,
            temperature=temperature,
            alpha=config.munchausen_alpha,
            floor=config.munchausen_clip,
        )
        reward = reward + discount * target.units.denormalize_difference(entropy)
        reward = reward + target.units.denormalize_difference(branches.mean_over_branches(bonus))
    else:
        policy = losses.greedy_policy(*rows_next)
    values, probabilities = head.mixture(branches.merge_branches(policy), following.outputs)
    returns = agent.units.bound(target.units.denormalize_target(values))
    return losses.bootstrap(reward_t=reward, discount=discount, returns_next=returns), probabilities
