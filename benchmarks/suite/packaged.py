"""Environments from other people's packages, each with the best rule or return that we know."""

import gymnasium as gym
import numpy as np

from suite.scoring import Played


def odd_cartpole():
    scale, shift = np.array([1000, 1e-5, 57.3, 1e4]), np.array([5000, 0, 90, -3e4])
    space = gym.spaces.Box(-np.inf, np.inf, (4,))
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward * 1e-3)
    return gym.wrappers.TransformObservation(env, lambda x: np.float32(x * scale + shift), space)


def higher_lower():
    from popgym.envs.higher_lower import HigherLowerEasy

    return HigherLowerEasy()


class WithPosition(gym.ObservationWrapper):
    """A sale pays the rise since the purchase, so the agent must see its holding and its gain."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (12,))

    def observation(self, window):
        env = self.unwrapped
        holds = env._position.value  # noqa: SLF001
        rise = window[-1, 0] - env.prices[env._last_trade_tick]  # noqa: SLF001
        return np.float32([*window.ravel(), holds, holds * rise])


def trading():
    import pandas as pd
    from gym_anytrading.envs import StocksEnv

    days = np.arange(300)
    prices = 2000 + 80 * np.sin(days / 4) + 50 * np.sin(days / 11)
    return WithPosition(StocksEnv(pd.DataFrame({"Close": prices}), 5, frame_bound=(5, 300)))


def with_hindsight(env, _):
    """Hold the stock exactly while it is about to rise. A trade is made at the next day's price."""
    env = env.unwrapped
    day = min(env._current_tick + 1, len(env.prices) - 2)  # noqa: SLF001
    return int(env.prices[day + 1] > env.prices[day])


def minigrid(name):
    return lambda: gym.make(f"minigrid:MiniGrid-{name}-v0")


ODD_CARTPOLE = Played(odd_cartpole, best=0.5, episodes=50)
# The best rule without memory: guess higher below the middle card.
HIGHER_LOWER = Played(higher_lower, best=lambda _, card: int(card > 6), episodes=300)
TRADING = Played(trading, best=with_hindsight, episodes=10)
# The returns of wins in about the fewest steps, on average.
LAVA_GAP = Played(minigrid("LavaGapS6"), best=0.95)
DOOR_KEY = Played(minigrid("DoorKey-5x5"), best=0.965)
