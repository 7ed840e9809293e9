"""Small tasks for teams. The tests and the benchmarks share them."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

ParallelEnv = pytest.importorskip("pettingzoo").ParallelEnv


class Parallel(ParallelEnv):
    """Plays `length` steps. Subclasses change what players see, what they earn, and who plays."""

    metadata: ClassVar = {"name": "parallel"}
    possible_agents, length, render_mode = ("a", "b"), 1, None

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def look(self, agent):
        return np.array([self.t], "float32")

    def notes(self, agent):
        return {}

    def pay(self, agent, actions):
        return 0.0

    def playing(self):
        return list(self.possible_agents) if self.t < self.length else []

    def is_cut_off(self, agent):
        return False

    def begin(self):
        pass

    def reset(self, seed=None, options=None):
        self.random, self.t = np.random.default_rng(seed), 0
        self.agents = self.playing()
        self.begin()
        return {x: self.look(x) for x in self.agents}, {x: self.notes(x) for x in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(x).contains(action) for x, action in actions.items())
        rewards = {x: self.pay(x, actions) for x in actions}
        self.t += 1
        self.agents = self.playing()
        seen = list(dict.fromkeys([*actions, *self.agents]))
        truncated = {x: x not in self.agents and self.is_cut_off(x) for x in seen}
        terminated = {x: x not in self.agents and not truncated[x] for x in seen}
        obs, infos = ({x: read(x) for x in seen} for read in (self.look, self.notes))
        return obs, dict.fromkeys(seen, 0.0) | rewards, terminated, truncated, infos


class Apart(Parallel):
    """Both players see the same, and get 1 only if they act differently."""

    def pay(self, agent, actions):
        return float(actions["a"] != actions["b"])


class Gift(Parallel):
    """Action 1 costs its player 1, and gives the other 3."""

    def pay(self, agent, actions):
        return 3.0 * actions["b" if agent == "a" else "a"] - actions[agent]


class Shifts(Parallel):
    """Each step pays each player 1. Player a works steps 0 and 1, and b steps 1 to 3."""

    def __init__(self, cut_off=False):
        self.cut_off = cut_off

    def playing(self):
        return ["a"] * (self.t < 2) + ["b"] * (1 <= self.t < 4)

    def look(self, agent):
        # A player who is cut off is back at its start, so its value has no end.
        return np.array([self.t % 2 if self.is_cut_off(agent) else self.t], "float32")

    def is_cut_off(self, agent):
        return self.cut_off and agent == "a"

    def pay(self, agent, actions):
        return 1.0


class Unlike(Parallel):
    """Each player earns 1 for naming what it sees. Their spaces have nothing in common."""

    possible_agents = "vector", "label", "board"

    def observation_space(self, agent):
        board = spaces.Dict(cells=spaces.Box(0, 1, (2, 5, 5)))
        vector = spaces.Box(1000, 1001, (2,))
        return {"vector": vector, "label": spaces.Discrete(3, start=5), "board": board}[agent]

    def action_space(self, agent):
        several = spaces.MultiDiscrete([2, 2])
        return {"vector": spaces.Discrete(2), "label": spaces.Discrete(3, start=5)}.get(
            agent, several
        )

    def begin(self):
        self.answers = {"vector": self.random.integers(2), "label": self.random.integers(5, 8)}
        self.answers["board"] = self.random.integers(2, size=2)

    def look(self, agent):
        answer = self.answers[agent]
        if agent == "board":
            return {"cells": np.ones((2, 5, 5), "float32") * answer[:, None, None]}
        return answer if agent == "label" else np.full(2, 1000 + answer, "float32")

    def pay(self, agent, actions):
        return float(np.array_equal(actions[agent], self.answers[agent]))


class Masked(Parallel):
    """A higher action pays more. Each player has one illegal action, told in `where`."""

    length = 3

    def __init__(self, where="info"):
        self.where = where

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observation_space(self, agent):
        box = super().observation_space(agent)
        masked = spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3))
        return masked if self.where == "obs" else box

    def mask(self, agent):
        return (np.arange(3) != (self.t + (agent == "b")) % 3).astype("int8")

    def look(self, agent):
        time = super().look(agent)
        return (
            {"observation": time, "action_mask": self.mask(agent)} if self.where == "obs" else time
        )

    def notes(self, agent):
        return {"action_mask": self.mask(agent)} if self.where == "info" else {}

    def pay(self, agent, actions):
        assert self.mask(agent)[actions[agent]]
        return float(actions[agent])


class Cues(Parallel):
    """Each player sees its own cue at the start, and earns 1 for repeating it two steps later."""

    length = 3

    def begin(self):
        self.cues = {x: self.random.integers(2) for x in self.agents}

    def look(self, agent):
        return np.array([self.t + 1 if self.t else -self.cues[agent]], "float32")

    def pay(self, agent, actions):
        return float(self.t == 2 and actions[agent] == self.cues[agent])


class Listed(gym.Env):
    """A Gymnasium environment of two players, who each earn 1 for naming what they see."""

    observation_space = spaces.Tuple([spaces.Discrete(2)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = tuple(self.np_random.integers(2, size=2).tolist())
        return self.obs, {}

    def step(self, action):
        rewards = [float(x == y) for x, y in zip(action, self.obs, strict=True)]
        return self.obs, rewards, True, False, {"is_success": all(rewards)}
