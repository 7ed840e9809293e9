"""The update of an agent: one gradient step on its loss, and the target network's sync."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.base import BaseAgent, mark_masked, policy_delay_of
from rl_toolkit.agents.dqn_loss import Loss, td_loss
from rl_toolkit.autodiff.context import context, scope
from rl_toolkit.autodiff.derivatives import on_backward
from rl_toolkit.autodiff.functions import stack
from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.stateful import Stateful, variables_in
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.autodiff.variable import Variable, version_of
from rl_toolkit.errors import DivergenceError, InputError, TraceError
from rl_toolkit.nn import Module, Parameter
from rl_toolkit.nn.module import inference
from rl_toolkit.optim.serialization import update_count
from rl_toolkit.program.ir import FLOAT64, Array, Shape
from rl_toolkit.replay.batch import Batch

_DIVERGED = (
    "The loss or its gradient is not finite, so this update was not applied. Check the batch for "
    "NaN, lower `learning_rate`, or scale large values with `normalize_returns` or `normalize_obs`."
)


class UpdateResult(NamedTuple):
    """What one call of `agent.update` measured.

    Attributes:
        loss: The value of the loss before the step.
        td_error: The target's mean minus the Q-value, shape (batch,).
        grad_norm: The global norm of the gradients before clipping.
        priority: The absolute TD error, or a distributional head's loss, shape (batch,).
    """

    loss: float
    td_error: Array
    grad_norm: float
    priority: Array


class UpdateTensors(NamedTuple):
    """An `UpdateResult` that is still in tensors."""

    loss: Tensor
    td_error: Tensor
    grad_norm: Tensor
    priority: Tensor


def compute_loss(agent: BaseAgent, batch: Batch, target: BaseAgent) -> Loss:
    found = (agent.loss_fn or td_loss)(agent, batch, target)
    if isinstance(found, Loss):
        return found
    if not isinstance(found, Tensor):
        raise InputError(
            f"`loss_fn` must return a Loss or a scalar tensor, not {type(found).__name__}."
        )
    with inference():
        return td_loss(agent, batch, target)._replace(value=found)


def policy_is_due(agent: BaseAgent) -> bool:
    """Return whether the next update also trains an actor-critic's policy."""
    if (delay := policy_delay_of(agent)) == 1:
        return True
    if context.trace:
        raise TraceError(
            "With a `policy_delay`, updates differ from call to call, which a `jit` function "
            "cannot follow. Call `agent.update` outside, as it is compiled, or set the delay to 1."
        )
    return update_count(agent.optimizer) % delay == 0


def apply_gradients(agent: BaseAgent, grads: Gradients) -> None:
    with rollback_on_error(agent):
        _step(agent, grads, policy_is_due(agent))


def _step(
    agent: BaseAgent, grads: Gradients, with_policy: bool, loss: Tensor | None = None
) -> tuple[Tensor, Gradients]:
    """Clip the gradients, check them and take one optimizer step.

    Return the norm before clipping, and the gradients that were used.
    """
    own = grads.select(agent.model)
    for parameter in () if with_policy else _policy_parameters(agent.model):
        own.pop(parameter, None)  # Compiling then drops all the work for the policy's loss.
    norm = own.norm()
    ensure((norm if loss is None else norm + loss).isfinite(), DivergenceError, _DIVERGED)
    limit = agent.config.max_grad_norm
    used = (own.clip(limit) if limit else own) if own or not with_policy else grads
    agent.optimizer.step(agent.model, used, allow_missing=not with_policy)
    return norm, own


def _policy_parameters(model: Module) -> list[Parameter]:
    parameters = model.named_parameters()
    return [x for path, x in parameters if path.split(".")[0] in ("policy", "log_temperature")]


def update(
    agent: BaseAgent, batch: Batch, target: BaseAgent, with_policy: bool
) -> tuple[Loss, Tensor, Gradients]:
    """Take one gradient step. Without `with_policy`, an actor-critic trains only its critics.

    Return the loss, the gradient norm before clipping, and the gradients.
    """
    with rollback_on_error(agent), scope(grad_enabled=True):
        loss = compute_loss(agent, batch, target)
        return loss, *_step(agent, loss.value.backward(), with_policy, loss.value)


def update_for_user(
    agent: BaseAgent, batch: Batch, target: BaseAgent, with_policy: bool
) -> UpdateTensors:
    loss, norm, _ = update(agent, batch, target, with_policy)
    return update_tensors(loss, norm)


class UpdateMetrics(Stateful):
    """Sums the metrics of updates inside their compiled call, so that logging needs no Python.

    Attributes:
        totals: The number of updates, followed by the sum of each metric in `names`.
    """

    def __init__(self, agent: BaseAgent, per_layer: bool) -> None:
        paths = [path for path, _ in agent.model.named_parameters()] if per_layer else []
        self.n_layers = len(paths)
        self.names = ("loss", "q", "grad_norm", *(f"grad_norm/{path}" for path in paths))
        self.totals = Variable(np.zeros(1 + len(self.names)), FLOAT64, agent.device)

    def take_means(self) -> dict[str, float]:
        """Return the means over the updates since the last call, and start again."""
        count, *sums = self.totals.tolist()
        self.totals.assign(np.zeros(len(self.totals)))
        return {name: total / count for name, total in zip(self.names, sums, strict=True) if count}


