"""Small environments with continuous, mixed and nested actions."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from helpers import Mixed, Sampled

import rl_toolkit as rl
from rl_toolkit import nn

SMALL = {"net_arch": [16], "batch_size": 16, "learning_starts": 40, "eval_every": 0}
MIXED = spaces.Dict(tool=spaces.Discrete(3, start=-1), speed=spaces.Box(0, 500, (2,)))
ACTION_SPACES = {
    "vector": spaces.Box(np.float32([-0.1, 3]), np.float32([0.7, 3])),
    "scalar": spaces.Box(-2, 2, ()),
    "matrix": spaces.Box(1e9, 1e9 + 1, (2, 2), np.float64),
    "half": spaces.Box(-0.3, 0.1, (3,), np.float16),
    "mixed": MIXED,
    "nested": spaces.Tuple(
        [spaces.MultiDiscrete([7, 6]), spaces.Dict(a=spaces.Box(0, 1, ()), b=spaces.MultiBinary(2))]
    ),
    "discrete tuple": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=5)]),
    "discrete dict": spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Box(-1, 1, (1,), np.int32)),
}


def sampled(actions):
    return Sampled(spaces.Box(-1, 1, (3,)), actions)


class Aim(gym.Env):
    """One step, whose best action is the observation in the units of the action space."""

    observation_space = spaces.Box(-0.8, 0.8, (1,))

    def __init__(self, centre=0.0, radius=1.0, pay=1.0):
        self.centre, self.radius, self.pay = centre, radius, pay
        self.action_space = spaces.Box(centre - radius, centre + radius, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-0.8, 0.8, 1).astype("f")
        return self.goal, {}

    def step(self, action):
        miss = (action[0] - self.centre) / self.radius - self.goal[0]
        return self.goal, self.pay * (1 - miss**2), True, False, {}


class Tools(gym.Env):
    """One step. The better tool depends on the observation, and the best speed on the tool."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Dict(tool=spaces.Discrete(2), speed=spaces.Box(0, 100, (1,)))

    def __init__(self, masked=False):
        self.info = {"action_mask": np.array([1, 0], np.int8)} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.job = self.np_random.uniform(-1, 1, 1).astype("f")
        return self.job, self.info

    def step(self, action):
        tool, speed = action["tool"], action["speed"][0]
        assert not (self.info and tool)
        reward = (tool == (self.job[0] > 0)) - ((speed - (20, 80)[tool]) / 30) ** 2
        return self.job, reward, True, False, self.info


class MixedActions(Mixed):
    """An image, a vector and a mask, with a continuous part beside the masked choice."""

    action_space = spaces.Tuple([Mixed.action_space, spaces.Box(0, 1, (1,))])

    def step(self, action):
        return super().step(action[0] + action[1][0])


class TensorTools(rl.envs.TensorEnv):
    observation_space, action_space, max_episode_steps = spaces.Box(-1, 1, (1,)), MIXED, 4

    def start(self, n, random):
        return random.uniform((n, 1))

    def step(self, state, action, random):
        return random.uniform(state.shape), action["tool"] + action["speed"].sum(1) / 1e3, False

    def observe(self, state):
        return state


class OwnCritic(nn.Module):
    def __init__(self, width):
        self.layers = nn.Sequential(nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, x, action):
        return self.layers(rl.concatenate([x, action], 1))


class OwnModel(nn.Module):
    def __init__(self, shape, size):
        self.policy = nn.Linear(shape[0], size)
        self.critics = [OwnCritic(shape[0] + size)]
