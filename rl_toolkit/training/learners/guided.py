"""Learns from demonstrations first, and then from replay with a share of them in each batch.

After Hester et al., "Deep Q-learning from demonstrations", 2018. Here it is the conservative
penalty that favours their actions, and it fades, so that the agent can come to beat them.
"""

from dataclasses import replace

from rl_toolkit.agents import learning
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.learning import Summary
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.program.ir import FLOAT32
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.joining import joined, parted
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.training.learners.base import Counters, OnUpdate
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.plan import Horizon


class GuidedLearner(ReplayLearner):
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

    def learning(self, on_update: OnUpdate) -> LoopSteps:
        config = self.config
        interval = max(1, config.target_update_interval * self._round // config.train_freq)
        early = [
            If(
                PreparedCall(_is_round, self.counters, interval),
                [PreparedCall(GuidedLearner._copy, self)],
            ),
            *self._updating(GuidedLearner._pretrain, on_update),
        ]
        return [
            *self._shown.catching_up(),
            While(PreparedCall(_is_before, self.counters, config.pretrain_updates), early),
            *super().learning(on_update),
        ]

    def _copy(self) -> None:
        call(learning.blend, self.target, self.agent, None)

    def _pretrain(self) -> Summary:
        self.counters.owed.assign(self.counters.owed + 1)
        return self._learn_from(self._shown)

    def sample_and_learn(self) -> Summary:
        config, sequencing = self.config, self.sampler.sequencing
        share = min(max(round(config.dataset_share * config.batch_size), 1), config.batch_size - 1)
        shown, own = (
            self._draw(self._shown, share),
            self._draw(self.sampler, config.batch_size - share),
        )
        decay = config.exploration_fraction * self._horizon.steps
        left = (1 - self.step / decay.clip(min=1)).clip(min=0).astype(FLOAT32)
        length = sequencing.length if sequencing else 1
        batch = joined(_with_caution(shown, left), _with_caution(own, left * 0), length)
        summary = self._update(batch, self.target)
        first, second = parted(summary.priority, share, length)
        self._reprioritize(self._shown, shown, first)
        self._reprioritize(self.sampler, own, second)
        return summary


def _with_caution(batch: Batch, caution: Tensor) -> Batch:
    return replace(batch, caution=caution.broadcast_to(batch.reward.shape))


def _is_before(counters: Counters, updates: int) -> Tensor:
    return counters.updates < updates


def _is_round(counters: Counters, interval: int) -> Tensor:
    return counters.updates % interval == 0
