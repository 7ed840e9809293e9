"""Creates a vector environment from any environment that works alone."""

import inspect
import multiprocessing
import os
import pickle
import signal
from dataclasses import dataclass
from typing import NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_toolkit.envs.actions import action_codec, own_observation_space, spaces_of
from rl_toolkit.envs.codecs.continuous import discrete_part
from rl_toolkit.envs.factory import EnvFactory
from rl_toolkit.envs.games import GameEnv
from rl_toolkit.envs.snapshot import EpisodeRecorder
from rl_toolkit.envs.spaces import MASK_KEY
from rl_toolkit.envs.stepping import as_env_error, copy_arrays, observation_reader
from rl_toolkit.envs.tensor.adapters import TensorVectorEnv, tensor_task_of
from rl_toolkit.envs.types import AnyEnv, AnyVectorEnv, Env, Info, Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.settings import conflict

_OPAQUE_KEY = "sealed"
_FINAL_KEYS = "final_obs", "final_info"
_MIN_NATIVE_ENVS = 10  # A step of native CartPole costs as much as this many single ones.


def vectorize(factory: EnvFactory, n: int, mode: str, began_native: bool = False) -> AnyVectorEnv:
    """Return `n` sub-environments. Mode "auto" uses a native vector form if that is faster.

    A resumed run that `began_native` stays native, since the two forms draw different episodes.
    """
    spec, pays = factory.registration(), began_native or n >= _MIN_NATIVE_ENVS
    if mode == "auto" and spec and pays and _is_native(factory, spec):
        return gym.make_vec(spec.id, n, **factory.arguments())
    remote = mode == "async"
    makers = [_SubEnvFactory(factory, env_index, remote, spec) for env_index in range(n)]
    if remote:
        return _in_processes(makers)
    first = makers[0]()
    if mode == "auto" and (task := tensor_task_of(first.env)):
        return TensorVectorEnv(task.env, n, task.limit, first.env.spec)
    return SequentialVectorEnv([lambda: first, *makers[1:]], autoreset_mode=AutoresetMode.SAME_STEP)


