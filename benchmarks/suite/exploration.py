"""Rewards that random actions do not find. Most have a cost or a small reward that tempts."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from suite.mazes import moved
from suite.model import Model, box, vector


class DeepSea(Model):
    """Dive for `size` steps. Only going right at each of them, at a small cost, finds the treasure.

    Which action goes right differs from cell to cell. With `stochastic`, going right may fail, and
    both bottom corners pay noise. The task is from Osband et al., "Behaviour suite for
    reinforcement learning", 2020.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, size=20, stochastic=False):
        self.horizon, self.stochastic = size, stochastic
        self.observation_space = spaces.Box(0, 1, (size, size))
        self.right = np.random.default_rng(size).integers(2, size=(size, size))
        super().__init__()

    def starts(self):
        return [(0, 0)]

    def outcomes(self, state, action):
        (row, column), size = state, self.horizon
        goes_right, fails = action == self.right[state], self.stochastic / size
        reward = goes_right * ((column == size - 1) - 0.01 / size)
        moves = [(1 - fails, 1), (fails, 0)] if goes_right else [(1, -1)]
        for p, move in moves:
            following = (row + 1, max(column + move, 0)) if row + 1 < size else None
            if p:
                yield p, following, reward

    def step(self, action):
        is_noisy = self.stochastic and self.state in ((last := self.horizon - 1, 0), (last, last))
        obs, reward, *rest = super().step(action)
        return obs, reward + (self.np_random.normal() if is_noisy else 0), *rest

    def observe(self, state):
        image = np.zeros(self.observation_space.shape, np.float32)
        image[state] = 1
        return image


class Safe(Model):
    """Enter a code of 12 digits. A wrong digit ends the attempt, and returns a small deposit."""

    horizon, observation_space, action_space = 12, spaces.Discrete(12), spaces.Discrete(5)
    CODE = 3, 0, 4, 4, 1, 2, 0, 3, 1, 4, 2, 2

    def starts(self):
        return [0]

    def outcomes(self, state, action):
        if action != self.CODE[state]:
            yield 1, None, 12 - state
        else:
            yield (1, state + 1, 0) if state < 11 else (1, None, 400)

    def observe(self, state):
        return state


class Labyrinth(Model):
    """A winding way to a large reward. Each step costs a little, and a snack lies by the start."""

    horizon, observation_space, action_space = 120, box(0.008, 0.012), spaces.Discrete(4)
    PLAN = (
        "..s#.........",
        "...#.#######.",
        "...#.#.....#.",
        "...#.#.###.#.",
        "...#.#.#G..#.",
        "...#.#.#####.",
        "...#.#.......",
        "...#.########",
        ".............",
    )

    def starts(self):
        return [(0, 0), (1, 1)]

    def outcomes(self, state, action):
        row, column = at = moved(self.PLAN, state, action)
        prize = {"s": 1, "G": 30}.get(self.PLAN[row][column], 0)
        yield 1, None if prize else at, prize - 0.02

    def observe(self, state):
        return vector(*state) / 1000


class Rapids(Model):
    """Paddle up a river for its spring. The current is strong, and resting at the mouth pays."""

    horizon, action_space = 150, spaces.Discrete(3)
    observation_space = spaces.Dict(distance=box(3000), weather=spaces.Discrete(3))

    def starts(self):
        return [(0, 0)]

    def outcomes(self, state, action):
        at = state[0]
        paddles = action == (at // 2) % 3
        moves = [(0.8, 1), (0.15, 0), (0.05, -1)] if paddles else [(1, -2)]
        reward = 50 * (at == 30) if paddles else 0.2 * (at == 0)
        for (p, move), weather in itertools.product(moves, range(3)):
            yield p / 3, (min(max(at + move, 0), 30), weather), reward

    def observe(self, state):
        return {"distance": vector(100 * state[0]), "weather": state[1]}


class Errands(Model):
    """Call at four stops in order, for one reward. Three of them move in each episode."""

    horizon, observation_space, action_space = 80, box(8, 8, 8, 8, 3), spaces.Discrete(4)
    PLAN = ("." * 9,) * 9

    def starts(self):
        return [((4, 4), first, 0) for first in itertools.product((0, 2, 6, 8), repeat=2)]

    def outcomes(self, state, action):
        at, first, done = moved(self.PLAN, state[0], action), *state[1:]
        stops = first, (8 - first[0], 8 - first[1]), (first[1], 4), (4, 8)
        done += at == stops[done]
        yield (1, (at, first, done), 0) if done < 4 else (1, None, 1)

    def observe(self, state):
        return vector(*state[0], *state[1], state[2])


class Rover(gym.Env):
    """Drive around two walls to a charger, with continuous thrust that costs energy."""

    observation_space, action_space = box(30, 30), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.time = self.np_random.uniform(1, 3, 2), 0
        return vector(*self.at), {}

    def step(self, action):
        x, y = to = np.clip(self.at + action, 0, 30)
        is_wall = (9 < x < 11 and y < 24) or (19 < x < 21 and y > 6)
        self.at, self.time = self.at if is_wall else to, self.time + 1
        arrives = bool(self.at[0] > 26 and self.at[1] > 26)
        reward = 10 * arrives - 0.005 * float(np.square(action).sum())
        return vector(*self.at), reward, arrives, self.time == 200, {}


def by_waypoints(env, _):
    x, y = env.at
    if x < 11:
        to = (8, 25) if y < 24.5 else (12, 25)
    elif x < 21:
        to = (18, 5) if y > 5.5 else (22, 5)
    else:
        to = 27, 27
    return np.clip(to - env.at, -1, 1) * 0.8


class Kiln(Model):
    """Stoke a kiln to its firing heat, and vent it before smoke puts it out. Or sell the wood."""

    horizon, observation_space, action_space = 100, box(1200, 2), spaces.Discrete(4)

    def starts(self):
        return [(0, 0)]

    def outcomes(self, state, action):
        heat, smoke = state
        if action == 0 and heat == 24:
            yield 1, None, 40
        elif action == 0:
            yield 0.5, (heat + 1, smoke), -0.1
            yield 0.5, (heat + 1, smoke + 1) if smoke < 2 else (0, 0), -0.1
        elif action == 1:
            yield 0.7, (heat, 0), 0
            yield 0.3, (max(heat - 1, 0), 0), 0
        else:
            yield 1, (max(heat - 3, 0), smoke), 0.05 * (action == 2)

    def observe(self, state):
        return vector(50 * state[0], state[1])


class Ferry(gym.Env):
    """Reach a far island, against an eddy that pulls the boat home. Thrust costs fuel."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-1, 1, (2,))
    ISLAND = np.array([14, -9])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.velocity, self.time = self.np_random.uniform(-1, 1, 2), np.zeros(2), 0
        return vector(*self.at, *self.velocity), {}

    def step(self, action):
        pull = 0.5 * self.at / max(np.linalg.norm(self.at), 1)
        self.velocity = 0.7 * self.velocity + 0.2 * (action - pull)
        self.at, self.time = self.at + self.velocity, self.time + 1
        arrives = bool(np.linalg.norm(self.at - self.ISLAND) < 2)
        reward = 10 * arrives - 0.01 * float(np.square(action).sum())
        return vector(*self.at, *self.velocity), reward, arrives, self.time == 100, {}


def to_the_island(env, _):
    way = env.ISLAND - env.at
    return way / np.linalg.norm(way)
