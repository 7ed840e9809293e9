"""Goals that are set anew in each episode, in the form of Gymnasium-Robotics."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class GoalTask(gym.Env):
    """A subclass gives `horizon`, `action_space`, the space of its `states`, and `moved`."""

    def __init__(self):
        self.observation_space = spaces.Dict(achieved_goal=self.states, desired_goal=self.states)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal, self.time = self.random_state(), self.random_state(), 0
        return {"achieved_goal": self.state, "desired_goal": self.goal}, {}

    def step(self, action):
        self.state, self.time = self.moved(self.state, action), self.time + 1
        goals = self.state, self.goal, {}
        reached = bool(self.compute_terminated(*goals))
        obs = {"achieved_goal": self.state, "desired_goal": self.goal}
        info = {"is_success": reached}
        return obs, self.compute_reward(*goals), reached, self.time == self.horizon, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


class Bits(GoalTask):
    """Flip one bit at a time, as in Andrychowicz et al., "Hindsight experience replay", 2017."""

    def __init__(self, size=15):
        self.horizon, self.states = size, spaces.MultiBinary(size)
        self.action_space = spaces.Discrete(size)
        super().__init__()

    def random_state(self):
        return self.np_random.integers(2, size=self.horizon, dtype=np.int8)

    def moved(self, state, action):
        return state ^ (np.arange(self.horizon) == action)


def first_wrong_bit(env, _):
    return (env.state != env.goal).argmax()


class Crane(GoalTask):
    """Bring a hook to a place in a hall of 20 by 20 by 20 cells. Units are millimetres."""

    horizon, states, action_space = 60, spaces.Box(0, 9500, (3,)), spaces.Discrete(6)

    def random_state(self):
        return np.float32(500 * self.np_random.integers(20, size=3))

    def moved(self, state, action):
        step = (np.arange(3) == action // 2) * (500 if action % 2 else -500)
        return np.float32(np.clip(state + step, 0, 9500))


def along_an_axis(env, _):
    axis = (env.state != env.goal).argmax()
    return 2 * axis + (env.goal[axis] > env.state[axis])
