"""Steps an environment, and checks and converts what `reset` and `step` return."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import NoReturn

import gymnasium as gym
import numpy as np

from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.envs.actions import action_codec, mask_method, spaces_of
from rl_toolkit.envs.sets import Padder, has_sequences, legal_in
from rl_toolkit.envs.spaces import MASK_KEY, Key, Space, Spaces
from rl_toolkit.envs.types import AnyEnv, Env, Info, Raw, Wrapper, wrapper_stack
from rl_toolkit.errors import EnvError, InputError, short_repr
from rl_toolkit.program.ir import Array, DType, Shape, numbers_in

_STEP = "(observation, reward, terminated, truncated, info)"
_OLD_STEP = f"`step` returned four values, as in the old Gym. Gymnasium's returns five: {_STEP}"
# The parts of Gymnasium that unpack, check and batch what an environment returned.
_HANDLERS = {"core.py", "passive_env_checker.py", "wrappers", "vector"}
_PLAIN_NUMBERS = (int, float, np.floating)


def unpack_reset(result: object) -> tuple[Raw, Info]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError(f"`reset` must return (observation, info), but gave {short_repr(result)}")
    return result


def unpack_step(result: Raw) -> tuple[Raw, float, bool, bool, Info]:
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


def as_float(value: Raw) -> float | None:
    """Return a number, a boolean or an array of one element as a float, and None otherwise."""
    if type(value) is not float and not isinstance(value, numbers.Number | np.bool):
        if not hasattr(value, "__array__") or np.size(value := np.asarray(value)) != 1:
            return None
        value = value.item()
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_reward(reward: Raw) -> float:
    if (found := as_float(reward)) is None:
        team = (
            ". A team needs Tuples of spaces, with discrete actions, or PettingZoo's parallel API"
        )
        hint = team if isinstance(reward, list | tuple | dict) else ""
        raise EnvError(f"the reward is {short_repr(reward)}, which is not one number{hint}")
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


def copy_arrays(value: Raw, depth: int = 8) -> Raw:
    """Copy the arrays and containers in a value, since the environment may change them later.

    Other objects are shared: they may refuse to be copied, or hold the whole simulator.
    """
    if isinstance(value, np.ndarray):
        return value.copy()
    if depth and isinstance(value, dict):
        return {key: copy_arrays(item, depth - 1) for key, item in value.items()}
    if depth and type(value) in (list, tuple):
        return type(value)(copy_arrays(item, depth - 1) for item in value)
    return value


def as_env_error(error: Exception) -> EnvError | None:
    """Return an `EnvError` if `error` comes from a breach of Gymnasium's API, or else None.

    A bug in the environment's own code gives None, because the user needs its traceback.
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


def _reset_takes(env: Env, name: str) -> bool:
    parameters = inspect.signature(env.reset).parameters
    return name in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


class _OldResetAdapter(Wrapper):
    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._takes_seed = _reset_takes(env, "seed")

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        if self._takes_seed:
            return self.env.reset(seed=seed)
        if seed is not None:
            gym.Env.reset(self.unwrapped, seed=seed)
            if callable(old_way := getattr(self.unwrapped, "seed", None)):
                old_way(seed)
        return self.env.reset()


def with_full_reset(env: Env) -> Env:
    return (
        env if _reset_takes(env, "seed") and _reset_takes(env, "options") else _OldResetAdapter(env)
    )


def adapt_old_resets(env: AnyEnv) -> None:
    """Adapt an old-style `reset` under wrappers, which always pass `seed` and `options`."""
    for layer in wrapper_stack(env):
        if isinstance(layer, gym.Wrapper) and not isinstance(layer, _OldResetAdapter):
            layer.env = with_full_reset(layer.env)


MAX_REWARD = float(np.finfo(np.float32).max)


