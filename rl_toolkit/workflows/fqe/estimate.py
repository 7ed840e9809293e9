"""`estimate`, which fits a policy's values several times, and summarises the fits."""

from dataclasses import dataclass

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseActorCritic
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.datasets.conversion import convert_to_spaces
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.errors import InputError, expect_instance, format_number, logger
from rl_toolkit.evaluation.policies import with_spaces
from rl_toolkit.optim import AdamW
from rl_toolkit.program.ir import FLOAT32, Array
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.samplers import UniformSampler
from rl_toolkit.replay.storage import Storage
from rl_toolkit.settings import as_seed, parse_number
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.loop import LoopHooks, training_loop
from rl_toolkit.training.schedules import ScheduleLength, start_lr_decay
from rl_toolkit.training.step_state import StepCounter
from rl_toolkit.workflows.fqe.continuous import ContinuousProblem
from rl_toolkit.workflows.fqe.discrete import DiscreteProblem
from rl_toolkit.workflows.fqe.problem import Problem

UPDATES = 10_000
_FITS, _T_975 = 5, 2.776  # Student's t for one degree of freedom fewer than the fits.
_SYNCS = 500  # Target updates per fit. Each carries values at least one step further back.
_NOTABLE = 0.05
_SEQUENCE_LENGTH, _BURN_IN = 16, 16


@dataclass(frozen=True)
class Estimate:
    """The result of off-policy evaluation with `estimate`.

    Attributes:
        mean: The estimated discounted return from the states where the dataset's episodes begin.
        ci: A 95% interval for the randomness of the data and the fit, which does not cover bias.
        gamma: The discount of the return.
        uncovered: The fraction of steps where the agent chooses an action that the data hardly has.
    """

    mean: float
    ci: tuple[float, float]
    gamma: float
    uncovered: float

    def __str__(self) -> str:
        low, high = map(format_number, self.ci)
        return (
            f"estimated discounted return {format_number(self.mean)} (95% interval {low} to "
            f"{high}) with gamma {self.gamma:g}, from the data alone"
        )


def estimate(
    agent: Agent, data: Dataset | PathLike, seed: int = 0, *, updates: int = UPDATES
) -> Estimate:
    """Return an `Estimate` of the greedy policy's value from data alone (off-policy evaluation).

    This runs fitted Q evaluation (FQE) five times, each with randomly weighted steps, and leaves
    the agent unchanged. It warns if the agent chooses actions that the data does not cover.

    Args:
        agent: The agent whose policy is evaluated.
        data: A `Dataset`, or its file.
        seed: The seed of the fits.
        updates: The number of updates in each fit.
    """
    expect_instance("agent", agent, Agent)
    updates = parse_number("updates", updates, int, 1)
    generator, episodes = np.random.default_rng(as_seed(seed)), episodes_of(data)
    agent = agent if agent.spec.spaces else with_spaces(agent, episodes.spaces)
    assert agent.spec.spaces
    episodes = convert_to_spaces(episodes, agent.spec.spaces, agent.spec.table_schema)
    if agent.spec.masked and episodes.masks is None:
        raise InputError("This agent was trained with action masks, but the data has none.")
    problem = (ContinuousProblem if isinstance(agent, BaseActorCritic) else DiscreteProblem)(
        agent, episodes
    )
    starts = episodes.before[episodes.first_steps]
    means, values = [], []
    for _ in range(_FITS):
        critic = problem.new_critic(int(generator.integers(2**63)))
        _fit(critic, problem, generator.exponential(problem.weights), updates)
        each = problem.values(critic, starts)
        means.append(each.mean(dtype=float))
        values.append(np.average(each, weights=generator.exponential(size=len(each))))
    # A fit that has diverged widens the interval, but does not move the estimate.
    mean, half = float(np.median(means)), _T_975 * float(np.std(values, ddof=1))

    if (uncovered := problem.uncovered()) > _NOTABLE:
        logger.warning(
            "In %.0f%% of the dataset's steps, the agent chooses an action that the data does not "
            "cover. Its value there is a guess, so the estimate may be far outside its interval.",
            100 * uncovered,
        )
    return Estimate(mean, (mean - half, mean + half), agent.config.gamma, uncovered)


class _WeightedSampler(UniformSampler):
    """Samples uniformly, and gives each row a fixed weight in the loss."""

    def __init__(self, storage: Storage, seed: int, weights: Array) -> None:
        super().__init__(storage, RandomStream(seed))
        self._weights = Variable(weights, FLOAT32)

    def sample_rows(self, size: int, beta: Tensor | None) -> tuple[Tensor, Tensor]:
        rows, _ = super().sample_rows(size, beta)
        return rows, take_rows(self._weights, rows)


def _fit(critic: Agent, problem: Problem, weights: Array, updates: int) -> None:
    # A slower fit blurs the states that the data seldom visits. In a faster one, or without decay,
    # the values of actions that were seldom taken feed on themselves.
    critic.optimizer = AdamW(1e-3, weight_decay=0.03)
    sampler = _WeightedSampler(problem.storage, int(critic.stream.numpy()[0] % 2**62), weights)
    config = TrainConfig(
        batch_size=16 if is_recurrent(critic.model) else 128,
        n_steps=problem.n_steps,
        cut_traces=True,
        sequence_length=_SEQUENCE_LENGTH,
        burn_in=_BURN_IN,
        learning_starts=0,
        train_freq=1,
        target_update_interval=max(1, updates // _SYNCS),
    )
    counter = StepCounter()
    learner = ReplayLearner(critic, sampler, config, counter.count, ScheduleLength(updates))
    start_lr_decay(critic.optimizer, 0.0, updates)
    loop = training_loop(counter, None, learner, LoopHooks([], [], [], None))
    counter.pause_at(updates)
    while not loop.run():
        pass
