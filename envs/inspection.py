"""What an environment's spec and wrappers tell about it."""

import logging
from dataclasses import replace

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_toolkit.envs.kinds import SomeEnv, layers
from rl_toolkit.envs.recording import Recorder
from rl_toolkit.envs.spaces import left_out
from rl_toolkit.envs.tensors.adapters import TensorVector


def spec_of(env: SomeEnv) -> EnvSpec | None:
    """That of one lane, if it tells all that was done to the environment."""
    if isinstance(env, gym.vector.VectorWrapper):
        return spec_of(env.env) if type(env).__name__ == "RecordEpisodeStatistics" else None
    if isinstance(env, SyncVectorEnv):
        first = env.envs[0]
        return spec_of(first.env if isinstance(first, Recorder) else first)
    spec = env.get_attr("spec")[0] if isinstance(env, AsyncVectorEnv) else env.spec
    if not isinstance(spec, EnvSpec):  # EnvPool has a kind of its own.
        return None
    if isinstance(env, VectorEnv) and "max_episode_steps" in spec.kwargs:
        # A native vector environment takes its time limit as an argument; a single one does not.
        kwargs = dict(spec.kwargs)
        return replace(spec, max_episode_steps=kwargs.pop("max_episode_steps"), kwargs=kwargs)
    return spec


def stack_size(env: SomeEnv) -> int:
    """How many frames the environment stacks, as far as its wrappers show."""
    inner = env.unwrapped
    if isinstance(inner, AsyncVectorEnv):
        return int(inner.get_attr("stack_size")[0]) if _lanes_have(inner, "stack_size") else 1
    found = layers(inner.envs[0] if isinstance(inner, SyncVectorEnv) else env)
    return next(
        (x.stack_size for x in found if isinstance(x, gym.wrappers.FrameStackObservation)), 1
    )


def note_left_out(env: SomeEnv) -> None:
    """Say which parts of the observations no network can take."""
    if not isinstance(env, VectorEnv):
        parts = list(left_out(env.observation_space))
    elif isinstance(env, SyncVectorEnv | AsyncVectorEnv) and _lanes_have(env, "left_out"):
        parts = env.get_attr("left_out")[0]
    else:
        parts = list(left_out(env.single_observation_space))
    if parts:
        logging.getLogger("rl_toolkit").warning(
            "The agent will not see %s, which a network cannot take. To use it, turn it into "
            "numbers in an ObservationWrapper.",
            ", ".join(parts),
        )


def _lanes_have(env: SyncVectorEnv | AsyncVectorEnv, name: str) -> bool:
    return bool(env.call("has_wrapper_attr", name)[0])


def time_limit(env: SomeEnv) -> int | None:
    if isinstance(env, VectorEnv):
        inner = env.unwrapped
        if isinstance(inner, SyncVectorEnv):
            return time_limit(inner.envs[0])
        if isinstance(inner, TensorVector):
            return inner.max_episode_steps
        described = spec_of(inner) or getattr(inner.spec, "config", None)  # EnvPool's.
        limit = getattr(described, "max_episode_steps", None)
        return None if limit == 2**31 - 1 else limit
    # Its `spec` has the limit too, but is None for an environment that was never registered.
    limits = (x for x in layers(env) if isinstance(x, gym.wrappers.TimeLimit))
    return min((x._max_episode_steps for x in limits), default=None)  # noqa: SLF001
