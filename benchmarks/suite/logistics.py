"""Stock, queues, machines and routes."""

import functools
import itertools
import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from suite.model import Model, Solution, box, poisson, vector
from suite.scoring import Played


class Inventory(Model):
    """Orders take two days and have a fixed cost. Unmet demand is lost. Costs are in dollars."""

    horizon, observation_space, action_space = 100, box(400, 140), spaces.Discrete(8)
    DEMAND = poisson(4, 12)

    def starts(self):
        return [(10, 0)]

    def outcomes(self, state, action):
        stock, coming = state
        for demand, p in self.DEMAND:
            left = max(stock - demand, 0)
            cost = 300 * (action > 0) + 20 * left + 400 * max(demand - stock, 0)
            yield p, (min(left + coming, 40), 2 * action), -cost

    def observe(self, state):
        return 10 * vector(*state)


class Product(Model):
    """Orders come at once."""

    horizon, observation_space = 100, box(20)

    def __init__(self, mean, choices):
        self.demand, self.action_space = poisson(mean, 12), spaces.Discrete(choices)
        super().__init__()

    def starts(self):
        return [3]

    def outcomes(self, state, action):
        stock = min(state + action, 20)
        for demand, p in self.demand:
            left = max(stock - demand, 0)
            yield p, left, -(action + left + 8 * max(demand - stock, 0))

    def observe(self, state):
        return vector(state)


class Shop(gym.Env):
    """Several products, of which only the total cost is seen."""

    def __init__(self, count, choices):
        means = np.linspace(0.25, 0.55, count) * choices
        self.products = [Product(mean, choices) for mean in means]
        self.observation_space = box(*[20] * count)
        self.action_space = spaces.MultiDiscrete([choices] * count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        for product in self.products:
            product.np_random = self.np_random
        return np.concatenate([product.reset()[0] for product in self.products]), {}

    def step(self, action):
        steps = [x.step(order) for x, order in zip(self.products, action.tolist(), strict=True)]
        obs, rewards, _, truncated, _ = zip(*steps, strict=True)
        return np.concatenate(obs), sum(rewards), False, truncated[0], {}


def products(count, choices, steps=100_000):
    make = functools.partial(Shop, count, choices)
    return Played(make, sum(Solution(x).best for x in make().products), steps)


class Admission(Model):
    """Ten servers, and customers of four classes to accept or turn away."""

    horizon, action_space = 200, spaces.Discrete(2)
    observation_space = spaces.Dict(free=box(10), customer=spaces.Discrete(4))

    def starts(self):
        return [(10, kind) for kind in range(4)]

    def outcomes(self, state, action):
        free, kind = state
        accepted = bool(action and free)
        busy = 10 - free + accepted
        for done, following in itertools.product(range(busy + 1), range(4)):
            p = math.comb(busy, done) * 0.06**done * 0.94 ** (busy - done) / 4
            yield p, (10 - busy + done, following), accepted * 2**kind

    def observe(self, state):
        return {"free": vector(state[0]), "customer": state[1]}


class Deliveries(Model):
    """Visit any five of nine customers and come home, by the shortest way, in metres."""

    horizon, action_space = 5, spaces.Discrete(9)
    observation_space = spaces.Dict(at=spaces.Discrete(10), waiting=spaces.MultiBinary(9))
    PLACES = np.random.default_rng(1).uniform(0, 8000, (10, 2))

    def starts(self):
        return [(9, frozenset(x)) for x in itertools.combinations(range(9), 5)]

    def legal(self, state):
        return [i in state[1] for i in range(9)]

    def outcomes(self, state, action):
        at, waiting = state[0], state[1] - {action}
        way = math.dist(self.PLACES[at], self.PLACES[action])
        if waiting:
            yield 1, (action, waiting), -way
        else:
            yield 1, None, -way - math.dist(self.PLACES[action], self.PLACES[9])

    def observe(self, state):
        return {"at": state[0], "waiting": np.array(self.legal(state), np.int8)}


class Maintenance(Model):
    """Two machines wear, and rarely break at great cost. A visit may overhaul either or both."""

    horizon, observation_space, action_space = 1000, box(5500, 5500), spaces.Discrete(4)

    def starts(self):
        return [(0, 0)]

    def outcomes(self, state, action):
        cost = 2000 * (action > 0) + 1500 * action.bit_count()
        wear = [0 if action >> i & 1 else x for i, x in enumerate(state)]
        for (p, a, first), (q, b, second) in itertools.product(*map(self._day, wear)):
            yield p * q, (a, b), -(cost + first + second)

    def _day(self, wear):
        breaks, running = 0.0002 * wear**2.5, 20 * wear
        yield breaks, 0, 30_000
        yield (1 - breaks) * 0.3, min(wear + 1, 11), running
        yield (1 - breaks) * 0.7, wear, running

    def observe(self, state):
        return 500 * vector(*state)


class Queues(Model):
    """One server, and three queues with their own rates and costs of waiting."""

    horizon, observation_space, action_space = 500, box(8, 8, 8), spaces.Discrete(3)

    def starts(self):
        return [(0, 0, 0)]

    def outcomes(self, state, action):
        cost = 0.001 * (state[0] + 4 * state[1] + 2 * state[2])
        speed = (0.9, 0.5, 0.7)[action]
        for served, p in ((1, speed), (0, 1 - speed)):
            for arrives, q in ((0, 0.25), (1, 0.12), (2, 0.18), (None, 0.45)):
                lengths = list(state)
                lengths[action] = max(lengths[action] - served, 0)
                lost = arrives is not None and lengths[arrives] == 8
                if arrives is not None and not lost:
                    lengths[arrives] += 1
                yield p * q, tuple(lengths), -cost - 0.05 * lost

    def observe(self, state):
        return vector(*state)


class Dosing(Model):
    """Hold a drifting level near its target with one of 125 doses. Straying too far ends it."""

    horizon, observation_space, action_space = 300, box(40, 8), spaces.Discrete(125)

    def starts(self):
        return [(level, drift) for level in range(15, 26) for drift in range(9)]

    def outcomes(self, state, action):
        level, drift = state
        valves = [action // 5**i % 5 for i in range(3)]
        dose = valves[0] + 2 * valves[1] - valves[2] - 4
        for change, p in (-1, 0.2), (0, 0.6), (1, 0.2):
            following = level + dose + drift - 4 + change
            reward = 3 - abs(following - 20) / 5 - 0.1 * sum(valves)
            alive = 10 <= following <= 30
            yield p, (following, min(max(drift + change, 0), 8)) if alive else None, reward

    def observe(self, state):
        return vector(*state)


class Roads(Model):
    """Drive between any two of 25 crossings. A road takes its own time, and may be jammed."""

    horizon, action_space = 40, spaces.Discrete(4)
    observation_space = spaces.MultiDiscrete([25, 25])
    SECONDS = np.random.default_rng(2).uniform(60, 300, (25, 4))

    def starts(self):
        return list(itertools.permutations(range(25), 2))

    def legal(self, state):
        row, column = divmod(state[0], 5)
        return [row > 0, row < 4, column > 0, column < 4]

    def outcomes(self, state, action):
        at, goal = state
        following = at + (-5, 5, -1, 1)[action]
        for p, factor in ((0.8, 1), (0.2, 3)):
            yield (
                p,
                None if following == goal else (following, goal),
                -factor * self.SECONDS[at, action],
            )

    def observe(self, state):
        return np.array(state)
