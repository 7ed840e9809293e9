"""Environments with goals, which tests share."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rl_toolkit as rl


def goal_spaces(goal, observation=None):
    return spaces.Dict(observation=observation or goal, achieved_goal=goal, desired_goal=goal)


class Track(gym.Env):
    """Moves one place on at each step, towards a goal that is too far away to reach.

    Each episode has places of its own, 100 apart, so a place tells its episode and its step.
    """

    observation_space, action_space = goal_spaces(spaces.Box(0, 1e7, (1,))), spaces.Discrete(2)
    distance = 50

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.place = 100 * int(self.np_random.integers(10**4))
        return self.observe(), {}

    def observe(self):
        place, goal = np.float32([self.place]), np.float32([self.start + self.distance])
        return {"observation": place, "achieved_goal": place.copy(), "desired_goal": goal}

    @staticmethod
    def length(place):
        return 3 + place // 100 % 5

    def step(self, action):
        self.place += 1
        obs, info = self.observe(), self.info()
        goals = obs["achieved_goal"], obs["desired_goal"], info
        truncated = self.place - self.start == self.length(self.place)
        return obs, float(self.compute_reward(*goals)), self.terminated(*goals), truncated, info

    def info(self):
        return {}

    def terminated(self, achieved, desired, info):
        return False

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(-1).astype(np.float32)


class EndingTrack(Track):
    """Ends at the goal. As in Gymnasium-Robotics' mazes, `compute_terminated` takes one goal."""

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)

    terminated = compute_terminated


class TollTrack(EndingTrack):
    """Pays a prize at the goal, and charges a toll at even places. `info` has both."""

    def info(self):
        toll = {} if self.place % 2 else {"toll": 0.25}
        return {"prize": np.array([self.place % 100, 0]), "name": "track"} | toll

    def compute_reward(self, achieved, desired, info):
        return (info["prize"][0] if (achieved == desired).all() else -1) - info.get("toll", 0)


class TensorTrack(rl.envs.TensorEnv):
    """`TollTrack` in tensor operations, with episodes of 5 steps."""

    observation_space, action_space = Track.observation_space, Track.action_space
    max_episode_steps = 5

    def start(self, n, random):
        return 100 * random.integers(10**4, (n,))

    def step(self, place, action, random):
        obs = self.observe(place + 1)
        goals = obs["achieved_goal"], obs["desired_goal"], self.info(place + 1)
        return place + 1, self.compute_reward(*goals), self.compute_terminated(*goals)

    def observe(self, place):
        place = place[:, None].astype("float32")
        return {
            "observation": place,
            "achieved_goal": place,
            "desired_goal": place // 100 * 100 + 50,
        }

    def info(self, place):
        return {"prize": place % 100, "toll": rl.where(place % 2 == 0, 0.25, 0.0)}

    def compute_reward(self, achieved, desired, info):
        return rl.where((achieved == desired).all(1), info["prize"], -1) - info["toll"]

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(1)


class BitFlip(gym.Env):
    """Flip bits until they match the goal. It ends on success, but has no `compute_terminated`."""

    def __init__(self, bits=10):
        self.observation_space = goal_spaces(spaces.MultiBinary(bits))
        self.action_space, self.bits = spaces.Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        state = self.state.copy()
        return {
            "observation": state,
            "achieved_goal": state.copy(),
            "desired_goal": self.goal.copy(),
        }

    def step(self, action):
        self.state[action] ^= 1
        self.time += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return (
            self.observe(),
            reward,
            reward == 0,
            self.time >= self.bits,
            {"is_success": reward == 0},
        )

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(-1).astype(np.float32)


class Reach(rl.envs.TensorEnv):
    """Steer a point to a small target in a cube, and stay there."""

    observation_space = goal_spaces(spaces.Box(-1, 1, (3,)))
    action_space, max_episode_steps = spaces.Box(-0.3, 0.3, (3,)), 12

    def start(self, n, random):
        return 2 * random.uniform((n, 3)) - 1, 2 * random.uniform((n, 3)) - 1

    def step(self, state, action, random):
        place, goal = (state[0] + action).clip(-1, 1), state[1]
        return (place, goal), self.compute_reward(place, goal, {}), False

    def observe(self, state):
        return {"observation": state[0], "achieved_goal": state[0], "desired_goal": state[1]}

    def info(self, state):
        return {"is_success": self.compute_reward(*state, {}) == 0}

    def compute_reward(self, achieved, desired, info):
        return rl.where(((achieved - desired) ** 2).sum(1) < 0.1**2, 0.0, -1.0)
