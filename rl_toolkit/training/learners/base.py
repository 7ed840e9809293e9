"""What every learner provides, and the update that all of them make."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

import numpy as np

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.update import (
    UpdateResult,
    UpdateTensors,
    as_update_result,
    update,
    update_tensors,
)
from rl_toolkit.autodiff.functions import stack
from rl_toolkit.autodiff.prepared import Execution, PreparedCall, call, execution_on
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import T, map_leaves
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import FLOAT64, INT64
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.storage.archive import Document

OnUpdate = Callable[[UpdateResult], None] | None
SomeLearner = TypeVar("SomeLearner", bound="Learner")
_COUNTERS = ("updates", "next_round", "next_sync", "owed")


class UpdateMetrics(Stateful):
    """Sums the figures of updates inside their compiled call, so logging costs Python nothing."""

    def __init__(self, agent: DQNAgent, per_layer: bool) -> None:
        paths = [path for path, _ in agent.model.named_parameters()] if per_layer else []
        self.n_layers = len(paths)
        self.names = ("loss", "q", "grad_norm", *(f"grad_norm/{path}" for path in paths))
        self.totals = Variable(np.zeros(1 + len(self.names)), FLOAT64, agent.device)
        """The count of updates, then the sum for each name."""

    def averages(self) -> dict[str, float]:
        """The means over the updates since the last call."""
        count, *sums = self.totals.tolist()
        self.totals.assign(np.zeros(len(self.totals)))
        return {name: total / count for name, total in zip(self.names, sums, strict=True) if count}


def logged_update(
    agent: DQNAgent, batch: Batch, target: DQNAgent, log: UpdateMetrics
) -> UpdateTensors:
    loss, norm, grads = update(agent, batch, target)
    figures = [loss.value.reshape(()), loss.q.mean(), norm]
    for parameter in agent.model.parameters()[: log.n_layers]:
        figures.append((grads[parameter] ** 2).sum().sqrt() if parameter in grads else norm * 0)
    log.totals.assign(log.totals + stack([1.0, *figures]))
    return update_tensors(loss, norm)


class Counters(Stateful):
    def __init__(self, step: Variable, first_round: int, first_sync: int) -> None:
        self.step, self.updates = step, Variable(0, INT64)
        self.next_round, self.next_sync = Variable(first_round, INT64), Variable(first_sync, INT64)
        """The steps at which those are due."""
        self.owed = Variable(0, INT64)
        """The updates that are left of the round in progress."""

    def __execution__(self) -> Execution:
        return Execution(device=self.step.device)

    def sync_is_due(self) -> Tensor:
        return self.next_sync <= self.step

    def round_is_due(self) -> Tensor:
        return (self.next_round <= self.step) & (self.owed == 0)

    def owes_update(self) -> Tensor:
        return self.owed > 0

    def next_multiple(self, interval: int) -> Tensor:
        return (self.step // interval + 1) * interval

    def count_update(self) -> None:
        self.updates.assign(self.updates + 1)
        self.owed.assign(self.owed - 1)


class Learner(Stateful, ABC):
    """Its counters are with replay, which may be on another device than the agent."""

    target: DQNAgent | None = None

    def __init__(
        self,
        agent: DQNAgent,
        sampler: Sampler,
        config: TrainConfig,
        step: Variable,
        *,
        first_round: int,
        first_sync: int,
    ) -> None:
        self.agent, self.sampler, self.config, self.step = agent, sampler, config, step
        self.log = UpdateMetrics(agent, config.log_layer_norms)
        self.first_round = first_round
        self.counters = Counters(step, first_round, first_sync)

    def __execution__(self) -> Execution:
        return execution_on(self.agent, self.step.device)

    def build_sync_steps(self) -> LoopSteps:
        """They bring any target up to date, if that is due."""
        return []

    @abstractmethod
    def build_update_steps(self, on_update: OnUpdate) -> LoopSteps:
        """They make the updates that are due."""

    @abstractmethod
    def updates_in(self, steps: int) -> int:
        """How many updates a run of that length makes."""

    def _build_update(self, function: Callable[[Self], UpdateTensors], hook: OnUpdate) -> LoopSteps:
        # On one device the program is the same with a hook, or its last bits might differ.
        if self.agent.device is not self.step.device and not (hook or self.config.prioritized):
            return [PreparedCall(_unheard, self, function)]
        update = PreparedCall(function, self)
        return [update, lambda: hook(as_update_result(update.results))] if hook else [update]

    def _update(self, batch: Batch, target: DQNAgent) -> UpdateTensors:
        summary = call(logged_update, self.agent, self._for_agent(batch), target, self.log)
        self.counters.count_update()
        return cast(UpdateTensors, summary)

    def _for_agent(self, tensors: T) -> T:
        return map_leaves(lambda x: x if x is None else x.to(self.agent.device), tensors)

    def follow_agent(self) -> None:
        """The agent may have been moved to another device."""
        self.log.to(self.agent.device)
        if self.target:
            self.target.to(self.agent.device)

    def state_dict(self) -> Document:
        return {
            "counters": {name: getattr(self.counters, name).item() for name in _COUNTERS},
            "totals": self.log.totals.numpy(),
            "target": self.target and self.target.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _COUNTERS:
            getattr(self.counters, name).assign(({"owed": 0} | state["counters"])[name])
        self.log.totals.assign(state["totals"])
        if self.target:
            self.target.load_state_dict(state["target"])


def _unheard(learner: SomeLearner, update: Callable[[SomeLearner], UpdateTensors]) -> None:
    """Nobody reads its results, so the host need not wait for an accelerator."""
    with learner.agent.device.deferring_checks():
        update(learner)
