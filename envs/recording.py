"""Brings an environment back to the middle of an episode, without pickling it.

Copying an environment can silently lose its state, so the episode is played again from the random
state that it began with, and the outcome is compared.
"""

import hashlib
from typing import Any

import numpy as np

from rl_toolkit.envs.actions import mask_method
from rl_toolkit.envs.attributes import GENERATORS, attribute, attributes, set_attributes
from rl_toolkit.envs.kinds import Env, Info, Raw, Wrapper, layers
from rl_toolkit.envs.resetting import with_full_reset
from rl_toolkit.envs.results import detached, reset_result, step_result
from rl_toolkit.envs.spaces import MASK_KEY
from rl_toolkit.program.ir import numbers_in
from rl_toolkit.storage.archive import Document

MAX_REPLAY = 100_000
DIFFERS = "the same actions gave another episode, so it has state besides its generators"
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


class Recorder(Wrapper):
    """Keeps what it takes to play the current episode again."""

    def __init__(self, env: Env, lane: int = 0) -> None:
        super().__init__(env)
        self._lane = lane
        self._method, self._reset = mask_method(env), with_full_reset(env).reset
        self._layers = layers(env)
        self._generators: list[tuple[int, str]] = []  # The layer and name of each.
        self._start: Document = {}
        self._actions: list[Raw] = []
        self.last_obs: Raw = None
        self.total_reward = 0.0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        if not self._start:
            self._find_generators()
        states = [(i, attribute(self._layers[i], name)) for i, name in self._generators]
        self._start = {"seed": seed, "generators": states}
        if seed is None and (emulator := getattr(self.unwrapped, "ale", None)):
            state = emulator.cloneState(include_rng=True).__getstate__()
            self._start["emulator"] = np.frombuffer(state, np.uint8)
        self._actions, self.total_reward = [], 0.0
        # A wrapper that passes on whatever it is given may wrap a `reset` that takes no options.
        result = self._reset(seed=seed, options=options) if options else self._reset(seed=seed)
        self.last_obs, info = reset_result(result)
        if seed is not None:
            self._find_generators()
        return self.last_obs, self._with_mask(info) if self._method else info

    def step(self, action: Raw) -> tuple[Raw, float, bool, bool, Info]:
        result = self.env.step(action)
        self.last_obs, reward, terminated, truncated, info = step_result(result)
        if terminated or truncated:
            # A vector environment may reset, and so overwrite these, before anyone reads them.
            self.last_obs, info = detached(self.last_obs), detached(info)
        if len(self._actions) <= MAX_REPLAY:
            self._actions.append(action)
            self.total_reward += result[1] if isinstance(result[1], _SUMMED) else 0
        if self._method:
            info = self._with_mask(info)
        return self.last_obs, reward, terminated, truncated, info

    def _with_mask(self, info: Info) -> Info:
        # A vector environment resets before anyone else could ask for the last state's mask.
        assert self._method
        return info | {MASK_KEY: detached(self._method())} if info.get(MASK_KEY) is None else info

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

    def snapshot(self) -> Document:
        return {
            "start": self._start,
            "actions": np.array(self._actions),
            "outcome": self._outcome(),
            "attributes": [attributes(layer) for layer in self._layers],
        }

    def snapshot_before_failure(self, steps: int) -> Document:
        """The failed step may have left anything behind, so the caller checks the outcome."""
        actions = np.array(self._actions[:steps])
        return {"start": self._start, "actions": actions, "outcome": None, "attributes": []}

    def restore(self, snapshots: list[Document]) -> str | None:
        """Go back to this lane's snapshot. Gives the reason if that cannot be done exactly."""
        saved = snapshots[self._lane]
        problem = self._play(saved)
        for layer, values in zip(self._layers, saved["attributes"], strict=False):
            set_attributes(layer, values)
        return problem

    def _play(self, saved: Document) -> str | None:
        start, actions = saved["start"], saved["actions"]
        if len(actions) > MAX_REPLAY:
            return f"its episode is longer than the {MAX_REPLAY:,} steps that are played again"
        self.reset(seed=self._rewind_to(start))
        for i, action in enumerate(actions, 1):
            if any(self.step(action)[2:4]) and i < len(actions):
                break
        return None if saved["outcome"] in (None, self._outcome()) else DIFFERS

    def rewind(self) -> int | None:
        """Make the next `reset`, with the seed that this gives, repeat the last one."""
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
