"""Tasks whose consequences come much later than 100 steps, or whose episodes are much shorter."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from suite.model import Model, box, vector


class Pension(Model):
    """Each month, spend or save. Savings are paid out threefold, but only after 300 months."""

    horizon, observation_space, action_space = 301, box(300, 30), spaces.Discrete(2)

    def starts(self):
        return [(0, 0)]

    def outcomes(self, state, action):
        month, saved = state
        if month == 300:
            yield 1, None, 3 * saved
        else:
            saves = action and month < 30
            yield 1, (month + 1, saved + saves), (month < 30) - saves

    def observe(self, state):
        return vector(*state)


class Orchard(Model):
    """Cut a tree for firewood, or let it grow for 250 days and sell it as timber. Then replant."""

    horizon, observation_space, action_space = 800, box(250, 1), spaces.Discrete(2)

    def starts(self):
        return [(0, 0)]

    def outcomes(self, state, action):
        age, kind = state
        kind = kind if age else action
        if age < (250 if kind else 10):
            yield 1, (age + 1, kind), 0
        else:
            yield 1, (0, 0), 90 if kind else 1.5

    def observe(self, state):
        return vector(*state)


class Docking(gym.Env):
    """Steer a heavy boat close to a buoy. Each step costs the distance, and time is up after 25."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (6,)), spaces.Discrete(5)
    THRUST = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.buoy = self.np_random.uniform(-1, 1, (2, 2))
        self.velocity, self.time = np.zeros(2), 0
        return vector(*self.at, *self.velocity, *self.buoy), {}

    def step(self, action):
        self.velocity = 0.75 * self.velocity + 0.05 * self.THRUST[action]
        self.at, self.time = self.at + self.velocity, self.time + 1
        obs = vector(*self.at, *self.velocity, *self.buoy)
        return obs, -float(np.linalg.norm(self.at - self.buoy)), False, self.time == 25, {}


def to_the_buoy(env, _):
    """Choose the thrust after which the boat would drift closest to the buoy."""
    ends = env.at + 2.5 * (0.75 * env.velocity + 0.05 * env.THRUST)
    return np.linalg.norm(ends - env.buoy, axis=1).argmin()
