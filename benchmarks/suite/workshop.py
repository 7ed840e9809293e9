"""A task with mixed actions, whose optimum is known."""

import functools

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from suite.scoring import Played

CHANGE_COST = 30


def gains(job):
    """What each of four tools earns at its best speed, shape (..., 4)."""
    size, hardness = np.moveaxis(job, -1, 0) / np.reshape([50, 900], (2, *[1] * (job.ndim - 1)))
    return 100 * np.stack([size, 1 - size, 1.3 * hardness * size, 0.9 - hardness / 2], -1)


def best_speeds(job, tool):
    """The spindle speed and the feed that suit a tool. They differ much from tool to tool."""
    size, hardness = job / [50, 900]
    spindle = (0.15 + 0.2 * size, 0.9 - 0.3 * hardness, 0.5, 0.2 + 0.6 * size * hardness)[tool]
    return np.array([6000 * spindle, 0.2 + 0.6 * abs(tool / 3 - hardness)])


class Workshop(gym.Env):
    """For each of 20 jobs, choose a tool and two speeds. Changing the tool has a cost."""

    observation_space = spaces.Dict(
        job=spaces.Box(0, np.float32([50, 900])), tool=spaces.Discrete(4)
    )
    action_space = spaces.Dict(tool=spaces.Discrete(4), speeds=spaces.Box(0, np.float32([6000, 1])))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tool, self.time = 0, 0
        return self._next_job(), {}

    def _next_job(self):
        self.job = self.np_random.uniform(0, [50, 900]).astype(np.float32)
        return {"job": self.job, "tool": self.tool}

    def step(self, action):
        tool = int(action["tool"])
        miss = (action["speeds"] - best_speeds(self.job, tool)) / [6000, 1]
        reward = gains(self.job)[tool] * np.exp(-8 * miss @ miss) - CHANGE_COST * (
            tool != self.tool
        )
        self.tool, self.time = tool, self.time + 1
        return self._next_job(), float(reward), False, self.time >= 20, {}


@functools.cache
def value_of_tools(jobs_left):
    """The optimal return by the tool in hand, by backward induction over a fine grid of jobs."""
    if not jobs_left:
        return np.zeros(4)
    grid = (np.stack(np.meshgrid(*[np.arange(200) + 0.5] * 2), -1) / 200 * [50, 900]).reshape(-1, 2)
    totals = gains(grid) + value_of_tools(jobs_left - 1)
    return (totals[:, None] - CHANGE_COST * (1 - np.eye(4))).max(2).mean(0)


def optimum(env, obs):
    costs = CHANGE_COST * (np.arange(4) != obs["tool"])
    tool = np.argmax(gains(obs["job"]) - costs + value_of_tools(19 - env.time))
    return {"tool": tool, "speeds": best_speeds(obs["job"], tool)}


WORKSHOP = Played(Workshop, best=optimum)
