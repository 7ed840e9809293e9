"""Trains the exploration agent, whose only reward is the novelty of what it reaches."""

from dataclasses import replace

from rl_toolkit.agents.agent import Agent
from rl_toolkit.autodiff.indexing import take_along_axis
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.transforms import discounted_sum, follow_links, transformed_batch
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.novelty import CELLS, VisitCounts
from rl_toolkit.training.schedules import ScheduleLength

_CANDIDATES = 16  # Each row of a batch is chosen among so many.


class IntrinsicLearner(ReplayLearner):
    """Replaces the rewards of each batch with novelty, by the `counts` of the time of learning."""

    def __init__(
        self,
        agent: Agent,
        sampler: Sampler,
        config: TrainConfig,
        step: Variable,
        length: ScheduleLength,
        counts: VisitCounts,
    ) -> None:
        super().__init__(agent, sampler, config, step, length)
        self._counts = counts

    def _sample(self, sampler: Sampler, size: int) -> Batch:
        storage, discounts = sampler.storage, self._discounts()
        candidates = sampler.sample_rows(size * _CANDIDATES, None)[0].reshape(size, _CANDIDATES)
        by_grid = self._counts.novelty(storage.read(CELLS, candidates))
        # A grid in which most cells are new says little, and would drown the others.
        weights = 1 / (by_grid.mean((0, 1)) + 1e-6)
        weights = weights / weights.sum()

        first = _prefer_novel(candidates, (by_grid * weights).sum(-1), sampler.stream)
        batch = transformed_batch(sampler, first, self._transforms())
        rows, _ = follow_links(storage.next_rows, batch.index, len(discounts) - 1)
        novelty = (self._counts.novelty(storage.read(CELLS, rows)) * weights).sum(-1)
        # With a mean reward of 0, the end of an episode is neither feared nor sought.
        rewards = novelty - novelty[0].mean()
        return replace(batch, reward=discounted_sum(rewards, discounts, batch.steps))


def _prefer_novel(candidates: Tensor, novelty: Tensor, stream: RandomStream) -> Tensor:
    """Choose one of each row's candidates. Uniform sampling would miss the few novel ones."""
    odds = novelty**2
    odds = odds + odds.mean() / 2 + 1e-12
    # The largest odds over an exponential draw are a choice in proportion to the odds.
    chosen = (odds / -stream.uniform(candidates.shape).log()).argmax(1)
    return take_along_axis(candidates, chosen[:, None], 1)[:, 0]
