"""Saves and restores an environment for a checkpoint, by replaying its current episode.

Pickling would silently lose the state of Box2D and Atari.
"""

import hashlib
import random
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np

from rl_toolkit.envs.actions import action_space_of, mask_method
from rl_toolkit.envs.spaces import MASK_KEY
from rl_toolkit.envs.stepping import copy_arrays, unpack_reset, unpack_step, with_full_reset
from rl_toolkit.envs.types import Env, Info, Raw, Wrapper, wrapper_stack
from rl_toolkit.program.ir import Array, numbers_in
from rl_toolkit.storage.archive import Document

_MAX_ATTRIBUTE_BYTES = 1 << 20
_NUMBERS = (bool, int, float)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def _describe_attribute(value: object) -> Document | None:
    """Return a number, array, generator or running mean as plain data, and None for the rest."""
    if type(value) in _NUMBERS:
        return {"number": value}
    if isinstance(value, np.ndarray | np.generic):
        storable = value.dtype.kind in "biuf" and value.itemsize <= 8 and value.dtype.isnative
        if storable and value.nbytes <= _MAX_ATTRIBUTE_BYTES:
            return {"array" if isinstance(value, np.ndarray) else "scalar": np.array(value)}
    if isinstance(value, np.random.Generator):
        return {"generator": value.bit_generator.state}
    if isinstance(value, np.random.RandomState):
        return {"legacy": value.get_state(legacy=False)}
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return {"python": value.getstate()}
    if isinstance(value, gym.wrappers.utils.RunningMeanStd):
        return {"statistics": plain_attributes(value)}
    return None


def plain_attributes(owner: object, *names: str) -> Document:
    """Return the named attributes, or by default all, that can be saved as plain data."""
    values = {name: getattr(owner, name, None) for name in names} if names else vars(owner)
    return {name: plain for name, x in values.items() if (plain := _describe_attribute(x))}


def set_attributes(owner: object, saved: Document) -> None:
    for name, plain in saved.items():
        ((kind, value),) = plain.items()
        current = vars(owner).get(name)
        if not (current is None or isinstance(current, tuple) or _describe_attribute(current)):
            continue
        if kind == "array" and _fits(current, value):
            current[...] = value
        elif kind in ("number", "array", "scalar"):
            if type(getattr(type(owner), name, None)) in (*_NUMBERS, type(None)):
                vars(owner)[name] = value[()] if kind == "scalar" else value
        elif isinstance(current, np.random.Generator):
            current.bit_generator.state = value
        elif isinstance(current, np.random.RandomState):
            current.set_state(value)
        elif isinstance(current, random.Random):
            current.setstate((value[0], tuple(value[1]), value[2]))
        elif current is not None:
            set_attributes(current, value)


def _fits(current: object, value: Array) -> TypeGuard[Array]:
    return (
        isinstance(current, np.ndarray)
        and current.flags.writeable
        and (current.shape, current.dtype) == (value.shape, value.dtype)
    )


MAX_REPEATED_STEPS = 100_000
NOT_REPRODUCIBLE = "the same actions gave another episode, so it has state besides its generators"
_SUMMED = (float, int, np.number)  # Stored outcomes count no other kind of reward.


def _digest(value: Raw) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: (type(key).__name__, key))
        return _digest(tuple(value[key] for key in keys))
    if isinstance(value, tuple):
        return hashlib.sha256("".join(map(_digest, value)).encode()).hexdigest()
    try:
        array = numbers_in(np.asarray(value))
    except (TypeError, ValueError):
        array = np.array(None)
    # The bytes of other objects would be their addresses.
    return hashlib.sha256(b"" if array.dtype == object else array.tobytes()).hexdigest()


