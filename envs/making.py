"""From an id, a factory or an environment to environments that are ready to use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rl_toolkit.envs.blueprints import Blueprint, Creator, require_environment
from rl_toolkit.envs.games import Seat, is_game
from rl_toolkit.envs.kinds import EnvLike, SomeEnv
from rl_toolkit.envs.tensors.base import TensorEnv


def factory_of(source: EnvLike) -> Blueprint | None:
    """What makes new environments of an id or a factory. None for an environment itself."""
    if isinstance(source, Blueprint):
        return source
    if isinstance(source, gym.Env | VectorEnv) or is_game(source):
        return None
    if isinstance(source, TensorEnv):  # It holds no episode, so all can share it.
        return Blueprint(lambda: source)
    if not (callable(source) or (isinstance(source, str) and source)):
        require_environment(source)
    return Blueprint(cast(str | Creator, source))


def as_given(env: EnvLike) -> SomeEnv:
    """One that the user has made. A game is played from one of its seats."""
    return Seat(env) if is_game(env) else cast(SomeEnv, env)


def open_env(source: EnvLike) -> SomeEnv:
    factory = factory_of(source)
    return factory() if factory else as_given(source)


@contextmanager
def opened(source: EnvLike) -> Iterator[SomeEnv]:
    """The environment, which is closed afterwards if it was made here."""
    env = open_env(source)
    try:
        yield env
    finally:
        if factory_of(source):
            env.close()
