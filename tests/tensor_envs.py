"""Tensor environments that tests share."""

from gymnasium import spaces

import rl_toolkit as rl


class Steps(rl.envs.TensorEnv):
    """Counts to 3, and pays 1 for each step. Subclasses change one thing."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    length = 3

    def start(self, n, random):
        return rl.zeros(n, int)

    def step(self, t, action, random):
        return t + 1, 1.0, t + 1 >= self.length

    def observe(self, t):
        return t[:, None]


class Market(rl.envs.TensorEnv):
    """Has a bit of everything. An illegal action, or a step after the end, is an IndexError."""

    observation_space = spaces.Dict(
        day=spaces.Discrete(9, start=1),
        price=spaces.Box(-9, 9, (2,), "float64"),
        board=spaces.Box(0, 255, (10, 10, 3), "uint8"),
    )
    action_space = spaces.Discrete(3, start=-1)
    max_episode_steps = 6
    fees = rl.tensor([0.0, 0.1, 0.2, 0.3, 0.4, 0.5])

    def start(self, n, random):
        return {"day": rl.ones(n, int), "price": (random.normal((n, 2)), random.integers(3, (n,)))}

    def step(self, state, action, random):
        (price, closed), n = state["price"], len(action)
        fee = self.fees[rl.where(action + 1 == closed, 99, state["day"] - 1)]
        moved = (price + random.normal((n, 2))).clip(-9, 9), random.categorical([1, 1, 2], n)
        following = {"price": moved, "day": state["day"] + 1}
        return following, action * price[:, 0] - fee, random.uniform(n) < 0.2

    def observe(self, state):
        board = rl.full((len(state["day"]), 10, 10, 3), state["day"][:, None, None, None])
        return {"day": state["day"], "price": state["price"][0], "board": board}

    def action_mask(self, state):
        return rl.arange(3) != state["price"][1][:, None]

    def info(self, state):
        return {"day": state["day"], "more": {"price": state["price"][0]}}


Market.register("Market-v0")
