"""Learns from demonstrations first, and then from replay with a share of them in each batch.

After Hester et al., "Deep Q-learning from demonstrations", 2018. Here it is the conservative
penalty that favours their actions, and it fades, so that the agent can come to beat them.
"""

from dataclasses import replace

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.update import UpdateTensors, polyak_update
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.program.ir import FLOAT32
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.transforms import concatenate_batches, split_rows
from rl_toolkit.training.learners.base import Counters, OnUpdate
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.schedules import Horizon


class DemonstrationLearner(ReplayLearner):
    def __init__(
        self,
        agent: DQNAgent,
        sampler: Sampler,
        config: TrainConfig,
        step: Variable,
        horizon: Horizon,
        shown: Sampler,
    ) -> None:
        super().__init__(agent, sampler, config, step, horizon)
        self._shown, self.first_round = shown, 0  # No episode is played at random.

    def updates_in(self, steps: int) -> int:
        return self.config.pretrain_updates + super().updates_in(steps)

    def build_update_steps(self, on_update: OnUpdate) -> LoopSteps:
        config = self.config
        interval = max(1, config.target_update_interval * self._round // config.train_freq)
        early = [
            If(
                PreparedCall(_is_round, self.counters, interval),
                [PreparedCall(DemonstrationLearner._copy, self)],
            ),
            *self._build_update(DemonstrationLearner._pretrain, on_update),
        ]
        return [
            *self._shown.build_refresh_steps(),
            While(PreparedCall(_is_before, self.counters, config.pretrain_updates), early),
            *super().build_update_steps(on_update),
        ]

    def _copy(self) -> None:
        call(polyak_update, self.target, self.agent, None)

    def _pretrain(self) -> UpdateTensors:
        self.counters.owed.assign(self.counters.owed + 1)
        return self._learn_from(self._shown)

    def sample_and_learn(self) -> UpdateTensors:
        config, sequencing = self.config, self.sampler.sequencing
        share = min(max(round(config.dataset_share * config.batch_size), 1), config.batch_size - 1)
        shown, own = (
            self._draw(self._shown, share),
            self._draw(self.sampler, config.batch_size - share),
        )
        decay = config.exploration_fraction * self._horizon.steps
        left = (1 - self.step / decay.clip(min=1)).clip(min=0).astype(FLOAT32)
        length = sequencing.length if sequencing else 1
        batch = concatenate_batches(
            _with_caution(shown, left), _with_caution(own, left * 0), length
        )
        summary = self._update(batch, self.target)
        first, second = split_rows(summary.priority, share, length)
        self._reprioritize(self._shown, shown, first)
        self._reprioritize(self.sampler, own, second)
        return summary


def _with_caution(batch: Batch, caution: Tensor) -> Batch:
    return replace(batch, caution=caution.broadcast_to(batch.reward.shape))


def _is_before(counters: Counters, updates: int) -> Tensor:
    return counters.updates < updates


def _is_round(counters: Counters, interval: int) -> Tensor:
    return counters.updates % interval == 0
