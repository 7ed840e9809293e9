"""Reads what `reset` and `step` return, in the forms that people write, or says what is wrong."""

import numbers
import traceback
from collections.abc import Mapping
from pathlib import PurePath

import numpy as np

from rl_toolkit.envs.kinds import Info, Raw
from rl_toolkit.errors import EnvError, short_repr

_STEP = "(observation, reward, terminated, truncated, info)"
_OLD_STEP = f"`step` returned four values, as in the old Gym. Gymnasium's returns five: {_STEP}"
# The parts of Gymnasium that unpack, check and batch what an environment returned.
_HANDLERS = {"core.py", "passive_env_checker.py", "wrappers", "vector"}
_PLAIN_NUMBERS = (int, float, np.floating)


def reset_result(result: object) -> tuple[Raw, Info]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError(f"`reset` must return (observation, info), but gave {short_repr(result)}")
    return result


def step_result(result: Raw) -> tuple[Raw, float, bool, bool, Info]:
    try:
        obs, reward, terminated, truncated, info = result
    except (TypeError, ValueError):
        old = isinstance(result, tuple | list) and len(result) == 4
        problem = _OLD_STEP if old else f"`step` must return {_STEP}, but gave {short_repr(result)}"
        raise EnvError(problem) from None
    if type(reward) is not float:
        reward = float(reward) if isinstance(reward, _PLAIN_NUMBERS) else as_reward(reward)
    if type(terminated) is not bool:
        terminated = _as_flag("terminated", terminated)
    if type(truncated) is not bool:
        truncated = _as_flag("truncated", truncated)
    return obs, reward, terminated, truncated, info if type(info) is dict else _as_info(info)


def as_number(value: Raw) -> float | None:
    """A number, a boolean or an array of one such, as a float. None for anything else."""
    if not isinstance(value, numbers.Number | np.bool):
        if not hasattr(value, "__array__") or np.size(value := np.asarray(value)) != 1:
            return None
        value = value.item()
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_reward(reward: Raw) -> float:
    if (found := as_number(reward)) is None:
        raise EnvError(f"the reward is {short_repr(reward)}, which is not one number")
    return found


def _as_flag(name: str, value: Raw) -> bool:
    try:
        return bool(value)
    except ValueError:
        raise EnvError(f"`{name}` is {short_repr(value)}, which is not one boolean") from None


def _as_info(info: Raw) -> Info:
    if isinstance(info, Mapping):
        return dict(info)
    return {} if info is None else {"info": info}


def detached(value: Raw, depth: int = 8) -> Raw:
    """A copy of the arrays and containers in a value, which an environment may go on to change.

    Other objects are shared: they may refuse to be copied, or hold the whole simulator.
    """
    if isinstance(value, np.ndarray):
        return value.copy()
    if depth and isinstance(value, dict):
        return {key: detached(item, depth - 1) for key, item in value.items()}
    if depth and type(value) in (list, tuple):
        return type(value)(detached(item, depth - 1) for item in value)
    return value


def explained(error: Exception) -> EnvError | None:
    """The cause, if `error` is a breach of the contract that Gymnasium or Python met before us.

    A bug in the environment's own code is not: its traceback is what the user needs.
    """
    text = str(error)
    if isinstance(error, EnvError):
        return error
    if isinstance(error, AttributeError) and isinstance(error.obj, np.random.Generator):
        return EnvError(
            f"the environment asked its generator for `{error.name}`, as in the old Gym. "
            "`np_random` is now a numpy.random.Generator, which has `integers` and `random`"
        )
    frames = [
        (PurePath(x.filename).parts, x.name) for x in traceback.extract_tb(error.__traceback__)
    ]
    path, function = [x for x in frames if "numpy" not in x[0]][-1]
    # An async environment raises its workers' errors again, whoever's they were.
    if "gymnasium" not in path or not _HANDLERS & set(path[-3:]) or function == "_raise_if_errors":
        return None
    if "expected 5, got 4" in text:
        return EnvError(_OLD_STEP)
    if "reset() got an unexpected keyword" in text:
        advice = "Write `def reset(self, *, seed=None, options=None)`, or pass the id or the class"
    elif "vector" in path[-3:]:
        advice = "Pass a function that makes one environment, and set `n_envs`"
    else:
        advice = f"`reset` returns (observation, info), and `step` {_STEP}"
    return EnvError(f"Gymnasium's `{function}` could not use the environment: {error!r}. {advice}")
