"""The off-policy learner: samples from replay, and learns towards a target network."""

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.update import UpdateTensors, polyak_update, update_from_replay
from rl_toolkit.autodiff.prepared import Execution, PreparedCall, call
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.tensor import Tensor, tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.program.ir import FLOAT32
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.hindsight import HindsightRelabeling
from rl_toolkit.replay.players import with_own_returns
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.transforms import (
    BonusFunction,
    NStepReturns,
    Transform,
    add_bonus,
    keep_one_step_obs,
    sample_batch,
)
from rl_toolkit.training.learners.base import (
    Learner,
    OnUpdate,
    UpdateCounters,
    scaling_of,
    sequences_for,
    trace_cutter,
)
from rl_toolkit.training.schedules import ScheduleLength


class ReplayLearner(Learner):
    target: Agent

    def __init__(
        self,
        agent: Agent,
        sampler: Sampler,
        config: TrainConfig,
        step: Variable,
        length: ScheduleLength,
        hindsight: HindsightRelabeling | None = None,
        bonus: BonusFunction | None = None,
    ) -> None:
        first_round = (config.learning_starts // config.train_freq + 1) * config.train_freq
        counters = UpdateCounters(step, first_round, first_sync=config.target_update_interval)
        super().__init__(agent, sampler, config, counters)
        self.target, self._length = agent.clone(), length
        self.hindsight, self.bonus = hindsight, bonus
        self._sequences = sequences_for(agent, config)
        self._per_round = config.train_freq if config.gradient_steps < 0 else config.gradient_steps

    def __execution__(self) -> Execution:
        """Run eagerly around the compiled parts if relabelling calls the environment's Python."""
        execution = super().__execution__()
        needs_python = self.hindsight and not self.hindsight.goals.is_compiled
        return execution._replace(jit=False) if needs_python else execution

    def updates_in(self, steps: int) -> int:
        return (steps - self.config.learning_starts) // self.config.train_freq * self._per_round

    def build_steps(self, on_update: OnUpdate) -> LoopSteps:
        # The sync comes first, so that the updates at this step see the new target.
        due = PreparedCall(UpdateCounters.sync_is_due, self.counters)
        return [If(due, [PreparedCall(ReplayLearner._sync, self)]), *self._build_rounds(on_update)]

    def _build_rounds(self, on_update: OnUpdate) -> LoopSteps:
        owes = PreparedCall(_owes_update, self.counters, self.config.train_freq, self._per_round)
        update = self._build_update(type(self).sample_and_update, on_update)
        return [While(owes, [*self.sampler.build_refresh_steps(), *update])]

    def _sync(self) -> None:
        self._move_target(self.config.tau)
        self.counters.next_sync.assign(
            self.counters.next_multiple(self.config.target_update_interval)
        )

    def _move_target(self, tau: float) -> None:
        share = None if tau == 1 else tensor(tau, FLOAT32, device=self.agent.device)
        call(polyak_update, self.target, self.agent, share)

    def sample_and_update(self, with_policy: bool, sampler: Sampler | None = None) -> UpdateTensors:
        sampler = sampler or self.sampler
        batch = self._sample(sampler, self.config.batch_size)
        result = self._update(batch, with_policy)
        self._update_priorities(sampler, batch, result.priority)
        return result

    def _discounts(self) -> list[float]:
        return [self.agent.config.gamma**k for k in range(self.config.n_steps)]

    def _failure_weight(self) -> Tensor | float:
        """Return how many more times a failure pays its cost. That rises from 0 over the run."""
        if not self.config.absorbing_failures:
            return 0.0
        gamma = self.agent.config.gamma
        return (
            gamma / max(1 - gamma, 1e-3) * (1 - self._length.remaining(self.step)).astype(FLOAT32)
        )

    def _transforms(self) -> list[Transform]:
        n_step = NStepReturns(self._discounts(), trace_cutter(self.config))
        if self._sequences:
            return [self._sequences, n_step]
        return [keep_one_step_obs, n_step] if self.agent.config.embedding_size else [n_step]

    def _sample(self, sampler: Sampler, size: int) -> Batch:
        beta = None
        if self.config.prioritized:  # Beta rises linearly to 1 over the run.
            beta = 1 - (1 - self.config.priority_beta) * self._length.remaining(self.step)
        batch: Batch = call(sample_batch, sampler, size, self._transforms(), beta)
        if self.hindsight:
            weights = self._discounts(), self._failure_weight()
            return self.hindsight.relabel(batch, sampler.storage, sampler.stream, *weights)
        batch = add_bonus(self.bonus, batch, sampler.storage, self._discounts())
        return with_own_returns(batch, sampler.storage, self._discounts(), scaling_of(self.config))

    def _update(self, batch: Batch, with_policy: bool) -> UpdateTensors:
        result = update_from_replay(self.agent, batch, self.target, self.metrics, with_policy)
        self.counters.count_update()
        return result

    def _update_priorities(self, sampler: Sampler, batch: Batch, priorities: Tensor) -> None:
        if self.config.prioritized:
            priorities = priorities.to(self.step.device)
            priorities = self._sequences.priorities(priorities) if self._sequences else priorities
            call(type(sampler).update_priorities, sampler, batch.index, priorities)


def _owes_update(counters: UpdateCounters, train_freq: int, per_round: int) -> Tensor:
    """Start a round if one is due, and return whether an update is owed.

    With many sub-environments, several rounds can be due at one step.
    """
    begins = counters.round_is_due()
    counters.next_round.assign(counters.next_round + where(begins, train_freq, 0))
    counters.owed.assign(where(begins, per_round, counters.owed))
    return counters.owes_update()
