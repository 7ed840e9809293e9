"""Looks for a difference between two environments, or two values that configure one."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from types import FunctionType, MethodType, ModuleType

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from rl_toolkit.envs.attributes import GENERATORS
from rl_toolkit.envs.blueprints import SIDE_EFFECTS
from rl_toolkit.envs.kinds import Raw, SomeEnv, layers

_MAX_PAIRS = 1_000_000
# None of these changes the task.
_WRAPPERS = (*SIDE_EFFECTS, "PassiveEnvChecker", "OrderEnforcing", "RecordEpisodeStatistics")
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


def environments_differ(first: SomeEnv, second: SomeEnv) -> bool:
    """Both should just have been reset with one seed. What lives in native code is not seen."""
    mine, theirs = (
        [x for x in layers(env) if type(x).__name__ not in _WRAPPERS] for env in (first, second)
    )
    if list(map(type, mine)) != list(map(type, theirs)):
        return True
    for a, b in zip(mine, theirs, strict=True):
        names = (vars(a).keys() | vars(b).keys()).difference(_ATTRIBUTES)
        if differ(*([getattr(x, name, _MISSING) for name in sorted(names)] for x in (a, b))):
            return True
    return False


def differ(first: object, second: object) -> bool:
    """Whether they differ anywhere, to any depth. A tuple may stand for a list."""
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
    """The pairs that remain to be compared, or None if the two differ already."""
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
