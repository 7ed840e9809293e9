"""The DQN update, for every head and every kind of target."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents import losses
from rl_toolkit.agents.actions import expect_shape, taken_action
from rl_toolkit.agents.branches import branches_of
from rl_toolkit.agents.foresight import Foresight, foresight_of
from rl_toolkit.agents.heads import head_of
from rl_toolkit.agents.parts import AgentParts, actions_for, mark_masked
from rl_toolkit.agents.soundness import all_or_nothing
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.derivatives import on_backward
from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.indexing import ensure, take_rows
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.stateful import variables_in
from rl_toolkit.autodiff.tensor import Tensor, full, where
from rl_toolkit.autodiff.variable import Variable, version_of
from rl_toolkit.errors import DivergenceError, InputError
from rl_toolkit.nn import Parameter
from rl_toolkit.nn.module import inference
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.batch import Batch

_DIVERGED = (
    "The loss or its gradient is not finite, so this update was not applied. Check the batch for "
    "NaN, lower `learning_rate`, or scale large values with `normalize_returns` or `normalize_obs`."
)


class Loss(NamedTuple):
    """The scalar `value` to minimise, and for each transition `td_error`, `priority` and `q`."""

    value: Tensor
    td_error: Tensor
    priority: Tensor
    q: Tensor


class UpdateResult(NamedTuple):
    """One update's `loss` and `grad_norm`, and for each transition `td_error` and `priority`."""

    loss: float
    td_error: Array
    """Per transition: the target's mean minus the Q-value."""
    grad_norm: float
    """Before clipping."""
    priority: Array
    """Per transition: the absolute TD error, or a distributional head's loss."""


class Summary(NamedTuple):
    """An `UpdateResult` that is still in tensors."""

    loss: Tensor
    td_error: Tensor
    grad_norm: Tensor
    priority: Tensor


def td_loss(agent: AgentParts, batch: Batch, target: AgentParts) -> Loss:
    """The built-in `Loss` of `agent` on a `batch` of tensors, with `target` giving the bootstrap.

        y = r + gamma**steps Q_target(s', a'),  or r alone where the episode terminated
        loss = mean(weight (head's loss(Q(s, a), y) + conservative penalty))

    a' is the best legal action by the target, or with `double` by the agent. The scalar head's loss
    is Huber's, or the squared error. With `munchausen`, r gains its bonus, and the bootstrap is Σ π
    (Q - τ log π). Unlike in Fortunato et al. (2018), targets have no weight noise. A `loss_fn` has
    the same arguments, and may build on this one.
    """
    head, units, sight = head_of(agent.config), agent.units, foresight_of(agent, batch)
    prediction = sight.now(agent.model, agent.stream)
    q = prediction.q
    expect_shape(
        q.shape[:1],
        reward=batch.reward,
        terminated=batch.terminated,
        steps=batch.steps,
        weight=batch.weight,
        caution=batch.caution,
    )
    action = taken_action(batch.action, actions := actions_for(agent), q.shape)
    taken = branches_of(actions).weights(action, q)

    with inference():
        returns, probabilities = _targets(agent, batch, target, sight, action)

    expected = (returns * probabilities).sum(1)
    units.follow(expected)

    each = head.loss(prediction, taken, units.to_learned(returns), probabilities)
    learned = (taken * q.detach()).sum(1)
    q_taken = units.to_environment(learned)
    miss = abs(units.to_learned(expected) - learned)
    priority = miss if agent.config.head == "scalar" else each.detach().relu()
    if agent.config.conservative:
        each = each + agent.config.conservative * _penalty(agent, batch, q, action)
    weighted = each if batch.weight is None else each * batch.weight.astype(each.dtype)
    return Loss(weighted.mean(), expected - q_taken, priority, q_taken)


def _penalty(agent: AgentParts, batch: Batch, q: Tensor, action: Tensor) -> Tensor:
    branches = branches_of(actions_for(agent))
    q_t, mask_t = branches.apart(q, batch.mask)
    each = branches.mean(losses.conservative_penalty(q_t, branches.places(action), mask_t))
    return each if batch.caution is None else each * batch.caution.astype(each.dtype)


def _targets(
    agent: AgentParts, batch: Batch, target: AgentParts, sight: Foresight, action: Tensor
) -> tuple[Tensor, Tensor]:
    """The distribution to learn: its returns and their probabilities, each (batch, width)."""
    config, head = agent.config, head_of(agent.config)
    reward = batch.reward.astype("float32")
    if batch.next_obs is None:
        return reward[:, None], full((len(reward), 1), 1, reward.dtype, reward.device)

    following = sight.next(target.model, agent.stream)
    # Van Hasselt, Guez and Silver, "Deep reinforcement learning with double Q-learning", 2016.
    q_next = sight.next(agent.model, agent.stream).q if config.double else following.q
    goes_on = ~batch.terminated.astype(bool)
    if batch.next_mask is not None:
        goes_on &= batch.next_mask.any(-1)
    decay = (
        config.gamma if batch.steps is None else config.gamma ** batch.steps.astype(reward.dtype)
    )
    discount = where(goes_on, decay, 0)

    branches = branches_of(actions_for(agent))
    rows_next = branches.apart(q_next, batch.next_mask)
    if config.munchausen:
        temperature = config.munchausen_temperature
        policy, scaled_log = losses.soft_policy(*rows_next, temperature=temperature)
        entropy = -branches.mean((policy * scaled_log).sum(1))
        q_t, mask_t = branches.apart(sight.now(target.model).q, batch.mask)
        bonus = losses.munchausen_bonus(
            q_t,
            branches.places(action),
            mask_t,
            temperature=temperature,
            alpha=config.munchausen_alpha,
            floor=config.munchausen_clip,
        )
        reward = reward + discount * target.units.scaled(entropy)
        reward = reward + target.units.scaled(branches.mean(bonus))
    else:
        policy = losses.greedy_policy(*rows_next)
    values, probabilities = head.mixture(branches.together(policy), following.outputs)
    returns = target.units.to_bootstrap(values)
    return losses.bootstrap(reward_t=reward, discount=discount, returns_next=returns), probabilities


