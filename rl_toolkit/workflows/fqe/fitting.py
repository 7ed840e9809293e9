"""Fitted Q evaluation (FQE; Le, Voloshin and Yue, 2019), with cross-fitting."""

from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.optim import AdamW
from rl_toolkit.program.ir import FLOAT32, Array
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.samplers import UniformSampler
from rl_toolkit.replay.storage import Storage
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.loop import LoopHooks, training_loop
from rl_toolkit.training.schedules import ScheduleLength, start_lr_decay
from rl_toolkit.training.step_state import StepCounter
from rl_toolkit.workflows.fqe.decisions import Decisions, Objective
from rl_toolkit.workflows.fqe.problem import Problem

_FOLDS = 4
_SYNCS = 500  # Target updates per fit. Each carries values at least one step further back.
_MAX_GAMMA = 0.995  # A fit cannot look further ahead. The correction adds the rest exactly.
_SEQUENCE_LENGTH, _BURN_IN = 16, 16


class Values(NamedTuple):
    """A policy's fitted values.

    Attributes:
        v: The value of each state, by a critic that has not learned from that state's cluster.
        q: The value of each decision, likewise.
        mean_v: The value of each state, as the mean of all critics.
    """

    v: Array
    q: Array
    mean_v: Array


def fit_values(
    problem: Problem, decisions: Decisions, objective: Objective, updates: int, seed: int
) -> Values:
    """Fit a critic for each fold of the data, on the other folds."""
    gamma = objective.gamma
    if not objective.is_timed:
        gamma = min(gamma, _MAX_GAMMA, 1 - 1 / (objective.horizon or np.inf))
    generator, fits = np.random.default_rng(seed), []
    fold = generator.permutation(decisions.cluster[-1] + 1)[decisions.cluster] % _FOLDS
    fold_of_step = fold[decisions.state[: len(problem.fit_weights)]]
    for k in range(_FOLDS):
        critic = problem.new_critic(gamma, int(generator.integers(2**63)))
        _fit(critic, problem, problem.fit_weights * (fold_of_step != k), updates)
        fits.append(problem.values(critic))
    v, q = map(np.array, zip(*fits, strict=True))
    offsets = v.mean(1, keepdims=True) - v.mean()  # These would only add noise.
    v, q = v - offsets, q - offsets
    own_v, own_q = v[fold, np.arange(len(fold))], q[fold[decisions.state], np.arange(q.shape[1])]
    return Values(own_v, own_q, v.mean(0))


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
