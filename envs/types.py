"""Type aliases for environments and the values that they return."""

from collections.abc import Callable
from typing import Any, Protocol

import gymnasium as gym

Env = gym.Env[Any, Any]
Wrapper = gym.Wrapper[Any, Any, Any, Any]
AnyVectorEnv = gym.vector.VectorEnv[Any, Any, Any]
AnyEnv = Env | AnyVectorEnv


class TensorEnvLike(Protocol):
    """The methods of a `TensorEnv`, for the modules that it is itself built on."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    max_episode_steps: int | None

    def start(self, n: int, random: Any) -> Any: ...
    def step(self, state: Any, action: Any, random: Any) -> Any: ...
    def observe(self, state: Any) -> Any: ...
    def action_mask(self, state: Any) -> Any: ...
    def info(self, state: Any) -> Any: ...


EnvFunction = Callable[[], AnyEnv | TensorEnvLike]
# An id, an environment, or a function that creates one.
EnvLike = str | AnyEnv | TensorEnvLike | EnvFunction
Info = dict[str, Any]
Raw = Any  # An observation, action, reward or mask in the environment's own form.


def wrapper_stack(env: AnyEnv) -> list[AnyEnv]:
    """Return the wrappers, outermost first, followed by the unwrapped environment."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *wrapper_stack(env.env)]
    return [env]


def num_envs_of(env: AnyEnv) -> int:
    return env.num_envs if isinstance(env, gym.vector.VectorEnv) else 1


def innermost(env: AnyEnv) -> Any:
    """Return the object that holds the episode, under all wrappers and a team's adapter."""
    source = getattr(env.unwrapped, "players_env", None)
    return env.unwrapped if source is None else source.unwrapped
