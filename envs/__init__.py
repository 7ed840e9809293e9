"""`TensorEnv`, and the environments that importing this registers as `rl_toolkit/...`."""

import gymnasium as gym

from rl_toolkit.envs.catch import Catch
from rl_toolkit.envs.gridworld import GridWorld
from rl_toolkit.envs.probes import (
    ActionReward,
    CoinFlip,
    ConstantReward,
    DelayedReward,
    ObservationReward,
    TimeLimited,
)
from rl_toolkit.envs.tensors import classic
from rl_toolkit.envs.tensors.base import TensorEnv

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
