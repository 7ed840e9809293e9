"""Numbers the actions of a discrete space, and reads masks over them."""

import functools
import json
import math
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from rl_toolkit.envs.kinds import Env, Raw
from rl_toolkit.envs.spaces import OLD_GYM, Space, is_old_gym
from rl_toolkit.errors import InputError, UnfitEnvError, brief
from rl_toolkit.program.ir import Array, numbers_in

MAX_ACTIONS = 65_536


def action_space_of(space: object) -> Space:
    if isinstance(space, spaces.Box):
        raise UnfitEnvError(
            f"The action space {brief(space)} is continuous, and DQN chooses among discrete "
            f"actions. {_how_to_discretize(space)}"
        )
    if is_old_gym(space):
        raise UnfitEnvError(f"The action space {brief(space)} is one {OLD_GYM}")
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise UnfitEnvError(
            f"The action space {brief(space)} is not Discrete, MultiDiscrete or MultiBinary."
        )
    found = Space.of(space)
    actions_of(found)
    return found


def _how_to_discretize(space: spaces.Box) -> str:
    size = min(math.prod(space.shape), 64)
    bins = next((n for n in (5, 3, 2) if n**size <= MAX_ACTIONS), None)
    if bins is None or not space.is_bounded():
        return "It is too wide for DiscretizeAction, so choose its actions in an ActionWrapper."
    wrappers = json.dumps([{"DiscretizeAction": {"bins": bins}}])
    return (
        "Wrap the environment in gymnasium.wrappers.DiscretizeAction; on the command line: "
        f"--wrappers '{wrappers}'"
    )


def mask_method(env: Env) -> Callable[[], Raw] | None:
    """The `action_masks` method of an environment or of one of its wrappers, or None."""
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


class Actions:
    """Combinations are numbered with the last component changing fastest."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.sizes = space.sizes or (2,) * min(math.prod(space.shape), 64)
        self.starts = space.starts or (0,) * len(self.sizes)
        self.n = math.prod(self.sizes)
        if not 0 < self.n <= MAX_ACTIONS:
            raise InputError(
                f"The action space {brief(str(space))} has too many actions: the limit is "
                f"{MAX_ACTIONS:,} combinations, since each needs a Q-value of its own."
            )
        self._digits = np.stack(np.unravel_index(np.arange(self.n), self.sizes), -1)
        self.table: Array = (
            (self._digits + self.starts).astype(space.dtype).reshape(self.n, *space.shape)
        )
        self.own: Actions | list[Raw] = self if space.shape else list(self.table)
        """Indexed as this is, but for single numbers at the speed of a list."""

    def __getitem__(self, index: int) -> Raw:
        """The action as the environment takes it."""
        return self.table[index].copy()

    def holds(self, action: Raw) -> bool:
        """Whether this is one of the environment's own actions."""
        array = np.asarray(action)
        if array.shape != self.space.shape or array.dtype.kind not in "biuf":
            return False
        digits = array.ravel() - np.array(self.starts)
        return bool(((digits >= 0) & (digits < self.sizes) & (digits % 1 == 0)).all())

    def mask(self, mask: Raw, *batch: int) -> Array:
        """One boolean per action, from that or from one mask per component."""
        several = len(self.sizes) > 1
        if (
            several
            and isinstance(mask, tuple)
            and [np.shape(x)[-1:] for x in mask] == [(n,) for n in self.sizes]
        ):
            return self._combined(np.concatenate(mask, -1), batch)
        array = numbers_in(np.asarray(mask))
        if array.dtype != bool and (
            array.dtype.kind not in "iuf" or ((array != 0) & (array != 1)).any()
        ):
            raise InputError(f"an action mask holds only 0 and 1, or booleans, not {brief(mask)}")
        if several and array.shape == (*batch, sum(self.sizes)):
            if sum(self.sizes) == self.n:
                raise InputError(
                    f"a flat mask for {self.space} could be per action or per component; give a "
                    f"tuple with one mask per component, or an array of shape {self.sizes}"
                )
            return self._combined(array, batch)
        if array.shape not in ((*batch, self.n), (*batch, *self.sizes)):
            raise InputError(
                f"the action mask has shape {array.shape}, but {self.space} needs "
                f"{(*batch, self.n)}"
            )
        return array.astype(bool).reshape(*batch, self.n)

    def _combined(self, joined: Array, batch: tuple[int, ...]) -> Array:
        offsets = np.cumsum((0, *self.sizes[:-1]))
        return np.asarray(joined.astype(bool)[..., self._digits + offsets].all(-1)).reshape(
            *batch, self.n
        )


actions_of = functools.lru_cache(maxsize=32)(Actions)
