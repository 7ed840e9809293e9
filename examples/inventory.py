"""An environment in tensor code, to copy: it trains inside one compiled loop.

rl-toolkit train inventory:Inventory --info-keys lost
"""

import numpy as np
from gymnasium import spaces

import rl_toolkit as rl


class Inventory(rl.envs.TensorEnv):
    """Order each evening for the next morning. Demand is highest at the weekend."""

    max_episode_steps = 56
    mean_demand = rl.tensor([3.0, 3, 3, 3, 5, 9, 7])
    price, cost, delivery, storage = 5.0, 2.0, 4.0, 0.3

    def __init__(self, capacity: int = 20):
        self.capacity = capacity
        self.action_space = spaces.Discrete(capacity + 1)
        self.observation_space = spaces.Dict(
            stock=spaces.Box(0, capacity, (1,), np.float32), day=spaces.Discrete(7)
        )

    # Every tensor has a row for each of n shops, and `rl.where` takes the place of `if`.
    def start(self, n, random):
        stock = random.integers(0, self.capacity + 1, n)
        return {"stock": stock, "day": rl.zeros(n, int), "lost": rl.zeros(n, int)}

    def step(self, state, action, random):
        n, stock = len(action), state["stock"] + action
        chance = self.mean_demand[state["day"]][:, None] / 12
        demand = (random.uniform((n, 12)) < chance).sum(1)  # Twelve customers may each buy one.
        sold = rl.minimum(stock, demand)
        costs = self.cost * action + rl.where(action > 0, self.delivery, 0)
        profit = self.price * sold - costs - self.storage * (stock - sold)
        day, lost = (state["day"] + 1) % 7, state["lost"] + demand - sold
        return {"stock": stock - sold, "day": day, "lost": lost}, profit, False

    def observe(self, state):
        return {"stock": state["stock"][:, None], "day": state["day"]}

    def action_mask(self, state):
        return state["stock"][:, None] + rl.arange(self.capacity + 1) <= self.capacity

    def info(self, state):
        return {"lost": state["lost"]}

    def render(self, state):
        """Draw one shop's stock as a bar above its day of the week. This is plain NumPy."""
        image = np.full((self.capacity + 1, 7, 3), 245, np.uint8)
        image[self.capacity - state["stock"] :, state["day"]] = 40, 110, 180
        return image.repeat(10, 0).repeat(40, 1)


Inventory.register("Inventory-v0")  # Only `gymnasium.make` and `make_vec` need this.

if __name__ == "__main__":
    result = rl.run(Inventory, steps=40_000, info_keys=["lost"])
    print(result.evaluation)
    print("Random orders:", result.random)
