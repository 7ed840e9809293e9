"""Environments whose every outcome is known, so that any policy's return can be computed."""

import bisect
import functools
import itertools

import gymnasium as gym
import numpy as np


class Model(gym.Env):
    """A subclass gives `horizon`, the spaces, `starts`, `outcomes` and `observe`.

    `starts()` lists equally likely states. `outcomes(state, action)` yields (probability, next
    state, reward), with None for the state after the end. `legal(state)` is an optional mask.
    """

    legal = None

    def __init__(self):
        self._starts = list(self.starts())
        self._chances = functools.cache(self._cumulative)
        self._observe = functools.cache(self.observe)

    def _cumulative(self, state, action):
        outcomes = list(self.outcomes(state, action))
        return list(itertools.accumulate(p for p, _, _ in outcomes))[:-1], outcomes

    def _info(self):
        return {"action_mask": np.array(self.legal(self.state))} if self.legal else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self._starts[self.np_random.integers(len(self._starts))], 0
        return self._observe(self.state), self._info()

    def step(self, action):
        action, self.time = int(action), self.time + 1
        if self.legal and not self.legal(self.state)[action]:  # For agents that read no mask.
            action = self.legal(self.state).index(True)
        bounds, outcomes = self._chances(self.state, action)
        _, state, reward = outcomes[bisect.bisect(bounds, self.np_random.random())]
        self.state = self.state if state is None else state
        truncated = state is not None and self.time >= self.horizon
        return self._observe(self.state), float(reward), state is None, truncated, self._info()


class Solution:
    """Backward induction over all the states that can be reached."""

    def __init__(self, model):
        self.horizon, self.n = model.horizon, int(model.action_space.n)
        self.states = list(dict.fromkeys(model.starts()))
        number = {state: i for i, state in enumerate(self.states)} | {None: -1}
        self.starts, masks, edges = [number[x] for x in model.starts()], [], []
        for i, state in enumerate(self.states):
            masks.append(model.legal(state) if model.legal else [True] * self.n)
            for action in itertools.compress(range(self.n), masks[-1]):
                for p, following, reward in model.outcomes(state, action):
                    if following not in number:
                        number[following] = len(self.states)
                        self.states.append(following)
                    edges.append((i * self.n + action, number[following], p, reward))
        self.masks = np.array(masks)
        self._pair, self._next, self._p, self._reward = map(np.array, zip(*edges, strict=True))
        self.best, self.random = self._value(self._max), self._value(self._mean)

    def value_of(self, actions, epsilon=0):
        """The expected return of one action for each of `states`, or else of a random one."""
        rows = np.arange(len(self.states))
        return self._value(lambda q: (1 - epsilon) * q[rows, actions] + epsilon * self._mean(q))

    def _mean(self, q):
        return q.sum(1) / self.masks.sum(1)

    def _max(self, q):
        return np.where(self.masks, q, -np.inf).max(1)

    def _value(self, choose):
        value = np.zeros(len(self.states) + 1)
        for _ in range(self.horizon):
            gains = self._p * (self._reward + value[self._next])
            value[:-1] = choose(np.bincount(self._pair, gains, self.masks.size).reshape(-1, self.n))
        return value[self.starts].mean()


def box(*high):
    return gym.spaces.Box(0, np.array(high, np.float32))


def vector(*values):
    return np.array(values, np.float32)


def poisson(mean, most):
    """(count, probability), with the tail put on the last count."""
    chances = [np.exp(-mean)]
    for k in range(1, most):
        chances.append(chances[-1] * mean / k)
    return list(enumerate([*chances, 1 - sum(chances)]))
