"""Brings an environment back to the middle of an episode, without pickling it.

Copying an environment can silently lose its state, so the episode is played again from the random
state that it began with, and the outcome is compared.
"""

import copy
import hashlib
from typing import Any

import numpy as np

from rl_toolkit.envs.actions import mask_method
from rl_toolkit.envs.attributes import attributes, set_attributes
from rl_toolkit.envs.kinds import Env, Info, Raw, Wrapper, layers
from rl_toolkit.envs.spaces import MASK_KEY
from rl_toolkit.storage.archive import Document

MAX_REPLAY = 100_000
DIFFERS = "the same actions gave another episode, so it has state besides `np_random`"


def _digest(value: Raw) -> str:
    if isinstance(value, dict | tuple):
        parts = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
        return hashlib.sha256("".join(map(_digest, parts)).encode()).hexdigest()
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()


class Recorder(Wrapper):
    """Keeps what it takes to play the current episode again."""

    def __init__(self, env: Env, lane: int = 0) -> None:
        super().__init__(env)
        self._lane = lane
        self._method = mask_method(env)
        self._start: Document = {}
        self._actions: list[Raw] = []
        self.last_obs: Raw = None
        self.total_reward = 0.0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        self._start = {"seed": seed}
        if seed is None:
            self._start["random"] = self.np_random.bit_generator.state
            if emulator := getattr(self.unwrapped, "ale", None):
                state = emulator.cloneState(include_rng=True).__getstate__()
                self._start["emulator"] = np.frombuffer(state, np.uint8)
        self._actions, self.total_reward = [], 0.0
        self.last_obs, info = self.env.reset(seed=seed, options=options)
        return self.last_obs, self._with_mask(info) if self._method else info

    def step(self, action: Raw) -> tuple[Raw, Raw, bool, bool, Info]:
        self.last_obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            # A vector environment may reset, and so overwrite these, before anyone reads them.
            self.last_obs, info = copy.deepcopy(self.last_obs), dict(info)
            if MASK_KEY in info:
                info[MASK_KEY] = copy.deepcopy(info[MASK_KEY])
        if len(self._actions) <= MAX_REPLAY:
            self._actions.append(action)
            self.total_reward += reward if isinstance(reward, float | int | np.number) else 0
        return (
            self.last_obs,
            reward,
            terminated,
            truncated,
            self._with_mask(info) if self._method else info,
        )

    def _with_mask(self, info: Info) -> Info:
        # A vector environment resets before anyone else could ask for the last state's mask.
        assert self._method
        return {MASK_KEY: copy.deepcopy(self._method())} | info

    def _outcome(self) -> str:
        return _digest(
            (self.last_obs, float(self.total_reward), repr(self.np_random.bit_generator.state))
        )

    def snapshot(self) -> Document:
        return {
            "start": self._start,
            "actions": np.array(self._actions),
            "outcome": self._outcome(),
            "attributes": [attributes(layer) for layer in layers(self.env)],
        }

    def snapshot_before_failure(self, steps: int) -> Document:
        """The failed step may have left anything behind, so the caller checks the outcome."""
        actions = np.array(self._actions[:steps])
        return {"start": self._start, "actions": actions, "outcome": None, "attributes": []}

    def restore(self, snapshots: list[Document]) -> str | None:
        """Go back to this lane's snapshot. Gives the reason if that cannot be done exactly."""
        saved = snapshots[self._lane]
        problem = self._play(saved)
        for layer, values in zip(layers(self.env), saved["attributes"], strict=False):
            set_attributes(layer, values)
        return problem

    def _play(self, saved: Document) -> str | None:
        start, actions = saved["start"], saved["actions"]
        if len(actions) > MAX_REPLAY:
            return f"its episode is longer than the {MAX_REPLAY:,} steps that are played again"
        if "random" in start:
            self.np_random.bit_generator.state = start["random"]
        if "emulator" in start:
            emulator = self.unwrapped.ale  # type: ignore[attr-defined]
            kind: Any = type(emulator.cloneState())
            state = kind.__new__(kind)
            state.__setstate__(start["emulator"].tobytes())
            emulator.restoreState(state)
        self.reset(seed=start["seed"])
        for i, action in enumerate(actions.tolist() if actions.ndim == 1 else actions, 1):
            if any(self.step(action)[2:4]) and i < len(actions):
                break
        return None if saved["outcome"] in (None, self._outcome()) else DIFFERS
