"""Tasks for teams, as PettingZoo parallel environments. Each has a `rule` that plays it well."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])


class Team(ParallelEnv):
    """Subclasses define `begin`, `look`, and `play`, which gives the rewards and who is done."""

    metadata: ClassVar = {"name": "team"}
    length, render_mode = 1, None

    def reset(self, seed=None, options=None):
        self.random, self.time = np.random.default_rng(seed), 0
        self.agents = list(self.possible_agents)
        self.begin()
        return {x: self.look(x) for x in self.agents}, {x: {} for x in self.agents}

    def step(self, actions):
        (rewards, finished), self.time = self.play(actions), self.time + 1
        terminated = {x: x in finished for x in actions}
        truncated = {x: self.time >= self.length and x not in finished for x in actions}
        self.agents = [x for x in actions if not (terminated[x] or truncated[x])]
        obs, infos = {x: self.look(x) for x in actions}, {x: {} for x in actions}
        return obs, rewards, terminated, truncated, infos


class Channels(Team):
    """Five players see the same blocked channel, and should each take another free one."""

    possible_agents = tuple(range(5))

    def observation_space(self, agent):
        return spaces.Discrete(6)

    action_space = observation_space

    def begin(self):
        self.blocked = self.random.integers(6)

    def look(self, agent):
        return self.blocked

    def play(self, actions):
        return dict.fromkeys(actions, len(set(actions.values()) - {self.blocked})), actions

    @staticmethod
    def rule(obs, masks):
        return {x: (blocked + 1 + x) % 6 for x, blocked in obs.items()}


class Signal(Team):
    """A speaker sees one of three doors, and must invent the words that lead a listener to it."""

    possible_agents, length = ("speaker", "listener"), 2

    def observation_space(self, agent):
        return spaces.Discrete(3) if agent == "speaker" else spaces.Discrete(5, start=-1)

    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "speaker" else 3)

    def begin(self):
        self.door, self.word = self.random.integers(3), -1

    def look(self, agent):
        return self.door if agent == "speaker" else self.word

    def play(self, actions):
        self.word, is_right = actions["speaker"], self.time and actions["listener"] == self.door
        return dict.fromkeys(actions, float(is_right)), actions if self.time else ()

    @staticmethod
    def rule(obs, masks):
        return {"speaker": obs["speaker"], "listener": max(obs["listener"], 0)}


class Walkers(Team):
    """Players on a grid of 6 by 6 cells. Each sees itself, then the others, then the `places`."""

    length, n_places = 20, 2

    def observation_space(self, agent):
        return spaces.Box(0, 5, (2 * len(self.possible_agents) + 2 * self.n_places,))

    def action_space(self, agent):
        return spaces.Discrete(len(MOVES))

    def begin(self):
        n = len(self.possible_agents)
        cells = np.stack(np.divmod(self.random.choice(36, n + self.n_places, replace=False), 6), 1)
        self.cells, self.places = cells[:n], cells[n:]

    def look(self, agent):
        return np.concatenate([np.roll(self.cells, -agent, 0), self.places], None, dtype="float32")

    def walk(self, actions):
        """Move, and return which players are on which places, shape (players, places)."""
        for agent, action in actions.items():
            self.cells[agent] = (self.cells[agent] + MOVES[action]).clip(0, 5)
        return (self.cells[:, None] == self.places).all(2)

    @classmethod
    def towards(cls, obs, place):
        return abs(obs[:2] + MOVES - obs[-2 * cls.n_places :].reshape(-1, 2)[place]).sum(1).argmin()


class Gate(Walkers):
    """Player 1 is paid at the treasure, but only while player 0, who is not, holds the switch."""

    possible_agents = 0, 1

    def play(self, actions):
        is_open = self.walk(actions).diagonal().all()
        return {0: 0.0, 1: float(is_open)}, actions if is_open else ()

    @classmethod
    def rule(cls, obs, masks):
        return {x: cls.towards(own, x) for x, own in obs.items()}


class Exits(Walkers):
    """Three players each pay 1 for a step, and leave at the exit."""

    possible_agents, n_places = (0, 1, 2), 1

    def play(self, actions):
        return dict.fromkeys(actions, -1.0), self.walk(actions)[:, 0].nonzero()[0].tolist()

    @classmethod
    def rule(cls, obs, masks):
        return {x: cls.towards(own, 0) for x, own in obs.items()}
