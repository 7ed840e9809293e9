"""Learns from replay, towards a target network."""

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.update import UpdateTensors, polyak_update
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.tensor import Tensor, tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.program.ir import FLOAT32
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.storage import discounts_for
from rl_toolkit.training.learners.base import Counters, Learner, OnUpdate
from rl_toolkit.training.schedules import Horizon


class ReplayLearner(Learner):
    target: DQNAgent

    def __init__(
        self,
        agent: DQNAgent,
        sampler: Sampler,
        config: TrainConfig,
        step: Variable,
        horizon: Horizon,
    ) -> None:
        first_round = (config.learning_starts // config.train_freq + 1) * config.train_freq
        first_sync = config.target_update_interval
        super().__init__(
            agent, sampler, config, step, first_round=first_round, first_sync=first_sync
        )
        self.target, self._horizon = agent.clone(), horizon
        self._round = config.train_freq if config.gradient_steps < 0 else config.gradient_steps

    def updates_in(self, steps: int) -> int:
        return (steps - self.config.learning_starts) // self.config.train_freq * self._round

    def build_sync_steps(self) -> LoopSteps:
        due = PreparedCall(Counters.sync_is_due, self.counters)
        return [If(due, [PreparedCall(ReplayLearner._sync, self)])]

    def build_update_steps(self, on_update: OnUpdate) -> LoopSteps:
        owes = PreparedCall(_owes_update, self.counters, self.config.train_freq, self._round)
        update = self._build_update(type(self).sample_and_learn, on_update)
        return [While(owes, [*self.sampler.build_refresh_steps(), *update])]

    def _sync(self) -> None:
        config = self.config
        tau = None if config.tau == 1 else tensor(config.tau, FLOAT32, device=self.agent.device)
        call(polyak_update, self.target, self.agent, tau)
        self.counters.next_sync.assign(self.counters.next_multiple(config.target_update_interval))

    def sample_and_learn(self) -> UpdateTensors:
        return self._learn_from(self.sampler)

    def _learn_from(self, sampler: Sampler) -> UpdateTensors:
        batch = self._draw(sampler, self.config.batch_size)
        summary = self._update(batch, self.target)
        self._reprioritize(sampler, batch, summary.priority)
        return summary

    def _draw(self, sampler: Sampler, size: int) -> Batch:
        discounts = discounts_for(self.agent.config.gamma, self.config.n_steps)
        batch: Batch = call(type(sampler).draw, sampler, size, discounts, self._beta())
        return batch

    def _reprioritize(self, sampler: Sampler, batch: Batch, each: Tensor) -> None:
        if self.config.prioritized:
            each = each.to(self.step.device)
            each = sampler.sequencing.priorities(each) if sampler.sequencing else each
            call(type(sampler).reprioritize, sampler, batch.index, each)

    def _beta(self) -> Tensor | None:
        if not self.config.prioritized:
            return None
        left = (1 - self.step / self._horizon.steps).clip(min=0)
        return 1 - (1 - self.config.priority_beta) * left


def _owes_update(counters: Counters, train_freq: int, per_round: int) -> Tensor:
    """A round that is due begins. With many lanes, several may be due at one step."""
    begins = counters.round_is_due()
    counters.next_round.assign(counters.next_round + where(begins, train_freq, 0))
    counters.owed.assign(where(begins, per_round, counters.owed))
    return counters.owes_update()
