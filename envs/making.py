"""From an id, a factory or an environment to environments that are ready to use."""

from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rl_toolkit.envs.actions import action_space_of
from rl_toolkit.envs.blueprints import Blueprint
from rl_toolkit.envs.kinds import EnvLike, Factory, SomeEnv
from rl_toolkit.envs.resetting import mend_resets
from rl_toolkit.envs.spaces import OLD_GYM, Space, Spaces, is_old_gym
from rl_toolkit.errors import UnfitEnvError, brief


def factory_of(source: EnvLike) -> Factory | None:
    """What makes new environments of an id or a factory. None for an environment itself."""
    if isinstance(source, gym.Env | VectorEnv):
        return None
    if isinstance(source, str) and source:
        return Blueprint(source)
    if not callable(source):
        raise _not_an_environment(source)
    return source


def open_env(source: EnvLike) -> SomeEnv:
    env = factory() if (factory := factory_of(source)) else source
    if not isinstance(env, gym.Env | VectorEnv):
        raise _not_an_environment(env)
    if factory:
        mend_resets(env)
    return env


def _not_an_environment(given: object) -> UnfitEnvError:
    if is_old_gym(given):
        return UnfitEnvError(f"{type(given).__name__} is an environment {OLD_GYM}")
    return UnfitEnvError(
        "Expected a Gymnasium environment, a vector environment, an id, or a class or function "
        f"that makes one, but got {brief(given)}. Environments must derive from gymnasium.Env."
    )


@contextmanager
def opened(source: EnvLike) -> Iterator[SomeEnv]:
    """The environment, which is closed afterwards if it was made here."""
    env = open_env(source)
    try:
        yield env
    finally:
        if env is not source:
            env.close()


def spaces_of(env: SomeEnv) -> Spaces:
    try:
        if isinstance(env, VectorEnv):
            observations, actions = env.single_observation_space, env.single_action_space
        else:
            observations, actions = env.observation_space, env.action_space
    except AttributeError as error:
        raise UnfitEnvError(
            f"The environment must set its two spaces in `__init__`: {error}."
        ) from error
    return Spaces(actions=action_space_of(actions), observations=Space.of(observations))
