"""Finds an id and arguments that recreate an environment that was passed as an object."""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import is_dataclass
from types import FunctionType, MethodType, ModuleType

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from rl_toolkit.envs import atari
from rl_toolkit.envs.factory import WRAPPERS_WITH_SIDE_EFFECTS, EnvFactory
from rl_toolkit.envs.inspection import spec_of
from rl_toolkit.envs.snapshot import GENERATORS, EpisodeRecorder
from rl_toolkit.envs.stepping import with_full_reset
from rl_toolkit.envs.types import AnyEnv, Raw, wrapper_stack
from rl_toolkit.storage.archive import Document

_NOT_THE_TASK = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "render_mode")


def describe_by_spec(env: AnyEnv) -> Document:
    """Return how `gymnasium.make` created `env`, or {} if plain data cannot describe that."""
    spec = spec_of(env)
    if spec is None or spec.id not in gym.registry or atari.family(spec):
        return {}  # We would make an arcade game with other preprocessing.
    wrappers = [
        {x.name if x.entry_point.startswith("gymnasium.") else x.entry_point: x.kwargs or {}}
        for x in spec.additional_wrappers
        if x.name not in WRAPPERS_WITH_SIDE_EFFECTS
    ]
    return EnvFactory(spec.id, _own_arguments(spec), wrappers).to_document()


def _own_arguments(spec: EnvSpec) -> Document:
    listed = gym.registry[spec.id]
    given = {name: value for name, value in spec.kwargs.items() if name not in _NOT_THE_TASK}
    kwargs = {k: v for k, v in given.items() if differ(v, listed.kwargs.get(k, ...))}
    if spec.max_episode_steps != listed.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    return kwargs


def reproduces(factory: EnvFactory, env: AnyEnv, seed: int) -> bool:
    """Return whether `factory` creates the same environment as `env`, just reset with `seed`."""
    try:
        with ExitStack() as stack:
            if isinstance(env, gym.vector.VectorWrapper):
                env = env.unwrapped
            if isinstance(env, AsyncVectorEnv):
                return False  # Its sub-environments are in other processes.
            if isinstance(env, VectorEnv) and not isinstance(env, SyncVectorEnv):
                twins = gym.make_vec(str(factory.env), env.num_envs, **factory.arguments())
                stack.enter_context(closing(twins)).reset(seed=seed)
                return not environments_differ(env, twins)
            twin = stack.enter_context(closing(factory()))
            for i, own in enumerate(env.envs if isinstance(env, SyncVectorEnv) else [env]):
                with_full_reset(twin).reset(seed=seed + i)  # type: ignore[arg-type]
                if environments_differ(own.env if isinstance(own, EpisodeRecorder) else own, twin):
                    return False
            return True
    except Exception:
        return False  # A second one cannot be made, or the two cannot be compared.


_MAX_PAIRS = 1_000_000
_PASSIVE_WRAPPERS = "PassiveEnvChecker", "OrderEnforcing", "RecordEpisodeStatistics"
_WRAPPERS = (*WRAPPERS_WITH_SIDE_EFFECTS, *_PASSIVE_WRAPPERS)
_ATTRIBUTES = (
    "env",
    "spec",
    "_cached_spec",
    "render_mode",
    "metadata",
    "_np_random_seed",
    "_running",
)
_KINDS = (*GENERATORS, RunningMeanStd, gym.Env, ModuleType)
_MISSING = object()


def environments_differ(first: AnyEnv, second: AnyEnv) -> bool:
    """Compare the attributes of two environments that were just reset with the same seed."""
    mine, theirs = (
        [x for x in wrapper_stack(env) if type(x).__name__ not in _WRAPPERS]
        for env in (first, second)
    )
    if list(map(type, mine)) != list(map(type, theirs)):
        return True
    for a, b in zip(mine, theirs, strict=True):
        names = (vars(a).keys() | vars(b).keys()).difference(_ATTRIBUTES)
        if differ(*([getattr(x, name, _MISSING) for name in sorted(names)] for x in (a, b))):
            return True
    return False


def differ(first: object, second: object) -> bool:
    """Return whether two values differ at any depth. A tuple equals a list with the same items."""
    pending = [(first, second)]
    seen: dict[tuple[int, int], object] = {}
    while pending and len(seen) < _MAX_PAIRS:
        a, b = pair = pending.pop()
        if a is not b and (id(a), id(b)) not in seen:
            seen[id(a), id(b)] = pair  # Kept, so that no id is used again.
            if (parts := _parts(a, b)) is None:
                return True
            pending += parts
    return bool(pending)


def _parts(a: Raw, b: Raw) -> Iterable[tuple[object, object]] | None:
    """Return the pairs of parts that remain to be compared, or None if the values differ."""
    if isinstance(a, list | tuple | deque) and isinstance(b, list | tuple | deque):
        return zip(a, b, strict=True) if len(a) == len(b) else None
    if type(a) is not type(b):
        return None
    if isinstance(a, _KINDS):
        return ()
    if isinstance(a, Mapping):
        return [(a[key], b[key]) for key in a] if a.keys() == b.keys() else None
    if isinstance(a, MethodType):
        return [(a.__func__, b.__func__)]
    if isinstance(a, FunctionType):
        cells = [[cell.cell_contents for cell in x.__closure__ or ()] for x in (a, b)]
        return zip(*cells, strict=True) if a.__code__ == b.__code__ else None
    if hasattr(a, "equals"):  # A table of pandas or Polars.
        return () if a.equals(b) else None
    if hasattr(a, "__array__") and not isinstance(a, type):
        a, b = np.asarray(a), np.asarray(b)
        if a.dtype == b.dtype == object:
            return [(a.tolist(), b.tolist())]
        return () if (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()) else None
    if type(a).__name__ == "SwigPyObject":  # An address, as in Box2D.
        return ()
    if isinstance(a, type) or (_defines_equality(type(a)) and not is_dataclass(a)):
        return () if a == b or (a != a and b != b) else None
    return [(getattr(a, "__dict__", None), getattr(b, "__dict__", None))]


def _defines_equality(kind: type) -> bool:
    return any("__eq__" in vars(base) for base in kind.__mro__[:-1])
