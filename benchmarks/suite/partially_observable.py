"""Partially observable tasks, which need a recurrent agent."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def pole_without_velocities():
    env = gym.make("CartPole-v1")
    low, high = env.observation_space.low[::2], env.observation_space.high[::2]
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], spaces.Box(low, high))


class Cue(gym.Env):
    """Shows one of two cues, then noise for 30 steps, and then pays 1 for naming the cue.

    The way is walked whatever the agent does.
    """

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)
    delay = 30

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.look(), {}

    def look(self):
        shown = 2 * self.cue - 1 if self.time == 0 else 0
        return np.array([shown, self.time > self.delay, self.np_random.uniform(-1, 1)], "float32")

    def step(self, action):
        asked, self.time = self.time > self.delay, self.time + 1
        return self.look(), float(asked and action == self.cue), asked, False, {}
