"""What an environment's spec and wrappers tell about it."""

from dataclasses import replace

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_toolkit.envs.blueprints import SIDE_EFFECTS, Blueprint
from rl_toolkit.envs.kinds import Factory, SomeEnv, layers
from rl_toolkit.envs.recording import Recorder
from rl_toolkit.storage.archive import Document


def _spec_of(env: SomeEnv) -> EnvSpec | None:
    if isinstance(env, gym.vector.VectorWrapper):
        return _spec_of(env.env) if type(env).__name__ == "RecordEpisodeStatistics" else None
    if isinstance(env, SyncVectorEnv):
        first = env.envs[0]
        return _spec_of(first.env if isinstance(first, Recorder) else first)
    spec: EnvSpec | None = env.get_attr("spec")[0] if isinstance(env, AsyncVectorEnv) else env.spec
    if spec and isinstance(env, VectorEnv) and "max_episode_steps" in spec.kwargs:
        # A native vector environment takes its time limit as an argument; a single one does not.
        kwargs = dict(spec.kwargs)
        return replace(spec, max_episode_steps=kwargs.pop("max_episode_steps"), kwargs=kwargs)
    return spec


def _plain_kwargs(spec: EnvSpec) -> Document:
    vector_only = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "render_mode")
    return {key: value for key, value in spec.kwargs.items() if key not in vector_only}


def twin_factory(env: SomeEnv) -> Factory | None:
    """What makes a second environment like this one, if its spec says how."""
    spec = _spec_of(env)
    if (
        spec is None
        or spec.entry_point is None
        or any(x.kwargs is None for x in spec.additional_wrappers)
    ):
        return None
    wrappers = tuple(x for x in spec.additional_wrappers if x.name not in SIDE_EFFECTS)
    return lambda: gym.make(replace(spec, kwargs=_plain_kwargs(spec), additional_wrappers=wrappers))


def blueprint_of(env: SomeEnv) -> Blueprint | None:
    """The plain description that an environment's spec gives, if it has one."""
    spec = _spec_of(env)
    if spec is None or spec.id not in gym.registry or spec.id.startswith(("ALE/", "MinAtar/")):
        return None
    listed = gym.registry[spec.id]
    kwargs = {
        k: v for k, v in _plain_kwargs(spec).items() if repr(listed.kwargs.get(k, ...)) != repr(v)
    }
    if spec.max_episode_steps != listed.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    wrappers = [
        {x.name if x.entry_point.startswith("gymnasium.") else x.entry_point: x.kwargs or {}}
        for x in spec.additional_wrappers
        if x.name not in SIDE_EFFECTS
    ]
    return Blueprint(spec.id, kwargs, wrappers)


def stack_size(env: SomeEnv) -> int:
    """How many frames the environment stacks, as far as its wrappers show."""
    inner = env.unwrapped
    if isinstance(inner, AsyncVectorEnv):
        return (
            int(inner.get_attr("stack_size")[0])
            if inner.call("has_wrapper_attr", "stack_size")[0]
            else 1
        )
    found = layers(inner.envs[0] if isinstance(inner, SyncVectorEnv) else env)
    return next(
        (x.stack_size for x in found if isinstance(x, gym.wrappers.FrameStackObservation)), 1
    )


def time_limit(env: SomeEnv) -> int | None:
    if isinstance(env, VectorEnv):
        return getattr(_spec_of(env.unwrapped), "max_episode_steps", None)
    # Its `spec` has the limit too, but is None for an environment that was never registered.
    limits = (x for x in layers(env) if isinstance(x, gym.wrappers.TimeLimit))
    return min((x._max_episode_steps for x in limits), default=None)  # noqa: SLF001
