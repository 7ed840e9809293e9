"""Tasks whose observations are sets. Each takes the size of its instances, and has a `rule`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

POINT = spaces.Box(0, 1, (2,))


class Scheduling(gym.Env):
    """Order jobs (duration, weight) for the least weighted completion time. `rule` is optimal."""

    def __init__(self, n=15):
        self.observation_space, self.action_space = spaces.Box(0, 10, (n, 3)), spaces.Discrete(n)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = self.np_random.uniform(1, 10, self.observation_space.shape).astype("float32")
        self.jobs[:, 2], self.time = 1, 0.0  # The last column marks the jobs that wait.
        return self.jobs.copy(), {"action_mask": self.jobs[:, 2] > 0}

    def step(self, action):
        duration, weight, _ = self.jobs[action]
        self.time, self.jobs[action, 2] = self.time + duration, 0
        waiting = self.jobs[:, 2] > 0
        return (
            self.jobs.copy(),
            -weight * self.time,
            not waiting.any(),
            False,
            {"action_mask": waiting},
        )

    @staticmethod
    def rule(obs, mask):
        return (mask * obs[:, 1] / obs[:, 0]).argmax()


class Packing(gym.Env):
    """A knapsack whose items stay in their rows, and whose mask rules out those that do not fit."""

    def __init__(self, n=(10, 20)):
        self.sizes, item = np.broadcast_to(n, 2), spaces.Dict(size=POINT, packed=spaces.Discrete(2))
        room = spaces.Box(0, np.inf, (1,))
        self.observation_space = spaces.Dict(items=spaces.Sequence(item, stack=True), room=room)
        self.action_space = spaces.Discrete(100)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        n = self.np_random.integers(*self.sizes, endpoint=True)
        self.items = self.np_random.uniform(0.05, 1, (n, 2)).astype("float32")
        self.packed, self.room = np.zeros(n, int), 0.4 * self.items[:, 0].sum()
        return self.look()

    def look(self):
        mask = np.zeros(100, bool)
        mask[: len(self.items)] = (self.packed == 0) & (self.items[:, 0] <= self.room)
        items = {"size": self.items, "packed": self.packed.copy()}
        return {"items": items, "room": np.array([self.room], "float32")}, {"action_mask": mask}

    def step(self, action):
        self.packed[action], self.room = 1, self.room - self.items[action, 0]
        obs, info = self.look()
        return obs, self.items[action, 1], not info["action_mask"].any(), False, info

    @staticmethod
    def rule(obs, mask):
        weight, value = obs["items"]["size"].T
        return (mask[: len(value)] * value / weight).argmax()


class Outlier(gym.Env):
    """Choose the point that is farthest from the centre of all points."""

    def __init__(self, n=(3, 10)):
        self.sizes = np.broadcast_to(n, 2)
        self.observation_space = spaces.Sequence(spaces.Box(-9, 9, (2,)), stack=True)
        self.action_space = spaces.Discrete(self.sizes[1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        n, random = self.np_random.integers(*self.sizes, endpoint=True), self.np_random
        self.points = (random.uniform(-1, 1, (n, 2)) + random.uniform(-2, 2, 2)).astype("float32")
        return self.points, {}

    def step(self, action):
        return self.points, np.hypot(*self.points[action] - self.points.mean(0)), True, False, {}

    @staticmethod
    def rule(obs, mask):
        return np.hypot(*(obs - obs.mean(0)).T).argmax()


class Coins(gym.Env):
    """Walk on a grid, and collect up to `n` coins in 20 steps. The actions are four directions."""

    MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def __init__(self, n=4):
        cell, self.n = spaces.Box(0, 7, (2,)), n
        self.observation_space = spaces.Dict(coins=spaces.Sequence(cell), me=cell)
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = self.np_random.choice(64, self.np_random.integers(self.n) + 2, replace=False)
        self.me, *self.coins = np.stack(np.divmod(cells, 8), 1).astype("float32")
        self.time = 0
        return {"coins": tuple(self.coins), "me": self.me}, {}

    def step(self, action):
        self.me, self.time = (
            (self.me + self.MOVES[action]).clip(0, 7).astype("float32"),
            self.time + 1,
        )
        before, self.coins = len(self.coins), [x for x in self.coins if (x != self.me).any()]
        obs = {"coins": tuple(self.coins), "me": self.me}
        return obs, before - len(self.coins), not self.coins, self.time >= 20, {}

    @classmethod
    def rule(cls, obs, mask):
        return abs(obs["me"] + cls.MOVES[:, None] - obs["coins"]).sum(2).min(1).argmin()


class Load(gym.Env):
    """Say whether the sum of up to `n` loads exceeds a limit. The set may be empty."""

    def __init__(self, n=12):
        one, self.n = spaces.Box(0, n, (1,)), n
        self.observation_space = spaces.Dict(loads=spaces.Sequence(one, stack=True), limit=one)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        loads = self.np_random.random((self.np_random.integers(self.n + 1), 1), "float32")
        self.obs = {"loads": loads, "limit": self.np_random.random(1, "float32") * self.n / 2}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.rule(self.obs, None)), True, False, {}

    @staticmethod
    def rule(obs, mask):
        return int(obs["loads"].sum() > obs["limit"][0])