class EpisodeRecorder(Wrapper):
    """Records the generator states and actions that replay the current episode."""

    def __init__(self, env: Env, env_index: int = 0) -> None:
        super().__init__(env)
        self._env_index = env_index
        self._method, self._reset = mask_method(env), with_full_reset(env).reset
        self._layers = wrapper_stack(env)
        self._generators: list[tuple[int, str]] = []  # The layer and name of each.
        self._start: Document = {}
        self._actions: list[Raw] = []
        self.last_obs: Raw = None
        self.total_reward = 0.0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        if not self._start:
            self._find_generators()
        states = [(i, plain_attributes(self._layers[i], name)) for i, name in self._generators]
        self._start = {"seed": seed, "generators": states}
        if seed is None and (emulator := getattr(self.unwrapped, "ale", None)):
            state = emulator.cloneState(include_rng=True).__getstate__()
            self._start["emulator"] = np.frombuffer(state, np.uint8)
        self._actions, self.total_reward = [], 0.0
        # A wrapper that passes on whatever it is given may wrap a `reset` that takes no options.
        result = self._reset(seed=seed, options=options) if options else self._reset(seed=seed)
        self.last_obs, info = unpack_reset(result)
        if seed is not None:
            self._find_generators()
        return self.last_obs, self._with_mask(info) if self._method else info

    def step(self, action: Raw) -> tuple[Raw, float, bool, bool, Info]:
        # The environment may change the arrays that it is given.
        kept = action if type(action) is np.int64 else copy_arrays(action)
        result = self.env.step(action)
        self.last_obs, reward, terminated, truncated, info = unpack_step(result)
        if terminated or truncated:
            # A vector environment may reset, and so overwrite these, before anyone reads them.
            self.last_obs, info = copy_arrays(self.last_obs), copy_arrays(info)
        if len(self._actions) <= MAX_REPEATED_STEPS:
            self._actions.append(kept)
            self.total_reward += result[1] if isinstance(result[1], _SUMMED) else 0
        if self._method:
            info = self._with_mask(info)
        return self.last_obs, reward, terminated, truncated, info

    def _with_mask(self, info: Info) -> Info:
        # A vector environment resets before anyone else could ask for the last state's mask.
        assert self._method
        return (
            info | {MASK_KEY: copy_arrays(self._method())} if info.get(MASK_KEY) is None else info
        )

    def _find_generators(self) -> None:
        _ = self.np_random  # Gymnasium makes it on first use.
        self._generators = [
            (i, name)
            for i, layer in enumerate(self._layers)
            for name, value in vars(layer).items()
            if isinstance(value, GENERATORS)
        ]

    def _outcome(self) -> str:
        generator = getattr(self.np_random, "bit_generator", None)  # An older kind has none.
        state = repr(generator.state) if generator else ""
        return _digest((self.last_obs, float(self.total_reward), state))

    def _stacked(self, actions: list[Raw]) -> Array | list[Array]:
        """Return the actions as one array, or as one for each leaf of a Tuple or Dict."""
        space = action_space_of(self.action_space)
        if not space.children:
            return np.array(actions)
        return [np.array(leaf) for leaf in zip(*map(space.split, actions), strict=True)]

    def snapshot(self) -> Document:
        return {
            "start": self._start,
            "actions": self._stacked(self._actions),
            "outcome": self._outcome(),
            "attributes": [plain_attributes(layer) for layer in self._layers],
        }

    def snapshot_before_failure(self, steps: int) -> Document:
        """Return a snapshot from before a failed step. The caller must verify its outcome."""
        actions = self._stacked(self._actions[:steps])
        return {"start": self._start, "actions": actions, "outcome": None, "attributes": []}

    def restore(self, snapshots: list[Document]) -> str | None:
        """Replay this sub-environment's snapshot. Return the reason if that is not exact."""
        saved = snapshots[self._env_index]
        problem = self._play(saved)
        for layer, values in zip(self._layers, saved["attributes"], strict=False):
            set_attributes(layer, values)
        return problem

    def _play(self, saved: Document) -> str | None:
        start, actions = saved["start"], saved["actions"]
        if isinstance(actions, list):
            actions = list(map(action_space_of(self.action_space).join, zip(*actions, strict=True)))
        if len(actions) > MAX_REPEATED_STEPS:
            return f"its episode is longer than the {MAX_REPEATED_STEPS:,} steps that are replayed"
        self.reset(seed=self._rewind_to(start))
        for i, action in enumerate(actions, 1):
            if any(self.step(action)[2:4]) and i < len(actions):
                break
        return None if saved["outcome"] in (None, self._outcome()) else NOT_REPRODUCIBLE

    def rewind(self) -> int | None:
        """Prepare to repeat the last `reset`, and return the seed to pass to it."""
        return self._rewind_to(self._start)

    def _rewind_to(self, start: Document) -> int | None:
        if "random" in start:  # Checkpoints without "generators" have this one alone.
            self.np_random.bit_generator.state = start["random"]
        for i, state in start.get("generators", ()):
            set_attributes(self._layers[i], state)
        if "emulator" in start:
            emulator = self.unwrapped.ale  # type: ignore[attr-defined]
            kind: Any = type(emulator.cloneState())
            state = kind.__new__(kind)
            state.__setstate__(start["emulator"].tobytes())
            emulator.restoreState(state)
        seed: int | None = start["seed"]
        return seed
