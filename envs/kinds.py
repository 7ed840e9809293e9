"""Names for the types that cross the border to an environment."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

Env = gym.Env[Any, Any]
Wrapper = gym.Wrapper[Any, Any, Any, Any]
Lanes = gym.vector.VectorEnv[Any, Any, Any]
SomeEnv = Env | Lanes
Factory = Callable[[], SomeEnv]
EnvLike = str | SomeEnv | Factory
"""An id, an environment, or a function that makes one."""
Info = dict[str, Any]
Raw = Any
"""An observation, action, reward or mask in whatever form the environment has it."""


def layers(env: SomeEnv) -> list[SomeEnv]:
    """The wrappers, outermost first, then the environment."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *layers(env.env)]
    return [env]