class Stepper(ABC):
    """Steps one or more environments, and holds what the next action is chosen from.

    Attributes:
        obs: Copies of the observation's arrays, one per leaf of the space.
        mask: The legal actions as booleans, or None if the environment gives no masks.
        count: The number of steps so far, summed over the sub-environments.
    """

    def __init__(self, spaces: Spaces, branching: bool | None, n_envs: int) -> None:
        self.spaces, self.n_envs = spaces, n_envs
        self.space, self.actions = spaces.observations, action_codec(spaces.actions, branching)
        self.count = 0
        self.obs: list[Array] = []
        self.mask: Array | None = None
        self._info: Info = {}
        self._in_obs = self.space.mask_space is not None
        self._masked: bool | None = None

    @abstractmethod
    def reset(self, seed: int | None = None) -> None:
        """Start a new episode in every sub-environment."""

    @abstractmethod
    def info(self, env_index: int = 0) -> Info:
        """Return a copy of the last `info` of one sub-environment."""

    def choices(self) -> Array | None:
        """Return the mask with shape (n_envs, actions). An ended episode allows every action."""
        mask = self.mask
        mask = None if mask is None else np.atleast_2d(mask | ~mask.any(-1, keepdims=True))
        if self.space.action_set is None:
            return mask
        obs = self.space.join(map(tensor, self.batched_obs()))
        return np.array(legal_in(self.spaces, obs, None if mask is None else tensor(mask)))

    def batched_obs(self) -> list[Array]:
        """Return `obs` with a batch axis."""
        return self.obs

    def _refuse(self, error: Exception, resetting: bool = False) -> NoReturn:
        """Raise an `EnvError` that names the step, or `error` itself if it is the user's bug."""
        cause = error if isinstance(error, InputError) else as_env_error(error)
        if cause is None:
            raise error
        when = f"At step {self.count + self.n_envs}"
        if resetting:
            when = f"On the reset after step {self.count}"
        message = f"{when}, {cause}. This was not stored or learned from."
        raise EnvError(message) from (None if cause is error else error)

    def _expect_mask(self, present: bool, excused: bool) -> None:
        if self._masked is None:
            self._masked = present
        elif present and not self._masked:
            raise EnvError(
                "there is an action mask, but the first `reset` gave none; give one always"
            )
        elif self._masked and not present and not excused:
            raise EnvError(f"info has no '{MASK_KEY}', although earlier steps had one")


class SingleStepper(Stepper):
    """Steps one environment, which may be sub-environment `env_index` of `n_envs`.

    `spaces` take the place of the environment's own. With `any_size`, their sets may have any
    number of items.
    """

    def __init__(
        self,
        env: Env,
        branching: bool | None = None,
        env_index: int = 0,
        n_envs: int = 1,
        *,
        spaces: Spaces | None = None,
        any_size: bool = False,
    ) -> None:
        super().__init__(spaces or spaces_of(env), branching, n_envs)
        self.env, self._which_env = env, f" of environment {env_index}" if n_envs > 1 else ""
        self._read = self._read_next = observation_reader(self.space, any_size=any_size)
        self._method = mask_method(env)
        self._reset = with_full_reset(env).reset
        self.raw: Raw = None  # The observation as the environment gave it.

    def step_into(self, places: list[Array]) -> None:
        """Make `step` write each observation into these arrays instead of allocating new ones."""
        self._read_next = _reader_into(self.space, places)

    def reset(self, seed: int | None = None) -> None:
        try:
            self.observe(*unpack_reset(self._reset(seed=seed)), ended=False)
        except Exception as error:
            self._refuse(error, resetting=True)

    def observe(self, obs: Raw, info: Info, ended: bool) -> None:
        """Adopt the observation of a reset, or of a step that other code took."""
        self.raw = obs
        self.obs, self.mask = self._read(obs), self._read_mask(info, ended)

    def step(self, action: Raw) -> tuple[float, bool, bool]:
        """Take an action in the environment's own form. Return reward, terminated and truncated."""
        try:
            self.raw, reward, terminated, truncated, info = unpack_step(self.env.step(action))
            if not -MAX_REWARD <= reward <= MAX_REWARD:
                raise EnvError(f"the reward{self._which_env} is {reward}")
            obs = self._read_next(self.raw)
            if self._masked or MASK_KEY in info:
                self.mask = self._read_mask(info, terminated or truncated)
        except Exception as error:
            self._refuse(error)
        self.obs, self._info = obs, info
        self.count += self.n_envs
        return reward, terminated, truncated

    def batched_obs(self) -> list[Array]:
        return [x[None] for x in self.obs]

    def info(self, env_index: int = 0) -> Info:
        copy: Info = copy_arrays(self._info) if self._info else {}
        return copy

    def _read_mask(self, info: Info, ended: bool) -> Array | None:
        given = self.raw[MASK_KEY] if self._in_obs else info.get(MASK_KEY)
        if given is None and self._method:
            given = self._method()
        self._expect_mask(given is not None, ended)
        if given is None:
            return np.ones(self.actions.n, bool) if self._masked else None
        mask = self.actions.mask(given)
        if not ended and not mask.any():
            raise EnvError("the action mask allows no action, but the episode has not ended")
        return mask


