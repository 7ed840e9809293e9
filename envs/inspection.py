"""Reads an environment's spec, time limit, frame stack and observation statistics."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from rl_toolkit.envs.actions import own_observation_space
from rl_toolkit.envs.snapshot import EpisodeRecorder, plain_attributes, set_attributes
from rl_toolkit.envs.spaces import Space, ignored_parts
from rl_toolkit.envs.tensor.adapters import TensorVectorEnv
from rl_toolkit.envs.types import AnyEnv, wrapper_stack
from rl_toolkit.errors import logger


def spec_of(env: AnyEnv) -> EnvSpec | None:
    """Return the spec of one sub-environment, or None if wrappers make the spec incomplete."""
    if isinstance(env, gym.vector.VectorWrapper):
        return spec_of(env.env) if type(env).__name__ == "RecordEpisodeStatistics" else None
    if isinstance(env, SyncVectorEnv):
        first = env.envs[0]
        return spec_of(first.env if isinstance(first, EpisodeRecorder) else first)
    spec = env.get_attr("spec")[0] if isinstance(env, AsyncVectorEnv) else env.spec
    if not isinstance(spec, EnvSpec):  # EnvPool has a kind of its own.
        return None
    if isinstance(env, VectorEnv) and "max_episode_steps" in spec.kwargs:
        # A native vector environment takes its time limit as an argument; a single one does not.
        kwargs = dict(spec.kwargs)
        return replace(spec, max_episode_steps=kwargs.pop("max_episode_steps"), kwargs=kwargs)
    return spec


def stack_size(env: AnyEnv) -> int:
    """Return how many frames the environment stacks, as far as its wrappers show."""
    inner = env.unwrapped
    if isinstance(inner, AsyncVectorEnv):
        return int(inner.get_attr("stack_size")[0]) if _sub_envs_have(inner, "stack_size") else 1
    found = wrapper_stack(inner.envs[0] if isinstance(inner, SyncVectorEnv) else env)
    return next(
        (x.stack_size for x in found if isinstance(x, gym.wrappers.FrameStackObservation)), 1
    )


def warn_of_ignored_parts(env: AnyEnv, seen: Space) -> None:
    """Warn about the parts of the observations that are not in the space `seen`."""
    parts = list(ignored_parts(own_observation_space(env), seen))
    if parts:
        is_set = not seen.players and any(x.endswith("(Sequence)") for x in parts)
        logger.warning(
            "The agent will not see %s, which a network cannot take. To use it, %sturn it into "
            "numbers in an ObservationWrapper.",
            ", ".join(parts),
            "name a Sequence in `set_obs`, or " if is_set else "",
        )


def _sub_envs_have(env: SyncVectorEnv | AsyncVectorEnv, name: str) -> bool:
    return bool(env.call("has_wrapper_attr", name)[0])


def time_limit(env: AnyEnv) -> int | None:
    if isinstance(env, VectorEnv):
        inner = env.unwrapped
        if isinstance(inner, SyncVectorEnv):
            return time_limit(inner.envs[0])
        if isinstance(inner, TensorVectorEnv):
            return inner.max_episode_steps
        described = spec_of(inner) or getattr(inner.spec, "config", None)  # EnvPool's.
        limit = getattr(described, "max_episode_steps", None)
        return None if limit == 2**31 - 1 else limit
    # Its `spec` has the limit too, but is None for an environment that was never registered.
    limits = (x for x in wrapper_stack(env) if isinstance(x, gym.wrappers.TimeLimit))
    return min((x._max_episode_steps for x in limits), default=None)  # noqa: SLF001


def _wrapper_stacks(env: AnyEnv) -> list[list[AnyEnv]]:
    """Return the shared and own wrappers of each sub-environment that is in this process."""
    sub_envs = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
    shared = wrapper_stack(env)
    return [shared + wrapper_stack(x) for x in sub_envs] or [shared]


def _normalizers(stack: list[AnyEnv]) -> list[AnyEnv]:
    return [layer for layer in stack if hasattr(layer, "obs_rms")]


@contextmanager
def preserving_statistics(env: AnyEnv) -> Iterator[None]:
    """Restore the statistics of normalising wrappers when the block ends."""
    # Not through `vars`, after which Python is slower to read an object's attributes.
    found = (layer for stack in _wrapper_stacks(env) for layer in stack)
    values = (getattr(layer, name, None) for layer in found for name in ("obs_rms", "return_rms"))
    before = {x: plain_attributes(x) for x in values if isinstance(x, RunningMeanStd)}
    try:
        yield
    finally:
        for statistics, saved in before.items():
            set_attributes(statistics, saved)


@contextmanager
def sharing_statistics(training: AnyEnv | None, env: AnyEnv) -> Iterator[None]:
    """Let `env` use the training environment's observation statistics, frozen, in the block."""
    lenders = [] if training is None else _normalizers(_wrapper_stacks(training)[0])
    with ExitStack() as undo:
        for stack in _wrapper_stacks(env):
            for lender, layer in zip(lenders, _normalizers(stack), strict=False):
                lent = {"obs_rms": lender.obs_rms, "update_running_mean": False}  # type: ignore[union-attr]
                for name, value in lent.items():
                    undo.callback(setattr, layer, name, getattr(layer, name, True))
                    setattr(layer, name, value)
        yield
