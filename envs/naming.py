"""Finds the plain description of an environment that was passed as an object."""

from contextlib import ExitStack, closing

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_toolkit.envs import arcade
from rl_toolkit.envs.blueprints import SIDE_EFFECTS, Blueprint
from rl_toolkit.envs.inspection import spec_of
from rl_toolkit.envs.kinds import SomeEnv
from rl_toolkit.envs.likeness import differ, environments_differ
from rl_toolkit.envs.recording import Recorder
from rl_toolkit.envs.resetting import with_full_reset
from rl_toolkit.storage.archive import Document

_NOT_THE_TASK = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "render_mode")


def described_by_spec(env: SomeEnv) -> Document:
    """How `gymnasium.make` made it, or nothing if plain data cannot say that."""
    spec = spec_of(env)
    if spec is None or spec.id not in gym.registry or arcade.family(spec):
        return {}  # We would make an arcade game with other preprocessing.
    wrappers = [
        {x.name if x.entry_point.startswith("gymnasium.") else x.entry_point: x.kwargs or {}}
        for x in spec.additional_wrappers
        if x.name not in SIDE_EFFECTS
    ]
    return Blueprint(spec.id, _own_arguments(spec), wrappers).to_document()


def _own_arguments(spec: EnvSpec) -> Document:
    listed = gym.registry[spec.id]
    given = {name: value for name, value in spec.kwargs.items() if name not in _NOT_THE_TASK}
    kwargs = {k: v for k, v in given.items() if differ(v, listed.kwargs.get(k, ...))}
    if spec.max_episode_steps != listed.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    return kwargs


def makes(blueprint: Blueprint, env: SomeEnv, seed: int) -> bool:
    """Whether the blueprint gives what `env` is now, which has just been reset with `seed`."""
    try:
        with ExitStack() as stack:
            if isinstance(env, gym.vector.VectorWrapper):
                env = env.unwrapped
            if isinstance(env, AsyncVectorEnv):
                return False  # Its lanes cannot be seen from here.
            if isinstance(env, VectorEnv) and not isinstance(env, SyncVectorEnv):
                lanes = gym.make_vec(str(blueprint.env), env.num_envs, **blueprint.arguments())
                stack.enter_context(closing(lanes)).reset(seed=seed)
                return not environments_differ(env, lanes)
            twin = stack.enter_context(closing(blueprint()))
            for lane, member in enumerate(env.envs if isinstance(env, SyncVectorEnv) else [env]):
                with_full_reset(twin).reset(seed=seed + lane)  # type: ignore[arg-type]
                if environments_differ(
                    member.env if isinstance(member, Recorder) else member, twin
                ):
                    return False
            return True
    except Exception:
        return False  # A second one cannot be made, or the two cannot be compared.
