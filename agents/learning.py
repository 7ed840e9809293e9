"""The DQN update, for every head and every kind of target."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rl_toolkit.agents import losses
from rl_toolkit.agents.heads import head_of, weigh
from rl_toolkit.autodiff.context import context, scope
from rl_toolkit.autodiff.functions import flatten, one_hot
from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor, full, where
from rl_toolkit.envs.actions import actions_of
from rl_toolkit.errors import DivergenceError, InputError
from rl_toolkit.nn.modes import inference
from rl_toolkit.program.ir import INT64, Array
from rl_toolkit.replay.batch import Batch

if TYPE_CHECKING:
    from rl_toolkit.agents.agent import DQNAgent

_DIVERGED = (
    "The loss or its gradient is not finite, so this update was not applied. Check the batch for "
    "NaN, lower `learning_rate`, or scale large values with `reward_scale` or `normalize_obs`."
)


class Loss(NamedTuple):
    """The scalar to minimise, and what it found per transition."""

    value: Tensor
    td_error: Tensor
    priority: Tensor
    q: Tensor


class UpdateResult(NamedTuple):
    loss: float
    td_error: Array
    """Per transition: the target's mean minus the Q-value."""
    grad_norm: float
    """Before clipping."""
    priority: Array
    """Per transition: the absolute TD error, or a distributional head's loss."""


def td_loss(agent: DQNAgent, batch: Batch, target: DQNAgent) -> Loss:
    """The built-in loss. A `loss_fn` has the same arguments, and may build on this one."""
    head, x = head_of(agent.config), agent.encoder(batch.obs)
    prediction = head.predict(agent.model, x, agent.stream)
    q = prediction.q
    losses.expect_shape(
        q.shape[:1],
        reward=batch.reward,
        terminated=batch.terminated,
        steps=batch.steps,
        weight=batch.weight,
    )
    action = _action_numbers(agent, batch.action, q.shape)
    taken = one_hot(action, q.shape[1]).astype(q.dtype)

    with inference():
        returns, probabilities = _targets(agent, batch, target, x, action)

    each = head.loss(weigh(taken, prediction.outputs), prediction.fractions, returns, probabilities)
    q_taken = (taken * q.detach()).sum(1)
    td_error = (returns * probabilities).sum(1) - q_taken
    priority = td_error.abs() if agent.config.head == "scalar" else each.detach().relu()
    weighted = each if batch.weight is None else each * batch.weight.astype(each.dtype)
    return Loss(weighted.mean(), td_error, priority, q_taken)


def _targets(
    agent: DQNAgent, batch: Batch, target: DQNAgent, x: Any, action: Tensor
) -> tuple[Tensor, Tensor]:
    """The distribution to learn: its returns and their probabilities, each (batch, width)."""
    config, head = agent.config, head_of(agent.config)
    reward = batch.reward.astype("float32")
    if batch.next_obs is None:
        return reward[:, None], full((len(reward), 1), 1, reward.dtype, reward.device)

    x_next = agent.encoder(batch.next_obs)
    following = head.predict(target.model, x_next, agent.stream)
    # Van Hasselt, Guez and Silver, "Deep reinforcement learning with double Q-learning", 2016.
    q_next = head.predict(agent.model, x_next, agent.stream).q if config.double else following.q
    goes_on = ~batch.terminated.astype(bool)
    if batch.next_mask is not None:
        goes_on &= batch.next_mask.any(-1)
    decay = (
        config.gamma if batch.steps is None else config.gamma ** batch.steps.astype(reward.dtype)
    )
    discount = where(goes_on, decay, 0)

    if config.munchausen:
        temperature = config.munchausen_temperature
        policy, scaled_log = losses.soft_policy(q_next, batch.next_mask, temperature=temperature)
        reward = reward - discount * (policy * scaled_log).sum(1)
        reward = reward + losses.munchausen_bonus(
            head.predict(target.model, x).q,
            action,
            batch.mask,
            temperature=temperature,
            alpha=config.munchausen_alpha,
            floor=config.munchausen_clip,
        )
    else:
        policy = losses.greedy_policy(q_next, batch.next_mask)
    returns, probabilities = head.mixture(policy, following.outputs)
    return losses.bootstrap(reward_t=reward, discount=discount, returns_next=returns), probabilities


def _action_numbers(agent: DQNAgent, action: Tensor, q_shape: tuple[int, ...]) -> Tensor:
    space = agent._action_space
    losses.expect_shape(q_shape[:1] + (space.shape if space else ()), action=action)
    actions = space and actions_of(space)
    sizes, starts = (actions.sizes, actions.starts) if actions else (q_shape[1:], (0,))
    if action.dtype.kind == "f":
        ensure(action == action.floor(), InputError, "Actions must be whole numbers.")
    digits, number = flatten(action).astype(INT64), None
    for i, (size, start) in enumerate(zip(sizes, starts, strict=True)):
        digit = digits[:, i] - start
        message = f"An action in the batch is out of range: expected {start} to {start + size - 1}."
        ensure((digit >= 0) & (digit < size), IndexError, message)
        number = digit if number is None else number * size + digit
    assert number is not None
    return number


def objective(agent: DQNAgent, batch: Batch, target: DQNAgent) -> Loss:
    found = (agent.loss_fn or td_loss)(agent, batch, target)
    if isinstance(found, Loss):
        return found
    if not isinstance(found, Tensor):
        raise InputError(
            f"`loss_fn` must return a Loss or a scalar tensor, not {type(found).__name__}."
        )
    with inference():
        return td_loss(agent, batch, target)._replace(value=found)


def descend(agent: DQNAgent, grads: Gradients, loss: Tensor | None = None) -> Tensor:
    """Clip, check and take one optimizer step. Gives the norm before clipping."""
    own = grads.select(agent.model)
    norm = own.norm()
    ensure((norm if loss is None else norm + loss).isfinite(), DivergenceError, _DIVERGED)
    limit = agent.config.max_grad_norm
    agent.optimizer.step(agent.model, own.clip(limit) if limit and own else grads)
    return norm


def update(agent: DQNAgent, batch: Batch, target: DQNAgent) -> tuple[Loss, Tensor, Gradients]:
    with scope(grad_enabled=True), _all_or_nothing(agent):
        loss = objective(agent, batch, target)
        grads = loss.value.backward()
        return loss, descend(agent, grads, loss.value), grads


@contextmanager
def _all_or_nothing(agent: DQNAgent) -> Iterator[None]:
    """An eager forward pass changes buffers before any check fails. Compiled code never does."""
    state = {} if context.trace else agent._variables()
    buffers = [
        (x, x.detach())
        for path, x in state.items()
        if not (x._versioned or path.startswith("optimizer."))
    ]
    try:
        yield
    except Exception:
        for buffer, before in buffers:
            buffer.assign(before)
        raise


def summary(loss: Loss, norm: Tensor) -> tuple[Tensor, ...]:
    return loss.value.detach(), loss.td_error.detach(), norm, loss.priority.detach()


def as_result(values: Any) -> UpdateResult:
    loss, td_error, norm, priority = (
        x.numpy() if isinstance(x, Tensor) else np.array(x) for x in values
    )
    return UpdateResult(loss.item(), td_error, norm.item(), priority)
