"""A task makes its environment, and scores a function from (observation, mask) to an action."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from suite.model import Solution


@dataclass
class Solved:
    """Scored exactly. The optimum sees the clock, so an agent may be unable to reach 1."""

    make: Callable
    steps: int = 100_000
    explore: bool = False

    @functools.cached_property
    def solution(self):
        return Solution(self.make())

    def actions(self, act):
        model, actions = self.make(), []
        for state, mask in zip(self.solution.states, self.solution.masks, strict=True):
            action = int(act(model.observe(state), mask if model.legal else None))
            actions.append(action if mask[action] else mask.argmax())
        return actions

    def score(self, act):
        solution = self.solution
        value = solution.value_of(self.actions(act))
        return (value - solution.random) / (solution.best - solution.random)


@dataclass
class Played:
    """Scored on fixed seeds. `best` is a return, or a rule from (environment, obs) to an action."""

    make: Callable
    best: float | Callable
    steps: int = 100_000
    episodes: int = 100
    explore: bool = False

    def mean_return(self, rule):
        env, total = self.make(), 0.0
        env.action_space.seed(0)
        for seed in range(10**6, 10**6 + self.episodes):
            obs, done = env.reset(seed=seed)[0], False
            while not done:
                obs, reward, terminated, truncated, _ = env.step(rule(env, obs))
                total, done = total + reward, terminated or truncated
        return total / self.episodes

    @functools.cached_property
    def ends(self):
        best = self.mean_return(self.best) if callable(self.best) else self.best
        return self.mean_return(lambda env, _: env.action_space.sample()), best

    def score(self, act):
        random, best = self.ends
        return (self.mean_return(lambda _, obs: act(obs, None)) - random) / (best - random)
