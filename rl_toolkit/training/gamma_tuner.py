"""Chooses `gamma` during a run, for the setting `auto_gamma`.

A short horizon learns fast, and a long one sees late consequences. So a run starts short, and tries
a longer horizon once its returns stop rising. Raising the discount during training is from
François-Lavet, Fonteneau and Ernst, "How to discount deep reinforcement learning", 2015.

An actor-critic's policy starts each trial from its first weights. A trained one would keep to what
suited the short horizon (Nikishin et al., "The primacy bias in deep reinforcement learning", 2022).
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rl_toolkit import nn
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseActorCritic
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.errors import logger
from rl_toolkit.evaluation.evaluate import ReturnSample
from rl_toolkit.recipes.horizon import EpisodeRewards, first_gamma, longer_gamma, team_gamma
from rl_toolkit.replay.writer import Writer
from rl_toolkit.runs.metrics import MetricsRow
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.schedules import ScheduleLength
from rl_toolkit.training.tuners import FEWEST_EPISODES, end_of_window, stored_episodes

GAMMA = "gamma"  # The name of the metric.
# These count windows, of which those with too few episodes are joined.
_PATIENCE, _TRIAL, _JUDGED = 3, 4, 2
_LATEST_TRIAL = 0.6  # As a share of the run.
_SMALL_GAIN = 0.05  # As a share of all that the run has gained.
_SELDOM = 0.05


class _Trial(NamedTuple):
    """A longer horizon on trial: the agent as it was, and the number of windows before."""

    before: Agent
    start: int


class GammaTuner:
    """Reads the returns of training episodes from replay, and changes the agent's `gamma`.

    Attributes:
        initial: The agent's `gamma` when the run began.
    """

    def __init__(self, learner: ReplayLearner, writer: Writer, length: ScheduleLength) -> None:
        self._learner, self._agent = learner, learner.agent
        self._writer, self._length = writer, length
        self.initial = self._chosen = self._agent.config.gamma
        # Any other value than the default is the user's own.
        self.due = learner.config.learning_starts if self.initial == DQNConfig.gamma else math.inf
        self._windows: list[ReturnSample] = []
        self._counted = 0  # Episodes that ended before this transition are in a window.
        self._since = 0  # The first window with the present `gamma`.
        self._trial: _Trial | None = None
        self._first_policy = _policy_of(self._agent).state_dict()

    def metrics(self) -> MetricsRow:
        return {GAMMA: self._agent.config.gamma}

    def adjust(self, step: int) -> bool:
        steps = int(self._length.steps)
        is_over = step > _LATEST_TRIAL * steps and self._windows and not self._trial
        if is_over or self._agent.config.gamma != self._chosen:
            self.due = math.inf  # No trial would have time to pay, or a callback has set `gamma`.
        else:
            self.due = end_of_window(step, steps)
            self._close_window()
        return False  # Compiled calls notice a new config by themselves.

    def _close_window(self) -> None:
        episodes, ends = stored_episodes(self._writer)
        is_new = ends >= self._counted
        if is_new.sum() < FEWEST_EPISODES:
            return
        self._windows.append(ReturnSample.of(episodes.returns()[is_new].tolist()))
        self._counted = self._writer.storage.stored.stop
        if len(self._windows) == 1:
            self._start(episodes)
        elif self._trial:
            self._judge(self._trial)
        elif self._has_stalled():
            self._try_longer(episodes, float(episodes.lengths[is_new].mean()))

    def _start(self, episodes: EpisodeRewards) -> None:
        her = self._learner.config.her
        gamma = team_gamma(episodes) if self._agent.spec.team else first_gamma(episodes, her)
        if gamma != self._chosen:
            self._set(gamma)
            longest = f"{episodes.lengths.max():,}"
            logger.warning("`gamma` is %g, to suit episodes of up to %s steps.", gamma, longest)
        if her:
            # The real returns stay flat while relabelled goals teach, which looks like a stall.
            self.due = math.inf

    def _has_stalled(self) -> bool:
        means = [x.mean for x in self._windows]
        earlier, recent = means[self._since : -_PATIENCE], means[-_PATIENCE:]
        gained = max(means) - means[0]
        return bool(earlier) and max(recent) - max(earlier) <= _SMALL_GAIN * gained

    def _try_longer(self, episodes: EpisodeRewards, length: float) -> None:
        gamma = longer_gamma(self._chosen, length)
        # Where discounting ranks episodes as their returns do, a longer horizon only adds noise.
        if gamma and episodes.misranked_share(self._chosen) > _SELDOM:
            self._trial = _Trial(self._agent.clone(), len(self._windows))
            self._set(gamma)
            for agent in self._agent, self._learner.target:
                _policy_of(agent).load_state_dict(self._first_policy)

    def _judge(self, trial: _Trial) -> None:
        """At the end of a trial, keep its `gamma`, or go back to the agent as it was before."""
        if len(self._windows) < trial.start + _TRIAL:
            return
        old, before = trial.before.config.gamma, self._windows[: trial.start]
        self._trial, self._since = None, trial.start
        if _pooled(self._windows[-_JUDGED:]).beats(_pooled(before[-_JUDGED:])):
            logger.warning("`gamma` is now %g, which did better than %g.", self._chosen, old)
            return
        self._set(old)
        self.due = math.inf
        for agent in self._agent, self._learner.target:
            agent.sync(trial.before)

    def _set(self, gamma: float) -> None:
        self._chosen = gamma
        for agent in self._agent, self._learner.target:
            set_gamma(agent, gamma)

    def state_dict(self) -> Document:
        trial = self._trial
        return {
            "initial": self.initial,
            "chosen": self._chosen,
            "current": self._agent.config.gamma,
            "due": None if self.due == math.inf else self.due,
            "windows": [list(x) for x in self._windows],
            "counted": self._counted,
            "since": self._since,
            "first_policy": self._first_policy,
            "trial": trial and [trial.before.state_dict(), trial.before.config.gamma, trial.start],
        }

    def load_state_dict(self, state: Document) -> None:
        self._set(state["current"])
        self.initial, self._chosen = state["initial"], state["chosen"]
        self.due = math.inf if state["due"] is None else state["due"]
        self._windows = list(itertools.starmap(ReturnSample, state["windows"]))
        self._counted, self._since = state["counted"], state["since"]
        self._first_policy = state["first_policy"]
        if state["trial"]:
            weights, gamma, start = state["trial"]
            self._trial = _Trial(self._agent.clone(), start)
            self._trial.before.load_state_dict(weights)
            set_gamma(self._trial.before, gamma)


def set_gamma(agent: Agent, gamma: float) -> None:
    if gamma != agent.config.gamma:
        agent.config = replace(agent.config, gamma=gamma)


def _policy_of(agent: Agent) -> nn.Module:
    """Return an actor-critic's policy network, or else a module without weights."""
    policy = getattr(agent.model, "policy", None) if isinstance(agent, BaseActorCritic) else None
    return policy if isinstance(policy, nn.Module) else nn.Identity()


def _pooled(samples: list[ReturnSample]) -> ReturnSample:
    means, variances, sizes = np.array(samples).T
    mean = np.average(means, weights=sizes)
    variance = np.average(variances + (means - mean) ** 2, weights=sizes)
    return ReturnSample(float(mean), float(variance), int(sizes.sum()))