def _in_processes(makers: list["_SubEnvFactory"]) -> AsyncVectorEnv:
    if multiprocessing.current_process().daemon:
        raise InputError(
            "Async environments need processes of their own, which a daemon process such as a "
            "`multiprocessing.Pool` worker cannot start. Set `vectorization` to sync, or use "
            "`concurrent.futures.ProcessPoolExecutor`."
        )
    try:
        return AsyncVectorEnv(makers, context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    except (ConnectionError, EOFError) as error:
        raise InputError(
            "The processes of the async environments died as they started. Each of them imports "
            'your script, so put its work under `if __name__ == "__main__":`, or set '
            "`vectorization` to sync."
        ) from error


class SequentialVectorEnv(SyncVectorEnv):
    """A sync vector environment of ours, whose sub-environments a trainer may step directly."""

    @property
    def sub_envs(self) -> list[Env]:
        return [x.env for x in self.envs if isinstance(x, SubEnv)]


def _is_native(factory: EnvFactory, spec: EnvSpec) -> bool:
    """Return whether Gymnasium has a vector form of the environment that takes its arguments."""
    entry, arguments = spec.vector_entry_point, factory.arguments()
    if factory.wrappers or not (isinstance(entry, str) and entry.startswith("gymnasium.")):
        return False
    known = inspect.signature(load_env_creator(entry)).parameters.keys()
    return arguments.keys() <= known and arguments.get("max_episode_steps", 1) not in (-1, None)


@dataclass
class _SubEnvFactory:
    factory: EnvFactory
    env_index: int
    remote: bool
    registration: EnvSpec | None

    def __call__(self) -> "SubEnv":
        if self.remote and multiprocessing.current_process().name.startswith("Worker<"):
            # Signals reach the whole process group, but the trainer decides when to stop.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if hasattr(os, "setpgrp"):
                os.setpgrp()
            if self.registration:  # A new process has not run the user's `register`.
                gym.registry.setdefault(self.registration.id, self.registration)
        env = self.factory()
        if isinstance(env, VectorEnv):
            raise conflict(
                "the factory makes a vector environment, and not a single one.", n_envs=None
            )
        if self.remote and isinstance(env, GameEnv):
            raise InputError("A game's opponents are in this process, so it cannot be async.")
        return SubEnv(env, self.env_index)


class SubEnv(EpisodeRecorder):
    """Checks a sub-environment's results, and wraps its `info`, before Gymnasium batches them.

    Batching assumes exact dtypes, and values in `info` that never change their shape.
    """

    def __init__(self, env: Env, env_index: int = 0) -> None:
        super().__init__(env, env_index)
        self._space, actions = spaces_of(env)
        self._read = observation_reader(self._space)
        self._own_actions = action_codec(actions, None)
        self.observation_space = self._space.to_gymnasium()
        self._usual_array = self.observation_space.shape, self.observation_space.dtype
        self._is_one_state = isinstance(self.observation_space, gym.spaces.Discrete)
        self.own_observation_space = own_observation_space(env)
        self.metadata = dict(env.metadata)  # A vector environment writes to it.

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        try:
            obs, info = super().reset(seed=seed, options=options)
        except Exception as error:
            _raise_plainly(error)
        return self._batchable(obs), self._with_mask_only(info)

    def step(self, action: Raw) -> tuple[Raw, float, bool, bool, Info]:
        try:
            obs, reward, terminated, truncated, info = super().step(action)
        except Exception as error:
            _raise_plainly(error)
        if info:
            info = {_OPAQUE_KEY: _OpaqueInfo(info), **self._with_mask_only(info)}
        return self._batchable(obs), reward, terminated, truncated, info

    def _batchable(self, obs: Raw) -> Raw:
        """Convert an unusual observation. Usual ones pass, since the batch is checked later."""
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._usual_array:
            return obs
        if type(obs) is int and self._is_one_state:
            return obs
        return self._space.join(self._read(obs))

    def _with_mask_only(self, info: Info) -> Info:
        if (mask := info.get(MASK_KEY)) is None or self._space.mask_space:
            return {}
        discrete = discrete_part(self._own_actions)
        sizes = discrete.sizes if discrete else ()
        if len(sizes) > 1:  # How to read it depends on the agent.
            return {MASK_KEY: _OpaqueInfo(copy_arrays({MASK_KEY: mask}))}
        usual = type(mask) is np.ndarray and mask.shape == sizes and mask.itemsize == 1
        return {MASK_KEY: mask if usual else self._own_actions.mask(mask)}


def _raise_plainly(error: Exception) -> NoReturn:
    """Explain an error here, since the traceback that explains it stays in a worker process."""
    raise as_env_error(error) or error


@dataclass
class _OpaqueInfo:
    info: Info

    def __reduce__(self) -> tuple[type, tuple[Info]]:
        return _OpaqueInfo, ({key: _picklable(value) for key, value in self.info.items()},)


def _picklable(value: object) -> object:
    """Return `value`, or its repr if it cannot be sent out of a worker process."""
    try:
        pickle.dumps(value)
    except Exception:
        return short_repr(value)
    return value


def mask_in(entry: Raw) -> Raw:
    """Return one sub-environment's mask, given its entry in a vector environment's `info`."""
    return entry.info[MASK_KEY] if isinstance(entry, _OpaqueInfo) else entry


def sub_env_info(batched: Info, env_index: int, n_envs: int) -> Info:
    """Return one sub-environment's `info`. In `batched`, a key `_x` marks who gave `x`."""
    sealed = batched.get(_OPAQUE_KEY)
    if sealed is not None and isinstance(sealed[env_index], _OpaqueInfo):
        return dict(sealed[env_index].info)
    own: Info = {}
    for key, value in batched.items():
        is_marker = isinstance(key, str) and key.startswith("_") and key[1:] in batched
        given = None if is_marker or key in _FINAL_KEYS else batched.get(f"_{key}")
        is_absent = given is not None and not given[env_index]
        if is_marker or key in _FINAL_KEYS or is_absent:
            continue
        if isinstance(value, dict):
            own[key] = sub_env_info(value, env_index, n_envs)
        else:
            per_env = isinstance(value, np.ndarray) and value.shape[:1] == (n_envs,)
            own[key] = value[env_index] if per_env else value
    return own


def game_envs_in(env: AnyEnv) -> list[GameEnv]:
    """Return the sub-environments that are games."""
    sub_envs = env.sub_envs if isinstance(env, SequentialVectorEnv) else [env]
    return [x for x in sub_envs if isinstance(x, GameEnv)]


def first_of(env: AnyEnv) -> AnyEnv:
    """Return the first sub-environment if it can be stepped alone, or else `env` itself."""
    return env.sub_envs[0] if isinstance(env, SequentialVectorEnv) else env
