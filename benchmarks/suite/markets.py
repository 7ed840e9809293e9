"""Prices, offers and investments."""

import itertools
import math

import numpy as np
from gymnasium import spaces

from suite.model import Model, box, vector


class Pricing(Model):
    """One step: name a price to a customer of known income and age, who buys or not."""

    horizon, observation_space, action_space = 1, box(200_000, 80), spaces.Discrete(10)

    def starts(self):
        return list(itertools.product(range(20_000, 200_000, 6000), range(20, 80, 3)))

    def outcomes(self, state, action):
        income, age = state
        price, worth = 20 + 15 * action, 20 + income / 2000 + 30 * math.sin(age / 12)
        buys = 1 / (1 + math.exp((price - worth) / 10))
        return [(buys, None, price), (1 - buys, None, 0)]

    def observe(self, state):
        return vector(*state)


class Growth(Model):
    """Spend a firm's income or grow it by half. Rewards grow a thousandfold with skill."""

    horizon, observation_space, action_space = 40, box(40, 20), spaces.Discrete(3)

    def starts(self):
        return [(40, 0)]

    def outcomes(self, state, action):
        left, level = state
        changes = [[(1, 0)], [(0.8, 1), (0.2, 0)], [(1, -1)]][action]
        reward = 1.5**level * (1, 0, 1.5)[action]
        for p, change in changes:
            yield p, (left - 1, min(max(level + change, 0), 20)) if left > 1 else None, reward

    def observe(self, state):
        return vector(*state)


class Battery(Model):
    """Buy and sell power for a week, at prices that follow the hour and the weather."""

    horizon, action_space = 168, spaces.Discrete(3)
    observation_space = spaces.Dict(charge=box(6000), hour=box(23), price=box(0.5))

    def starts(self):
        return [(0, 0, 2)]

    def legal(self, state):
        return [True, state[0] < 6, state[0] > 0]

    def _price(self, hour, weather):
        return 0.2 + 0.08 * math.sin(hour * math.pi / 12) + 0.03 * (weather - 2)

    def outcomes(self, state, action):
        charge, hour, weather = state
        reward = self._price(hour, weather) * (0, -1, 0.9)[action]
        for p, change in ((0.2, -1), (0.6, 0), (0.2, 1)):
            following = min(max(weather + change, 0), 4)
            yield p, (charge + (0, 1, -1)[action], (hour + 1) % 24, following), reward

    def observe(self, state):
        charge, hour, weather = state
        price = self._price(hour, weather)
        return {"charge": vector(1000 * charge), "hour": vector(hour), "price": vector(price)}


class Knapsack(Model):
    """Twenty parcels come one at a time, and each is loaded or left for good."""

    horizon, action_space = 20, spaces.Discrete(2)
    observation_space = box(20, 1000, 250, 50_000)
    PARCELS = tuple(itertools.product(range(1, 6), repeat=2))

    def starts(self):
        return [(20, 20, *parcel) for parcel in self.PARCELS]

    def legal(self, state):
        return [True, state[2] <= state[1]]

    def outcomes(self, state, action):
        left, room, weight, value = state
        for parcel in self.PARCELS:
            following = (left - 1, room - action * weight, *parcel) if left > 1 else None
            yield 1 / len(self.PARCELS), following, 10_000 * action * value

    def observe(self, state):
        return vector(*state) * vector(1, 50, 50, 10_000)


class Offers(Model):
    """One step: show one of six offers to a visitor with eight traits, for a tenth of a cent."""

    horizon, observation_space, action_space = 1, box(*[1] * 8), spaces.Discrete(6)
    TASTES = np.random.default_rng(3).normal(size=(6, 8))

    def starts(self):
        return list(itertools.product((0, 1), repeat=8))

    def outcomes(self, state, action):
        clicks = 1 / (1 + math.exp(1 - self.TASTES[action] @ (np.array(state) - 0.5)))
        return [(clicks, None, 0.001), (1 - clicks, None, 0)]

    def observe(self, state):
        return vector(*state)
