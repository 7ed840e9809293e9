"""Learns from replay, towards a target network."""

from collections.abc import Sequence

import numpy as np

from rl_toolkit.agents import learning
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.autodiff.prepared import Prepared, call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.devices import CPU
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.samplers import Sampler, sample
from rl_toolkit.replay.table import discounts_for
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.training.learners.base import Learner, OnUpdate, UpdateLog, logged_update
from rl_toolkit.training.plan import Horizon


def _sample_and_learn(
    agent: DQNAgent,
    beta: Tensor,
    sampler: Sampler,
    batch_size: int,
    n_steps: int,
    target: DQNAgent,
    log: UpdateLog,
) -> learning.Summary:
    batch = sampler.draw(batch_size, discounts_for(agent.config.gamma, n_steps), beta)
    summary = logged_update(agent, batch, target, log)
    sampler.reprioritize(batch.index, summary.priority)
    return summary


def _sync(agent: DQNAgent, target: DQNAgent, tau: Tensor | None) -> None:
    learning.blend(target, agent, tau)


class ReplayLearner(Learner):
    target: DQNAgent

    def __init__(
        self, agent: DQNAgent, sampler: Sampler, config: TrainConfig, horizon: Horizon
    ) -> None:
        first_round = (config.learning_starts // config.train_freq + 1) * config.train_freq
        super().__init__(agent, config, first_round, config.target_update_interval)
        self.target = agent.clone()
        self._sampler, self._horizon = sampler, horizon
        self._round = range(
            config.train_freq if config.gradient_steps < 0 else config.gradient_steps
        )
        self._on_processor = agent.device is CPU  # Sampling and learning are then one call.
        sizes = config.batch_size, config.n_steps
        self._fused = Prepared(
            _sample_and_learn, agent, np.ones(()), sampler, *sizes, self.target, self.log
        )
        tau = None if config.tau == 1 else np.array(config.tau, np.float32)
        self._sync = Prepared(_sync, agent, self.target, tau)

    def updates_in(self, steps: int) -> int:
        return (steps - self.config.learning_starts) // self.config.train_freq * len(self._round)

    def sync(self, step: int) -> None:
        if self.next_sync <= step:
            self._sync.run()
            interval = self.config.target_update_interval
            self.next_sync = (step // interval + 1) * interval

    def follow_agent(self) -> None:
        super().follow_agent()
        self._on_processor = self.agent.device is CPU

    def learn(self, step: int, on_update: OnUpdate) -> None:
        beta = (self._beta(step),) if self.config.prioritized else ()
        while self.next_round <= step:
            self.next_round += self.config.train_freq
            for _ in self._round:
                self._sampler.catch_up()
                figures = self._fused.run(beta) if self._on_processor else self._in_two_calls(beta)
                self.updates += 1
                if on_update:
                    on_update(learning.as_result(figures))
        self.due = self.next_round if self.next_round < self.next_sync else self.next_sync

    def _beta(self, step: int) -> float:
        left = 1 - step / self._horizon.steps
        return 1 - (1 - self.config.priority_beta) * left if left > 0 else 1.0

    def _in_two_calls(self, beta: Sequence[float]) -> Sequence[Array]:
        """Replay stays in main memory, so batches and priorities travel."""
        config, sampler = self.config, self._sampler
        batch = sample(sampler, config.batch_size, self.agent.config.gamma, config.n_steps, *beta)
        summary = call(logged_update, self.agent, batch, self.target, self.log)
        if config.prioritized:
            call(type(sampler).reprioritize, sampler, batch.index, summary.priority.numpy())
        return list(summary)
