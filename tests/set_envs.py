"""Tasks whose observations are sets. The tests and the benchmarks share them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PAIR = spaces.Box(0, 1, (2,))


class Knapsack(gym.Env):
    """Pack items (weight, value) into a bag that holds about a quarter of their weight.

    The observation has the items that still fit. The return is the share of the optimum's value.
    """

    def __init__(self, fewest=10, most=20, slots=None):
        self.sizes = fewest, most + 1
        room = spaces.Box(0, np.inf, (1,))
        self.observation_space = spaces.Dict(items=spaces.Sequence(PAIR, stack=True), room=room)
        self.action_space = spaces.Discrete(slots or most)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        n = self.np_random.integers(*self.sizes)
        self.weights, self.values = self.np_random.integers(1, 51, n), self.np_random.random(n)
        self.room = max(self.weights.sum() // 4, 50)
        best = np.zeros(self.room + 1)
        for weight, value in zip(self.weights, self.values, strict=True):
            best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
        self.optimum, self.packed = best[-1], 0.0
        return self.look(), {}

    def look(self):
        items = np.stack([self.weights / 50, self.values], 1).astype("float32")
        return {"items": items, "room": np.array([self.room / 50], "float32")}

    def step(self, action):
        value, self.room = self.values[action], self.room - self.weights[action]
        kept = (self.weights <= self.room) & (np.arange(len(self.weights)) != action)
        self.weights, self.values, self.packed = (
            self.weights[kept],
            self.values[kept],
            self.packed + value,
        )
        return self.look(), value, not kept.any(), False, {"share": self.packed / self.optimum}


class Routing(gym.Env):
    """Visit all stops and return to the depot. Each row is a stop that is still to be visited."""

    def __init__(self, stops=10):
        self.n = stops
        self.observation_space = spaces.Dict(stops=spaces.Sequence(PAIR), here=PAIR, depot=PAIR)
        self.action_space = spaces.Discrete(stops)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.depot, *self.stops = self.np_random.random((self.n + 1, 2), "float32")
        self.here = self.depot
        return self.look(), {}

    def look(self):
        return {"stops": tuple(self.stops), "here": self.here, "depot": self.depot}

    def step(self, action):
        before, self.here = self.here, self.stops.pop(action)
        length = np.hypot(*self.here - before)
        length += 0 if self.stops else np.hypot(*self.here - self.depot)
        return self.look(), -float(length), not self.stops, False, {}


def nearest_neighbour(obs, mask):
    return np.linalg.norm(np.array(obs["stops"]) - obs["here"], axis=1).argmin()


class Largest(gym.Env):
    """One choice among rows, which pays 1 for the row whose first number is largest."""

    def __init__(self, rows=4, actions=None):
        self.observation_space = spaces.Box(0, 1, (rows, 2))
        self.action_space = spaces.Discrete(actions or rows)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rows = self.np_random.random(self.observation_space.shape, "float32")
        return self.rows, {}

    def step(self, action):
        return self.rows, float(self.rows[action, 0] == self.rows[:, 0].max()), True, False, {}


class AnyMarked(gym.Env):
    """Action 1 pays if any of up to `most` items is marked, and action 0 pays otherwise."""

    def __init__(self, most=5, stack=False):
        item = spaces.Dict(mark=spaces.Discrete(2, start=1), size=spaces.Box(0, 1, ()))
        self.observation_space = spaces.Sequence(item, stack=stack)
        self.action_space, self.most, self.stack = spaces.Discrete(2), most, stack

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        n = self.np_random.integers(self.most + 1)
        marks = 1 + (self.np_random.random(n) < 1 / (n + 1))
        sizes = self.np_random.random(n, "float32")
        self.answer, self.obs = 2 in marks, {"mark": marks, "size": sizes}
        if not self.stack:
            self.obs = tuple({"mark": x, "size": y} for x, y in zip(marks, sizes, strict=True))
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.answer), True, False, {}
