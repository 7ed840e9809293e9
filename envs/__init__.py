"""`TensorEnv`, and the built-in environments, which are registered as `rl_toolkit/...`."""

import gymnasium as gym

from rl_toolkit.envs.builtin import classic
from rl_toolkit.envs.builtin.catch import Catch
from rl_toolkit.envs.builtin.tabular import (
    ActionReward,
    CoinFlip,
    ConstantReward,
    DelayedReward,
    GridWorld,
    ObservationReward,
    TimeLimited,
)
from rl_toolkit.envs.tensor.base import TensorEnv

__all__ = [
    "ActionReward",
    "Catch",
    "CoinFlip",
    "ConstantReward",
    "DelayedReward",
    "GridWorld",
    "ObservationReward",
    "TensorEnv",
    "TimeLimited",
]

for _name in __all__:
    if _name != "TensorEnv":
        gym.register(f"rl_toolkit/{_name}-v0", f"rl_toolkit.envs:{_name}")
classic.CartPole.register("rl_toolkit/CartPole-v1", reward_threshold=475.0)
classic.Acrobot.register("rl_toolkit/Acrobot-v1", reward_threshold=-100.0)
classic.MountainCar.register("rl_toolkit/MountainCar-v0", reward_threshold=-110.0)
classic.Pendulum.register("rl_toolkit/Pendulum-v1")
