"""Steps one environment by action number, and checks all that it returns."""

from abc import ABC, abstractmethod
from typing import NoReturn

import numpy as np

from rl_toolkit.envs.actions import actions_of, mask_method, spaces_of
from rl_toolkit.envs.kinds import Env, Info, Raw
from rl_toolkit.envs.resetting import with_full_reset
from rl_toolkit.envs.results import detached, explained, reset_result, step_result
from rl_toolkit.envs.spaces import MASK_KEY, Spaces
from rl_toolkit.errors import EnvError, InputError
from rl_toolkit.program.ir import Array

MAX_REWARD = float(np.finfo(np.float32).max)


class Stepper(ABC):
    """`obs`, in parts, and `mask` are what the next action is chosen from. Both are copies."""

    def __init__(self, spaces: Spaces, branching: bool | None, lanes: int) -> None:
        self.spaces, self.lanes = spaces, lanes
        self.space, self.actions = spaces.observations, actions_of(spaces.actions, branching)
        self.count = 0  # Steps so far, summed over the lanes.
        self.obs: list[Array] = []
        self.mask: Array | None = None
        self._info: Info = {}
        self._in_obs = self.space.mask_space is not None
        self._masked: bool | None = None

    @abstractmethod
    def reset(self, seed: int | None = None) -> None:
        """Start new episodes in all lanes."""

    @abstractmethod
    def info(self, lane: int = 0) -> Info:
        """A copy of what the last step gave in that lane."""

    def choices(self) -> Array | None:
        """The mask, with a row per lane. One that waits for its reset may choose any action."""
        if self.mask is None:
            return None
        return np.atleast_2d(self.mask | ~self.mask.any(-1, keepdims=True))

    def _refuse(self, error: Exception, resetting: bool = False) -> NoReturn:
        """Raise an EnvError that says when it happened, unless this is a bug of the user's own."""
        cause = error if isinstance(error, InputError) else explained(error)
        if cause is None:
            raise error
        when = f"At step {self.count + self.lanes}"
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


class Single(Stepper):
    def __init__(
        self, env: Env, branching: bool | None = None, lane: int = 0, lanes: int = 1
    ) -> None:
        """It may be one of several lanes, which all take a step in turn."""
        super().__init__(spaces_of(env), branching, lanes)
        self.env, self._of_lane = env, f" of environment {lane}" if lanes > 1 else ""
        self._read = self._read_next = self.space.reader()
        self._method = mask_method(env)
        self._reset = with_full_reset(env).reset
        self.raw: Raw = None  # The observation as the environment gave it.

    def step_into(self, places: list[Array]) -> None:
        """From now on `step` fills these arrays, which are then `obs`, and makes no new ones."""
        self._read_next = self.space.reader_into(places)

    def reset(self, seed: int | None = None) -> None:
        try:
            self.see(*reset_result(self._reset(seed=seed)), ended=False)
        except Exception as error:
            self._refuse(error, resetting=True)

    def see(self, obs: Raw, info: Info, ended: bool) -> None:
        """Stand where a reset, or someone else's step, has led."""
        self.raw = obs
        self.obs, self.mask = self._read(obs), self._read_mask(info, ended)

    def step(self, action: Raw) -> tuple[float, bool, bool]:
        """Take one of the environment's own actions. Gives the reward, terminated and truncated."""
        try:
            self.raw, reward, terminated, truncated, info = step_result(self.env.step(action))
            if not -MAX_REWARD <= reward <= MAX_REWARD:
                raise EnvError(f"the reward{self._of_lane} is {reward}")
            obs = self._read_next(self.raw)
            if self._masked or MASK_KEY in info:
                self.mask = self._read_mask(info, terminated or truncated)
        except Exception as error:
            self._refuse(error)
        self.obs, self._info = obs, info
        self.count += self.lanes
        return reward, terminated, truncated

    def info(self, lane: int = 0) -> Info:
        copy: Info = detached(self._info) if self._info else {}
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
