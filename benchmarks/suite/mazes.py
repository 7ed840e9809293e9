"""Sparse goals and small images."""

import itertools

import numpy as np
from gymnasium import spaces

from suite.model import Model, box, vector

MOVES = (-1, 0), (1, 0), (0, -1), (0, 1)


def moved(plan, at, action):
    row, column = at[0] + MOVES[action][0], at[1] + MOVES[action][1]
    inside = 0 <= row < len(plan) and 0 <= column < len(plan[0])
    return (row, column) if inside and plan[row][column] != "#" else at


class Rooms(Model):
    """Cross four rooms on a slippery floor. The only reward is in the far corner."""

    horizon, observation_space, action_space = 100, box(10, 10), spaces.Discrete(4)
    PLAN = (
        ".....#.....",
        ".....#.....",
        "...........",
        ".....#.....",
        ".....#.....",
        "#.####.....",
        ".....###.##",
        ".....#.....",
        ".....#.....",
        "...........",
        ".....#.....",
    )

    def starts(self):
        return [(0, 0)]

    def outcomes(self, state, action):
        for move in range(4):
            at = moved(self.PLAN, state, move)
            yield 0.925 if move == action else 0.025, None if at == (10, 10) else at, at == (10, 10)

    def observe(self, state):
        return vector(*state)


class Catch(Model):
    """Catch a ball that bounces off the walls. The image is dim, and shows the ball's trail."""

    horizon, action_space = 10, spaces.Discrete(3)
    observation_space = spaces.Box(0, 255, (10, 10, 3), np.uint8)

    def starts(self):
        return [(1, x, drift, 5) for x in range(1, 9) for drift in (-1, 0, 1)]

    def outcomes(self, state, action):
        y, x, drift, paddle = state
        drift = drift if 0 <= x + drift < 10 else -drift
        x, paddle = x + drift, min(max(paddle + action - 1, 0), 9)
        yield (1, (y + 1, x, drift, paddle), 0) if y < 8 else (1, None, 1 if x == paddle else -1)

    def observe(self, state):
        y, x, drift, paddle = state
        image = np.full((10, 10, 3), 20, np.uint8)
        image[y, x, 0] = image[y - 1, x - drift, 1] = image[9, paddle, 2] = 30
        return image


class KeyAndDoor(Model):
    """Fetch a key from one end, to open a door at the other. Whether it is held is an input."""

    horizon, observation_space, action_space = 120, box(600, 800, 1), spaces.Discrete(4)
    PLAN = (
        "K..#.....",
        "...#.....",
        "...#..#..",
        "......#..",
        "...#..#..",
        "...#..#..",
        "...#..#.D",
    )

    def starts(self):
        return [((6, 0), False), ((0, 5), False)]

    def outcomes(self, state, action):
        at = moved(self.PLAN, state[0], action)
        cell = self.PLAN[at[0]][at[1]]
        opens = cell == "D" and state[1]
        yield 1, None if opens else (at, state[1] or cell == "K"), 500 * opens

    def observe(self, state):
        (row, column), key = state
        return vector(100 * row, 100 * column, key)


class Ledges(Model):
    """Wind along ledges to the only reward. A fall ends the episode, and a gust may push north."""

    horizon, observation_space, action_space = 80, spaces.MultiDiscrete([8, 9]), spaces.Discrete(4)
    PLAN = (
        ".........",
        "....#....",
        "....#..o.",
        "..o......",
        "....#....",
        "....#..##",
        "....#....",
        "....#o..G",
    )

    def starts(self):
        return [(7, 0), (6, 1), (7, 2)]

    def outcomes(self, state, action):
        for p, move in (0.95, action), (0.05, 0):
            at = moved(self.PLAN, state, move)
            cell = self.PLAN[at[0]][at[1]]
            yield p, None if cell in "oG" else at, 0.02 * (cell == "G")

    def observe(self, state):
        return np.array(state)


class Traffic(Model):
    """Change lanes around cars that come down a road of five lanes, seen as a heat map."""

    horizon, action_space = 100, spaces.Discrete(3)
    observation_space = spaces.Box(280, 320, (2, 5, 5))

    def starts(self):
        return [(2, (0, 4, 1, 3))]

    def outcomes(self, state, action):
        lane, cars = min(max(state[0] + action - 1, 0), 4), state[1]
        hit = lane in (cars[-1], (cars[-1] + 1) % 5)
        for car in range(5):
            yield 0.2, None if hit else (lane, (car, *cars[:-1])), not hit

    def observe(self, state):
        image = np.full((2, 5, 5), 290, np.float32)
        image[0, 4, state[0]] = 310
        for (row, car), width in itertools.product(enumerate(state[1]), range(2)):
            image[1, row, (car + width) % 5] = 300
        return image
