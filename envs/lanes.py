"""Makes a vector of environments, which works with any environment that works alone."""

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

from rl_toolkit.envs.actions import actions_of, spaces_of
from rl_toolkit.envs.blueprints import Blueprint
from rl_toolkit.envs.games import Seat
from rl_toolkit.envs.kinds import Env, Info, Lanes, Raw, SomeEnv
from rl_toolkit.envs.recording import Recorder
from rl_toolkit.envs.results import detached, explained
from rl_toolkit.envs.spaces import MASK_KEY, left_out
from rl_toolkit.envs.tensors.adapters import TensorVector, tensor_rules
from rl_toolkit.errors import InputError, short_repr

_SEALED = "sealed"
_NATIVE_FROM = 10  # A step of native CartPole costs as much as this many single ones.


def vectorize(factory: Blueprint, n: int, mode: str, began_native: bool = False) -> Lanes:
    """Mode "auto" takes a native vector form where that is quicker, and else "sync".

    A resumed run that `began_native` stays so, since the two draw different episodes.
    """
    spec, pays = factory.registration(), began_native or n >= _NATIVE_FROM
    if mode == "auto" and spec and pays and _is_native(factory, spec):
        return gym.make_vec(spec.id, n, **factory.arguments())
    remote = mode == "async"
    makers = [_Member(factory, lane, remote, spec) for lane in range(n)]
    if remote:
        return AsyncVectorEnv(makers, context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    first = makers[0]()
    if mode == "auto" and (rules := tensor_rules(first.env)):
        return TensorVector(rules.env, n, rules.limit, first.env.spec)
    return InTurn([lambda: first, *makers[1:]], autoreset_mode=AutoresetMode.SAME_STEP)


class InTurn(SyncVectorEnv):
    """One that was made here, so that a trainer may step its members without it."""

    @property
    def members(self) -> list[Env]:
        return [lane.env for lane in self.envs if isinstance(lane, Lane)]


def _is_native(blueprint: Blueprint, spec: EnvSpec) -> bool:
    """Whether Gymnasium has a vector form of it, in which its arguments mean the same."""
    entry, arguments = spec.vector_entry_point, blueprint.arguments()
    if blueprint.wrappers or not (isinstance(entry, str) and entry.startswith("gymnasium.")):
        return False
    known = inspect.signature(load_env_creator(entry)).parameters.keys()
    return arguments.keys() <= known and arguments.get("max_episode_steps", 1) not in (-1, None)


@dataclass
class _Member:
    factory: Blueprint
    lane: int
    remote: bool
    registration: EnvSpec | None

    def __call__(self) -> "Lane":
        if self.remote and multiprocessing.current_process().name.startswith("Worker<"):
            # Signals reach the whole process group, but the trainer decides when to stop.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if hasattr(os, "setpgrp"):
                os.setpgrp()
            if self.registration:  # A new process has not run the user's `register`.
                gym.registry.setdefault(self.registration.id, self.registration)
        env = self.factory()
        if isinstance(env, VectorEnv):
            raise InputError("With `n_envs`, a factory must make one environment at a time.")
        if self.remote and isinstance(env, Seat):
            raise InputError("A game's opponents are in this process, so it cannot be async.")
        return Lane(env, self.lane)


class Lane(Recorder):
    """Gives Gymnasium only what it can batch: arrays of the space's dtypes, and a sealed `info`."""

    def __init__(self, env: Env, lane: int = 0) -> None:
        super().__init__(env, lane)
        self._space, actions = spaces_of(env)
        self._read, self._own_actions = self._space.reader(), actions_of(actions, None)
        self.observation_space = self._space.unbounded()
        self._usual_array = self.observation_space.shape, self.observation_space.dtype
        self._is_one_state = isinstance(self.observation_space, gym.spaces.Discrete)
        self.left_out = list(left_out(env.observation_space))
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
            info = {_SEALED: _Sealed(info), **self._with_mask_only(info)}
        return self._batchable(obs), reward, terminated, truncated, info

    def _batchable(self, obs: Raw) -> Raw:
        """The usual forms pass at once, as their values are checked in the batch."""
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._usual_array:
            return obs
        if type(obs) is int and self._is_one_state:
            return obs
        return self._space.join(self._read(obs))

    def _with_mask_only(self, info: Info) -> Info:
        if (mask := info.get(MASK_KEY)) is None or self._space.mask_space:
            return {}
        sizes = self._own_actions.sizes
        if len(sizes) > 1:  # How to read it depends on the agent.
            return {MASK_KEY: _Sealed(detached({MASK_KEY: mask}))}
        usual = type(mask) is np.ndarray and mask.shape == sizes and mask.itemsize == 1
        return {MASK_KEY: mask if usual else self._own_actions.mask(mask)}


def _raise_plainly(error: Exception) -> NoReturn:
    """The cause is read from the traceback, which does not leave a worker's process."""
    raise explained(error) or error


@dataclass
class _Sealed:
    info: Info

    def __reduce__(self) -> tuple[type, tuple[Info]]:
        return _Sealed, ({key: _portable(value) for key, value in self.info.items()},)


def _portable(value: object) -> object:
    """What cannot leave a worker's process arrives as text."""
    try:
        pickle.dumps(value)
    except Exception:
        return short_repr(value)
    return value


def mask_in(entry: Raw) -> Raw:
    """One lane's mask, from its entry in a vector's `info`."""
    return entry.info[MASK_KEY] if isinstance(entry, _Sealed) else entry


def info_of_lane(batched: Info, lane: int, lanes: int) -> Info:
    """One environment's `info`, from that of a vector. A key `_x` says which lanes gave `x`."""
    sealed = batched.get(_SEALED)
    if sealed is not None and isinstance(sealed[lane], _Sealed):
        return dict(sealed[lane].info)
    own: Info = {}
    for key, value in batched.items():
        is_marker = isinstance(key, str) and key.startswith("_") and key[1:] in batched
        given = batched.get(f"_{key}")
        if is_marker or key in ("final_obs", "final_info") or not (given is None or given[lane]):
            continue
        if isinstance(value, dict):
            own[key] = info_of_lane(value, lane, lanes)
        else:
            per_lane = isinstance(value, np.ndarray) and value.shape[:1] == (lanes,)
            own[key] = value[lane] if per_lane else value
    return own


def seats_in(env: SomeEnv) -> list[Seat]:
    """One for each lane of a game, and none for any other environment."""
    members = env.members if isinstance(env, InTurn) else [env]
    return [x for x in members if isinstance(x, Seat)]
