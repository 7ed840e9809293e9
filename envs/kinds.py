"""Names for the types that cross the border to an environment."""

from collections.abc import Callable
from typing import Any, Protocol

import gymnasium as gym

Env = gym.Env[Any, Any]
Wrapper = gym.Wrapper[Any, Any, Any, Any]
Lanes = gym.vector.VectorEnv[Any, Any, Any]
SomeEnv = Env | Lanes


class TensorRules(Protocol):
    """A `TensorEnv`, for the code that it is itself built on."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    max_episode_steps: int | None

    def start(self, n: int, random: Any) -> Any: ...
    def step(self, state: Any, action: Any, random: Any) -> Any: ...
    def observe(self, state: Any) -> Any: ...
    def action_mask(self, state: Any) -> Any: ...
    def info(self, state: Any) -> Any: ...


Factory = Callable[[], SomeEnv | TensorRules]
EnvLike = str | SomeEnv | TensorRules | Factory
"""An id, an environment, or a function that makes one."""
Info = dict[str, Any]
Raw = Any
"""An observation, action, reward or mask in whatever form the environment has it."""


def layers(env: SomeEnv) -> list[SomeEnv]:
    """The wrappers, outermost first, then the environment."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *layers(env.env)]
    return [env]


def lanes_of(env: SomeEnv) -> int:
    return env.num_envs if isinstance(env, gym.vector.VectorEnv) else 1
