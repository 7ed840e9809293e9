"""Pretrains on demonstrations, then mixes them into each batch from replay.

This follows DQfD: Hester et al., "Deep Q-learning from demonstrations", 2018. The CQL penalty takes
the place of its margin loss, and fades so that the agent can come to beat the demonstrations.
"""

from dataclasses import replace
from typing import Any

from rl_toolkit.agents.base import BaseActorCritic
from rl_toolkit.agents.update import UpdateTensors
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.program.ir import FLOAT32
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.transforms import concatenate_batches, split_rows
from rl_toolkit.training.learners.base import OnUpdate, UpdateCounters
from rl_toolkit.training.learners.replay import ReplayLearner


class DemonstrationLearner(ReplayLearner):
    def __init__(self, demonstrations: Sampler, *replay_arguments: Any) -> None:
        super().__init__(*replay_arguments)
        self._demonstrations, self.first_round = demonstrations, 0  # No episode is random play.

    def updates_in(self, steps: int) -> int:
        return self.config.pretrain_updates + super().updates_in(steps)

    def _build_rounds(self, on_update: OnUpdate) -> LoopSteps:
        config = self.config
        interval = max(1, config.target_update_interval * self._per_round // config.train_freq)
        copy_to_target = PreparedCall(DemonstrationLearner._copy_to_target, self)
        pretrain = [
            If(PreparedCall(_is_multiple, self.counters, interval), [copy_to_target]),
            *self._build_update(DemonstrationLearner._pretrain, on_update),
        ]
        return [
            *self._demonstrations.build_refresh_steps(),
            While(PreparedCall(_is_before, self.counters, config.pretrain_updates), pretrain),
            *super()._build_rounds(on_update),
        ]

    def _copy_to_target(self) -> None:
        # Stored DQN runs pretrain with hard copies, whatever their `tau`.
        self._move_target(self.config.tau if isinstance(self.agent, BaseActorCritic) else 1)

    def _pretrain(self, with_policy: bool) -> UpdateTensors:
        self.counters.owed.assign(self.counters.owed + 1)
        return super().sample_and_update(with_policy, self._demonstrations)

    def sample_and_update(self, with_policy: bool, sampler: Sampler | None = None) -> UpdateTensors:
        config, length = self.config, self._sequences.length if self._sequences else 1
        size = min(max(round(config.dataset_share * config.batch_size), 1), config.batch_size - 1)
        shown = self._sample(self._demonstrations, size)
        collected = self._sample(self.sampler, config.batch_size - size)
        decay_steps = config.exploration_fraction * self._length.steps
        weight = (1 - self.step / decay_steps.clip(min=1)).clip(min=0).astype(FLOAT32)
        halves = _penalized(shown, weight), _penalized(collected, weight * 0)
        result = self._update(concatenate_batches(*halves, length), with_policy)
        first, second = split_rows(result.priority, size, length)
        self._update_priorities(self._demonstrations, shown, first)
        self._update_priorities(self.sampler, collected, second)
        return result


def _penalized(batch: Batch, weight: Tensor) -> Batch:
    return replace(batch, caution=weight.broadcast_to(batch.reward.shape))


def _is_before(counters: UpdateCounters, updates: int) -> Tensor:
    return counters.updates < updates


def _is_multiple(counters: UpdateCounters, interval: int) -> Tensor:
    return counters.updates % interval == 0