def objective(agent: AgentParts, batch: Batch, target: AgentParts) -> Loss:
    found = (agent.loss_fn or td_loss)(agent, batch, target)
    if isinstance(found, Loss):
        return found
    if not isinstance(found, Tensor):
        raise InputError(
            f"`loss_fn` must return a Loss or a scalar tensor, not {type(found).__name__}."
        )
    with inference():
        return td_loss(agent, batch, target)._replace(value=found)


def descend(agent: AgentParts, grads: Gradients) -> None:
    with all_or_nothing(agent):
        _step(agent, grads)


def _step(agent: AgentParts, grads: Gradients, loss: Tensor | None = None) -> Tensor:
    """Clip, check and take one optimizer step. Gives the norm before clipping."""
    own = grads.select(agent.model)
    norm = own.norm()
    ensure((norm if loss is None else norm + loss).isfinite(), DivergenceError, _DIVERGED)
    limit = agent.config.max_grad_norm
    agent.optimizer.step(agent.model, own.clip(limit) if limit and own else grads)
    return norm


def update(agent: AgentParts, batch: Batch, target: AgentParts) -> tuple[Loss, Tensor, Gradients]:
    """One step of learning. Gives the loss, the gradients' norm before clipping, and those."""
    with all_or_nothing(agent), scope(grad_enabled=True):
        loss = objective(agent, batch, target)
        grads = loss.value.backward()
        return loss, _step(agent, grads, loss.value), grads


def update_in_brief(agent: AgentParts, batch: Batch, target: AgentParts) -> Summary:
    loss, norm, _ = update(agent, batch, target)
    return summary(loss, norm)


def summary(loss: Loss, norm: Tensor) -> Summary:
    return Summary(loss.value.detach(), loss.td_error.detach(), norm, loss.priority.detach())


def as_result(figures: Iterable[Tensor | Array]) -> UpdateResult:
    loss, td_error, norm, priority = figures
    return UpdateResult(loss.item(), np.array(td_error), norm.item(), np.array(priority))


def loss_without_marks(agent: AgentParts, batch: Batch, target: AgentParts) -> Tensor:
    """What the forward pass does to buffers is held back until the loss is differentiated."""
    before = _buffers(agent) | _buffers(target)
    versions = {x: version_of(x) for x in before}
    try:
        value = objective(agent, batch, target).value
    finally:
        after = {x: x.detach() for x in before if version_of(x) != versions[x]}
        _assign({x: before[x] for x in after})

    def take_in() -> None:
        _assign(after)
        if batch.next_mask is not None:
            mark_masked(agent)

    return on_backward(value, take_in)


def _buffers(agent: AgentParts) -> dict[Variable, Tensor]:
    """The present values of all that a forward pass may change."""
    return {
        x: x.detach() for x in _outside_optimizer(agent).values() if not isinstance(x, Parameter)
    }


def _assign(values: dict[Variable, Tensor]) -> None:
    for variable, value in values.items():
        variable.assign(value)


def _outside_optimizer(agent: AgentParts) -> dict[str, Variable]:
    return {path: x for path, x in variables_in(agent).items() if not path.startswith("optimizer.")}


def blend(target: AgentParts, source: AgentParts, tau: Tensor | float | None) -> None:
    """Move the target's parameters and buffers towards the source's. None is an exact copy."""
    mine, theirs = (
        {
            path: x
            for path, x in _outside_optimizer(agent).items()
            if not isinstance(x, RandomStream)
        }
        for agent in (target, source)
    )
    types = [{(path, x.shape, x.dtype) for path, x in side.items()} for side in (mine, theirs)]
    if different := sorted({path for path, _, _ in types[0] ^ types[1]}):
        raise InputError(
            "`sync` needs two agents with the same network, but they differ in "
            f"{', '.join(different)}."
        )
    for path, x in mine.items():
        if tau is None or x.dtype.kind != "f":
            x.assign(theirs[path])
        else:
            x.assign(tau * theirs[path] + (1 - tau) * x)


def lambda_returns(
    *,
    reward: Tensor,
    discount: Tensor,
    value_next: Tensor,
    following: Tensor,
    q_lambda: float,
    longest: int,
) -> Tensor:
    """Peng's Q(lambda) returns. `following` is the step that continues each one's episode, or -1.

    No episode has more than `longest` of the steps. Gallici et al., "Simplifying deep temporal
    difference learning", 2025.
    """
    factor = where(following >= 0, discount * q_lambda, 0)
    returns, following = reward + (discount - factor) * value_next, following.clip(min=0)
    for _ in range(longest.bit_length()):  # Each pass doubles how far every return reaches.
        returns = returns + factor * take_rows(returns, following)
        factor, following = factor * take_rows(factor, following), take_rows(following, following)
    return returns
