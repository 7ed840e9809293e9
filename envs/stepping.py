"""Steps one environment by action number, and checks all that it returns."""

from abc import ABC, abstractmethod

import numpy as np

from rl_toolkit.envs.actions import actions_of, mask_method
from rl_toolkit.envs.kinds import Env, Info, Raw
from rl_toolkit.envs.making import spaces_of
from rl_toolkit.envs.spaces import MASK_KEY, Spaces
from rl_toolkit.errors import EnvError, InputError, brief
from rl_toolkit.program.ir import Array

MAX_REWARD = float(np.finfo(np.float32).max)
OLD_STEP = (
    "`step` returned four values, as in the old Gym. Gymnasium's returns five: "
    "(observation, reward, terminated, truncated, info)"
)


class Stepper(ABC):
    """`obs`, in parts, and `mask` are what the next action is chosen from. Both are copies."""

    lanes = 1

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self.space, self.actions = spaces.observations, actions_of(spaces.actions)
        self.count = 0  # Steps so far, summed over the lanes.
        self.obs: list[Array] = []
        self.mask: Array | None = None
        self._in_obs = self.space.mask_space is not None
        self._masked: bool | None = None

    @abstractmethod
    def reset(self, seed: int | None = None) -> None:
        """Start new episodes in all lanes."""

    def _fault(self, error: Exception, resetting: bool = False) -> EnvError:
        when = (
            f"On the reset after step {self.count}"
            if resetting
            else f"At step {self.count + self.lanes}"
        )
        return EnvError(f"{when}, {error}. This was not stored or learned from.")

    def _unpacked_reset(self, result: object) -> tuple[Raw, Info]:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise EnvError(f"`reset` must return (observation, info), but gave {brief(result)}.")
        return result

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
    def __init__(self, env: Env) -> None:
        super().__init__(spaces_of(env))
        self.env = env
        self._read = self.space.reader()
        self._method = mask_method(env)
        self.raw: Raw = None  # The observation as the environment gave it.

    def reset(self, seed: int | None = None) -> None:
        self.raw, info = self._unpacked_reset(self.env.reset(seed=seed))
        try:
            self.obs, self.mask = self._read(self.raw), self._read_mask(info, False)
        except (EnvError, InputError) as error:
            raise self._fault(error, resetting=True) from None

    def step(self, action: Raw) -> tuple[float, bool, bool]:
        """Take one of the environment's own actions. Gives the reward, terminated and truncated."""
        try:
            self.raw, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            if "expected 5, got 4" not in str(error):
                raise
            raise self._fault(EnvError(OLD_STEP)) from None
        try:
            if type(reward) is not float:
                reward = as_reward(reward)
            if not -MAX_REWARD <= reward <= MAX_REWARD:
                raise EnvError(f"the reward is {reward}")
            obs = self._read(self.raw)
            if self._masked or MASK_KEY in info:
                self.mask = self._read_mask(info, terminated or truncated)
        except (EnvError, InputError) as error:
            raise self._fault(error) from None
        self.obs = obs
        self.count += 1
        return reward, terminated, truncated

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


def as_reward(reward: Raw) -> float:
    if isinstance(reward, int | np.number | np.bool) or (
        isinstance(reward, np.ndarray | float) and np.size(reward) == 1
    ):
        return float(np.asarray(reward).item())
    raise EnvError(f"the reward is {brief(reward)}, which is not one number")
