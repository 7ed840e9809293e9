"""Small environments and agents that several test files use."""

import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.cli.main import main

COMMAND = [sys.executable, "-P", "-m", "rl_toolkit"]
PRESETS = ["dqn", "c51", "qrdqn", "iqn", "mdqn", "rainbow", "pqn"]
QUICK = {
    "learning_starts": 50,
    "batch_size": 16,
    "buffer_size": 400,
    "eval_every": 0,
    "train_freq": 4,
}


class Counting(gym.Env):
    """Observes how many steps it has taken, in one array that it changes in place."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0, truncates=False):
        self.length, self.reward, self.truncates = length, reward, truncates
        self.state, self.actions = np.zeros(1, "float32"), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = 0
        return self.state, {}

    def step(self, action):
        self.actions.append(action)
        self.state += 1
        ended = self.state[0] >= self.length
        return self.state, self.reward, ended and not self.truncates, ended and self.truncates, {}


class Walk(gym.Env):
    """Pays `pay` for each of its `length` steps. Subclasses change what it shows and tells."""

    observation_space, action_space = spaces.Box(-99, 99, (3,)), spaces.Discrete(2)
    pay, length = 1.0, 5

    def look(self):
        return np.full(3, self.t, "float32")

    def notes(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def step(self, action):
        self.t += 1
        return self.look(), self.pay, self.t >= self.length, False, self.notes()


class Sampled(gym.Env):
    """Any pair of spaces, with random observations."""

    def __init__(self, observations, actions=None):
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(2)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        return self.observation_space.sample(), 1.0, False, len(self.actions) % 5 == 0, {}


class Masked(gym.Env):
    """In state s, action s % 3 is illegal. Episodes are truncated after four steps."""

    action_space = spaces.Discrete(3)

    def __init__(self, source="info"):
        self.source, self.state = source, 0
        self.observation_space = spaces.Discrete(5)
        if source == "obs":
            self.observation_space = spaces.Dict(
                state=spaces.Discrete(5), action_mask=spaces.MultiBinary(3)
            )
        if source == "method":
            self.action_masks = self.mask

    def mask(self):
        return (np.arange(3) != self.state % 3).astype("int8")

    def observe(self):
        obs = (
            {"state": self.state, "action_mask": self.mask()}
            if self.source == "obs"
            else self.state
        )
        return obs, {"action_mask": self.mask()} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.observe()

    def step(self, action):
        assert self.mask()[action]
        self.state += 1
        obs, info = self.observe()
        return obs, float(action), False, self.state == 4, info


class Mixed(gym.Env):
    """An image, a vector and a mask, so that every setting has something to act on."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (3, 3, 2), "uint8"), vector=spaces.Box(0, 1, (2,))
    )
    action_space = spaces.Discrete(3)

    def look(self):
        image = self.np_random.integers(256, size=(3, 3, 2), dtype="uint8")
        obs = {"image": image, "vector": self.np_random.random(2, "float32")}
        return obs, {"action_mask": np.arange(3) != self.np_random.integers(3)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look()

    def step(self, action):
        obs, info = self.look()
        return obs, float(action), bool(self.np_random.random() < 0.2), False, info


gym.register("Mixed-v0", Mixed)


class Fixed(nn.Module):
    """The same outputs for every observation."""

    def __init__(self, outputs):
        self.outputs = nn.Parameter(outputs, "float32")

    def forward(self, x):
        return self.outputs.broadcast_to((len(x), *self.outputs.shape))


class Recalling(nn.Module):
    """A recurrent model of one's own, whose first state is not zeros."""

    def __init__(self, inputs, n_actions):
        self.cell, self.out = nn.LSTMCell(inputs, 4), nn.Linear(4, n_actions)

    def initial_state(self, n):
        return {"cells": (rl.ones((n, 4)), rl.zeros((n, 4))), "time": rl.zeros(n, int)}

    def forward(self, x, state):
        cells, time = self.cell(x, state["cells"]), state["time"] + 1
        return self.out(cells[0]) / time[:, None], {"time": time, "cells": cells}


def quick_trainer(env, steps=200, agent=None, seed=0, options=None, **settings):
    agent = agent or DQNAgent.for_env(env, DQNConfig(net_arch=(8,)), seed=0)
    return rl.Trainer(agent, env, steps, seed, rl.TrainConfig(**QUICK | settings), **options or {})


def trained(*arguments, **settings):
    trainer = quick_trainer(*arguments, **settings)
    trainer.run()
    return trainer


def small_recipe(env="CartPole-v1", algo="dqn", **settings):
    quick = QUICK
    if algo == "pqn":  # It has no replay, so those settings would get a notice.
        quick = {k: v for k, v in QUICK.items() if k not in ("buffer_size", "learning_starts")}
        quick |= {"n_envs": 4, "train_freq": 64}
    return rl.Recipe(env, **{"algo": algo, "steps": 600, "net_arch": [8], **quick} | settings)


def random_batch(seed=0, size=16, features=4):
    generator = np.random.default_rng(seed)
    obs, next_obs = generator.normal(size=(2, size, features)).astype("float32")
    action, terminated = generator.integers(2, size=(2, size))
    return rl.Batch(obs, action, generator.normal(size=size), next_obs, terminated.astype(bool))


def assert_same_state(first, second):
    np.testing.assert_equal(first.state_dict(), second.state_dict())


def call(capsys, *arguments):
    """What a command that succeeds prints with --json."""
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def outside(*arguments):
    """Runs a command in a new process, which has imported nothing."""
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
