"""Checks that a tensor environment's methods depend only on their arguments and its settings."""

import pickle
import random
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.calls import trace_call
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.dependencies import Dependencies
from rl_toolkit.autodiff.jit import Jit
from rl_toolkit.autodiff.random import PerEnvStreams
from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.envs.actions import action_codec, spaces_of
from rl_toolkit.envs.types import TensorEnvLike
from rl_toolkit.errors import EnvError, TraceError
from rl_toolkit.program.ir import INT64

_N_ENVS = 8
_DRAW_FROM_ARGUMENT = "Draw only from the argument `random`, since compiled code repeats others."
_KEEP_IN_STATE = "Keep all that changes in the state: compiled code would not change the object."


def require_pure(env: TensorEnvLike) -> None:
    """Raise an `EnvError` if compiled code would freeze something that changes in eager code."""
    name, streams = type(env).__name__, PerEnvStreams(_N_ENVS)
    actions = action_codec(spaces_of(env).actions, None)
    first = actions.decode(tensor(actions.sample(np.zeros((_N_ENVS, *actions.shape)), None)))
    action = trees.map_leaves(lambda x: x if x.dtype.kind == "f" else x.astype(INT64), first)
    with scope(grad_enabled=False):
        state = env.start(_N_ENVS, streams)
        calls: dict[str, tuple[Tree, ...]] = {
            "start": (_N_ENVS, streams),
            "observe": (state,),
            "action_mask": (state,),
            "info": (state,),
            "step": (state, action, streams),
        }
        for method, arguments in calls.items():
            if problem := _impurity(getattr(env, method), arguments, streams):
                raise EnvError(f"`{method}` of {name} {problem}")


def _impurity(
    method: Callable[..., Tree], arguments: tuple[Tree, ...], streams: PerEnvStreams
) -> str | None:
    """Return the rest of a sentence that says why the method is not pure, or None if it is."""

    def result() -> list[bytes]:
        streams.assign(np.arange(_N_ENVS + 1))
        with suppress(IndexError):  # The action may be an illegal one.
            leaves = trees.leaves_of(method(*arguments))
            return [np.asarray(x).tobytes() for x in leaves]
        return []

    first = result()  # This call may fill a cache, which is harmless.
    found = Dependencies([streams, method], {})
    generators = _generator_states(found)
    second = result()
    if _generator_states(found) != generators:
        return f"draws random numbers from NumPy or Python. {_DRAW_FROM_ARGUMENT}"
    with suppress(TraceError, IndexError):  # Code that cannot be traced runs eagerly.
        if not all(guard() for guard in found.guards):
            compiled = Jit(method)
            if all(compiled.call_for(*arguments).unstable_traces for _ in range(2)):
                return f"changes a Python value, and differs from call to call. {_KEEP_IN_STATE}"
        elif not _traces_agree(method, arguments, found):
            return f"computes something else each time that it runs. {_DRAW_FROM_ARGUMENT}"
    if first != second:
        return (
            "gave two results for the same state and random numbers. "
            f"{_DRAW_FROM_ARGUMENT} {_KEEP_IN_STATE}"
        )
    return None


def _generator_states(found: Dependencies) -> bytes:
    """Return the states of the global random generators, and of those that the code can reach."""
    own = [x for x in found.generators if not isinstance(x, random.SystemRandom)]  # It has none.
    return pickle.dumps([np.random.get_state(), random.getstate(), own])


def _traces_agree(
    method: Callable[..., Tree], arguments: tuple[Tree, ...], found: Dependencies
) -> bool:
    leaves: list[object] = []
    treedef = trees.flatten((arguments, {}), leaves)
    first, second = (trace_call(method, treedef, leaves, found) for _ in range(2))
    return first.equals(found, second, found)