def _logged_update(
    agent: BaseAgent, batch: Batch, target: BaseAgent, metrics: UpdateMetrics, with_policy: bool
) -> UpdateTensors:
    """Take one gradient step, and add its metrics to `metrics`."""
    loss, norm, grads = update(agent, batch, target, with_policy)
    values = [loss.value.reshape(()), loss.q.mean(), norm]
    for parameter in agent.model.parameters()[: metrics.n_layers]:
        values.append((grads[parameter] ** 2).sum().sqrt() if parameter in grads else norm * 0)
    metrics.totals.assign(metrics.totals + stack([1.0, *values]))
    return update_tensors(loss, norm)


def update_from_replay(
    agent: BaseAgent, batch: Batch, target: BaseAgent, metrics: UpdateMetrics, with_policy: bool
) -> UpdateTensors:
    """Move a batch from replay's device to the agent's, and call the compiled `_logged_update`."""
    batch = to_device(batch, agent)
    result: UpdateTensors = call(_logged_update, agent, batch, target, metrics, with_policy)
    return result


def to_device(batch: Batch, agent: BaseAgent) -> Batch:
    return map_leaves(lambda x: x if x is None else x.to(agent.device), batch)


def update_tensors(loss: Loss, norm: Tensor) -> UpdateTensors:
    return UpdateTensors(loss.value.detach(), loss.td_error.detach(), norm, loss.priority.detach())


def as_update_result(values: Iterable[Tensor | Array]) -> UpdateResult:
    loss, td_error, norm, priority = values
    return UpdateResult(loss.item(), np.array(td_error), norm.item(), np.array(priority))


def loss_without_side_effects(agent: BaseAgent, batch: Batch, target: BaseAgent) -> Tensor:
    """Return the loss, delaying its changes to buffers until it is differentiated."""
    before = _buffers(agent) | _buffers(target)
    versions = {x: version_of(x) for x in before}
    try:
        value = compute_loss(agent, batch, target).value
    finally:
        after = {x: x.detach() for x in before if version_of(x) != versions[x]}
        _assign({x: before[x] for x in after})

    def commit() -> None:
        _assign(after)
        if batch.next_mask is not None:
            mark_masked(agent)

    return on_backward(value, commit)


def _buffers(agent: BaseAgent) -> dict[Variable, Tensor]:
    """Return the current value of every variable that a forward pass may change."""
    return {
        x: x.detach() for x in _outside_optimizer(agent).values() if not isinstance(x, Parameter)
    }


def _assign(values: dict[Variable, Tensor]) -> None:
    for variable, value in values.items():
        variable.assign(value)


def _outside_optimizer(agent: BaseAgent) -> dict[str, Variable]:
    return {path: x for path, x in variables_in(agent).items() if not path.startswith("optimizer.")}


def polyak_update(target: BaseAgent, source: BaseAgent, tau: Tensor | float | None) -> None:
    """Move the target's parameters and buffers towards the source's.

    A `tau` of None copies them.
    """
    mine, theirs = (
        {k: x for k, x in _outside_optimizer(agent).items() if not isinstance(x, RandomStream)}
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


_STATE_NOT_FINITE = (
    "This update would have left a weight, a statistic or the optimizer's state not finite, so it "
    "was not applied. Lower `learning_rate`, and check the optimizer's `eps` and any schedule."
)


@contextmanager
def rollback_on_error(agent: BaseAgent) -> Iterator[None]:
    """Check that the block leaves all state finite, and undo its changes if anything raises.

    Only a check of the new weights rules out every cause of a NaN. Compiled code changes nothing
    when an assertion fails, so only eager code is undone here.
    """
    variables = variables_in(agent)
    before = {x: (version_of(x), x.detach()) for x in variables.values()}

    def changed(x: Variable) -> bool:
        return version_of(x) != before[x][0]

    try:
        yield
        # One check for a weight and the optimizer's state for it lets all of them share a loop.
        checks: dict[tuple[str, Shape], Tensor] = {}
        for path, x in variables.items():
            if changed(x) and x.dtype.kind == "f":
                learned = isinstance(x, Parameter) or path.startswith("optimizer.")
                # A buffer may hold infinities on purpose, as a running minimum does at first.
                finite = x.isfinite() if learned else x.isfinite() | (x == before[x][1])
                key = _weight_of(path), x.shape
                checks[key] = checks[key] & finite if key in checks else finite
        for finite in checks.values():
            ensure(finite, DivergenceError, _STATE_NOT_FINITE)
    except Exception:
        for x in () if context.trace else filter(changed, before):
            x.assign(before[x][1])
        raise


def _weight_of(path: str) -> str:
    if path.startswith("optimizer.state."):
        return "model." + path.removeprefix("optimizer.state.").rpartition(".")[0]
    return path
