"""What all learners have in common: their counters, their target network and their update."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from rl_toolkit.agents.action_selection import EXPLORED
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseActorCritic, BaseAgent
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.agents.update import UpdateMetrics, UpdateResult, UpdateTensors, as_update_result
from rl_toolkit.autodiff.prepared import Execution, PreparedCall, execution_on
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If
from rl_toolkit.program.ir import BOOL, INT64
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.hindsight import HindsightRelabeling
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.transforms import BonusFunction, Sequences
from rl_toolkit.replay.writer import RewardScaling
from rl_toolkit.storage.archive import Document

OnUpdate = Callable[[UpdateResult], None] | None
SomeLearner = TypeVar("SomeLearner", bound="Learner")
_COUNTERS = ("updates", "next_round", "next_sync", "owed")


def sequences_for(
    agent: BaseAgent, config: TrainConfig, n_steps: int | None = None
) -> Sequences | None:
    """Return the transform that samples sequences, if the agent is recurrent."""
    sequences = Sequences(config.sequence_length, config.burn_in, n_steps or config.n_steps)
    return sequences if is_recurrent(agent.model) else None


def scaling_of(config: TrainConfig) -> RewardScaling:
    return RewardScaling(config.reward_scale, config.reward_clip or math.inf)


def trace_cutter(config: TrainConfig) -> str | None:
    """Return the extra column that ends multi-step returns early, if the run has one."""
    return EXPLORED if config.cut_traces else None


class UpdateCounters(Stateful):
    """Tells when updates and target syncs are due.

    Attributes:
        next_round: The step at which the next round of updates is due.
        next_sync: The step at which the next sync of the target network is due.
        owed: The updates left in the current round. An interrupted round finishes on resuming.
        with_policy: Whether the update in progress also trains an actor-critic's policy.
    """

    def __init__(self, step: Variable, first_round: int, first_sync: int) -> None:
        self.step, self.updates, self.owed = step, Variable(0, INT64), Variable(0, INT64)
        self.next_round, self.next_sync = Variable(first_round, INT64), Variable(first_sync, INT64)
        self.with_policy = Variable(True, BOOL)

    def __execution__(self) -> Execution:
        return Execution(device=self.step.device)

    def sync_is_due(self) -> Tensor:
        return self.next_sync <= self.step

    def round_is_due(self) -> Tensor:
        return (self.next_round <= self.step) & (self.owed == 0)

    def owes_update(self) -> Tensor:
        return self.owed > 0

    def skips_policy(self) -> Tensor:
        return ~self.with_policy

    def next_multiple(self, interval: int) -> Tensor:
        return (self.step // interval + 1) * interval

    def count_update(self) -> None:
        self.updates.assign(self.updates + 1)
        self.owed.assign(self.owed - 1)


class Learner(Stateful, ABC):
    """Updates an agent from a sampler's storage, which may be on another device than the agent.

    Attributes:
        step: The run's count of environment steps.
        first_round: The step of the first update. Episodes before it count as random play.
    """

    target: Agent | None = None
    hindsight: HindsightRelabeling | None = None
    bonus: BonusFunction | None = None

    def __init__(
        self, agent: Agent, sampler: Sampler, config: TrainConfig, counters: UpdateCounters
    ) -> None:
        self.agent, self.sampler, self.config, self.counters = agent, sampler, config, counters
        self.step, self.first_round = counters.step, int(counters.next_round)
        self.metrics = UpdateMetrics(agent, config.log_layer_norms)

    def __execution__(self) -> Execution:
        return execution_on(self.agent, self.step.device)

    @abstractmethod
    def build_steps(self, on_update: OnUpdate) -> LoopSteps:
        """Return the loop steps that make whatever syncs and updates are due."""

    @abstractmethod
    def updates_in(self, steps: int) -> int:
        """Return the number of updates that a run of `steps` steps makes."""

    def _build_update(
        self, update: Callable[[Self, bool], UpdateTensors], hook: OnUpdate
    ) -> LoopSteps:
        """Return the loop steps of one update. `update` is told whether to train a policy."""
        whole = self._build_call(update, True, hook)
        if not isinstance(self.agent, BaseActorCritic):
            return whole
        return [
            If(PreparedCall(Learner._begins_with_policy, self), whole),
            If(
                PreparedCall(UpdateCounters.skips_policy, self.counters),
                self._build_call(update, False, hook),
            ),
        ]

    def _begins_with_policy(self) -> Tensor:
        counters = self.counters
        counters.with_policy.assign(counters.updates % self.agent.config.policy_delay == 0)
        return counters.with_policy.detach()

    def _build_call(
        self, update: Callable[[Self, bool], UpdateTensors], with_policy: bool, hook: OnUpdate
    ) -> LoopSteps:
        # On one device, a hook must not change the program, or the last bits could differ.
        if self.agent.device is not self.step.device and not (hook or self.config.prioritized):
            return [PreparedCall(_without_waiting, self, update, with_policy)]
        prepared = PreparedCall(update, self, with_policy)
        return [prepared, lambda: hook(as_update_result(prepared.results))] if hook else [prepared]

    def follow_agent(self) -> None:
        """Move the metrics and the target network to the agent's current device."""
        self.metrics.to(self.agent.device)
        if self.target:
            self.target.to(self.agent.device)

    def state_dict(self) -> Document:
        return {
            "counters": {name: getattr(self.counters, name).item() for name in _COUNTERS},
            "totals": self.metrics.totals.numpy(),
            "target": self.target and self.target.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _COUNTERS:
            getattr(self.counters, name).assign(({"owed": 0} | state["counters"])[name])
        self.metrics.totals.assign(state["totals"])
        if self.target:
            self.target.load_state_dict(state["target"])


def _without_waiting(
    learner: SomeLearner, update: Callable[[SomeLearner, bool], UpdateTensors], with_policy: bool
) -> None:
    """Make an update whose results nobody reads, so the host need not wait for the accelerator."""
    with learner.agent.device.deferring_checks():
        update(learner, with_policy)