Reader = Callable[[Raw], list[Array]]


def _is_short_vector(shape: Shape, dtype: DType) -> bool:
    """Return whether summing such an array in Python is faster than any NumPy call."""
    return len(shape) == 1 and shape[0] <= 64 and dtype.kind == "f"


def observation_reader(space: Space, *batch: int, any_size: bool = False) -> Reader:
    """Return a function that checks an observation against `space`, and copies it into arrays.

    The function returns one array for each leaf of the space, with `batch` as its leading axes.
    It pads each Sequence, which may exceed the rows of `space` only with `any_size`.
    """
    if not has_sequences(space):
        return _array_reader(space, batch)
    pad, reader_for = Padder(space, any_size), functools.cache(_array_reader)

    def read(obs: Raw) -> list[Array]:
        padded_space, padded = pad(obs)
        return reader_for(padded_space, batch)(padded)

    return read


def _array_reader(space: Space, batch: Shape) -> Reader:
    readers = [_leaf_reader(path, leaf, batch) for path, leaf in space.leaves()]
    shape, dtype = batch + space.shape, space.storage if not space.children else None

    def read(obs: Raw) -> list[Array]:
        try:
            leaves = space.split(obs)
        except InputError:
            raise EnvError(f"the observation {short_repr(obs)} is not in {space}") from None
        return [reader(leaf) for reader, leaf in zip(readers, leaves, strict=True)]

    def read_short_vector(obs: Raw) -> list[Array]:
        usual = type(obs) is np.ndarray and obs.dtype is dtype and obs.shape == shape
        return [obs.copy() if usual and math.isfinite(sum(obs.tolist())) else readers[0](obs)]

    if space.children:
        return read
    return (
        read_short_vector if _is_short_vector(shape, space.storage) else lambda x: [readers[0](x)]
    )


def _reader_into(space: Space, arrays: list[Array]) -> Reader:
    """Return a reader that fills and returns `arrays`, and allocates no new ones."""
    read = observation_reader(space)

    def fill(obs: Raw) -> list[Array]:
        for array, leaf in zip(arrays, read(obs), strict=True):
            array[...] = leaf
        return arrays

    if space.children or not _is_short_vector(space.shape, space.storage):
        return fill
    view = arrays[0].data

    def fill_short_vector(obs: Raw) -> list[Array]:
        try:
            view[:] = obs  # A memoryview accepts only its own shape and dtype.
        except (TypeError, ValueError):
            return fill(obs)
        return arrays if math.isfinite(sum(view.tolist())) else fill(obs)

    return fill_short_vector


def _leaf_reader(path: tuple[Key, ...], space: Space, batch: Shape) -> Callable[[Raw], Array]:
    shape, dtype = batch + space.shape, space.storage
    name = "the observation" + "".join(f"[{key!r}]" for key in path)
    is_float = dtype.kind == "f"
    low = np.reshape(space.starts, space.shape) if space.starts else None
    high = None if low is None else low + np.reshape(space.sizes, space.shape)
    states = (
        range(int(low), int(high)) if low is not None and high is not None and not shape else None
    )

    def read(value: Raw) -> Array:
        try:
            array = np.array(value)
            if array.dtype != dtype:
                array = numbers_in(array)
                if array.dtype.kind not in "biuf":
                    raise TypeError
                with np.errstate(all="ignore"):
                    array, given = array.astype(dtype), array
                if not is_float and not np.array_equal(array, given):
                    raise TypeError
        except (TypeError, ValueError):
            raise EnvError(f"{name} is {short_repr(value)}, which is not in {space}") from None
        if array.shape != shape:
            raise EnvError(
                f"{name} has shape {array.shape}, but its space has {shape}: {short_repr(value)}"
            )
        if is_float:
            if not np.isfinite(array).all():
                at = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
                raise EnvError(f"{name} holds {array[at]} at index {at}: {short_repr(value)}")
        elif low is not None and not (
            array.item() in states if states else ((array >= low) & (array < high)).all()
        ):
            raise EnvError(f"{name} is {short_repr(value)}, which is outside {space}")
        return array

    return read
