"""Numbers the actions of a discrete space, and reads masks over them."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rl_toolkit import shell
from rl_toolkit.envs.spaces import OLD_GYM, Space, Spaces, is_old_gym
from rl_toolkit.envs.types import AnyEnv, Env, Raw, TensorEnvLike
from rl_toolkit.errors import InputError, UnsupportedEnvError, short_repr
from rl_toolkit.program.ir import Array, Shape, numbers_in

MAX_ACTIONS = 65_536


def action_space_of(space: object) -> Space:
    if isinstance(space, spaces.Box):
        raise UnsupportedEnvError(
            f"The action space {short_repr(space)} is continuous, and DQN chooses among discrete "
            f"actions. {_how_to_discretize(space)}"
        )
    if is_old_gym(space):
        raise UnsupportedEnvError(f"The action space {short_repr(space)} is one {OLD_GYM}")
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise UnsupportedEnvError(
            f"The action space {short_repr(space)} is not Discrete, MultiDiscrete or MultiBinary."
        )
    found = Space.of(space)
    action_indexer(found, None)
    return found


def _how_to_discretize(space: spaces.Box) -> str:
    size = min(math.prod(space.shape), 64)
    bins = next((n for n in (5, 3, 2) if n**size <= MAX_ACTIONS), None)
    if bins is None or not space.is_bounded():
        return "It is too wide for DiscretizeAction, so choose its actions in an ActionWrapper."
    flags = shell.command_line(
        ["--wrappers", shell.data_argument([{"DiscretizeAction": {"bins": bins}}])]
    )
    return (
        f"Wrap the environment in gymnasium.wrappers.DiscretizeAction; on the command line: {flags}"
    )


def mask_method(env: Env) -> Callable[[], Raw] | None:
    """The `action_masks` method of an environment or of one of its wrappers, or None."""
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


def sizes_of(space: Space) -> tuple[int, ...]:
    """How many choices each component of an action has."""
    return space.sizes or (2,) * min(math.prod(space.shape), MAX_ACTIONS)


def needs_branching(space: Space) -> bool:
    sizes = sizes_of(space)
    return len(sizes) > 1 and math.prod(sizes) > MAX_ACTIONS


class ActionIndexer(ABC):
    """Action numbers are the columns of Q. An action has one number in each branch of those."""

    shape: Shape
    """Of one action's numbers."""
    table: Array
    """What each column stands for."""

    def __init__(self, space: Space, branches: tuple[int, ...]) -> None:
        self.space, self.sizes = space, sizes_of(space)
        self.starts = space.starts or (0,) * len(self.sizes)
        self.branches, self.n = branches, sum(branches)
        self.own: ActionIndexer | list[Raw] = self
        """Indexed as this is, but for single numbers at the speed of a list."""

    def __getitem__(self, numbers: int | Array) -> Raw:
        """An action, or a batch of them, as the environment takes it."""
        return self.table.take(numbers, 0)

    @abstractmethod
    def at(self, fractions: Array, mask: Array | None) -> Array:
        """For each row, the numbers that lie that far along the legal ones of their branch."""

    @abstractmethod
    def mask(self, mask: Raw, *batch: int) -> Array:
        """One boolean per column. All are false if no action is legal."""

    @abstractmethod
    def numbers_of(self, actions: Array) -> Array:
        """Those of a batch of the environment's own actions."""

    def _digits(self, actions: Array) -> Array:
        return np.asarray(actions.reshape(len(actions), -1).astype(int) - self.starts)

    def holds(self, action: Raw) -> bool:
        """Whether this is one of the environment's own actions."""
        array = np.asarray(action)
        if array.shape != self.space.shape or array.dtype.kind not in "biuf":
            return False
        digits = array.ravel() - np.array(self.starts)
        return bool(((digits >= 0) & (digits < self.sizes) & (digits % 1 == 0)).all())

    def _is_by_component(self, mask: Raw) -> bool:
        if len(self.sizes) == 1 or not isinstance(mask, tuple):
            return False
        return [np.shape(x)[-1:] for x in mask] == [(n,) for n in self.sizes]


class JointIndexer(ActionIndexer):
    """One number for each combination, with the last component changing fastest."""

    shape = ()

    def __init__(self, space: Space) -> None:
        super().__init__(space, (math.prod(sizes_of(space)),))
        strides = self.n // np.cumprod(self.sizes)
        digits = np.arange(self.n)[:, None] // strides % self.sizes
        self.components = digits + np.cumsum((0, *self.sizes[:-1]))
        """For each action, where its components are among all their choices, end to end."""
        self.table = (digits + self.starts).astype(space.dtype).reshape(self.n, *space.shape)
        if not space.shape:
            self.own = list(self.table)

    def at(self, fractions: Array, mask: Array | None) -> Array:
        if mask is None:
            return (fractions * self.n).astype(int)
        return _legal_at(fractions, mask)

    def numbers_of(self, actions: Array) -> Array:
        return np.asarray(self._digits(actions) @ (self.n // np.cumprod(self.sizes)))

    def mask(self, mask: Raw, *batch: int) -> Array:
        """From one boolean per combination, or from one mask per component."""
        if self._is_by_component(mask):
            return self._combined(np.concatenate(mask, -1), batch)
        array = _booleans(mask)
        if len(self.sizes) > 1 and array.shape == (*batch, sum(self.sizes)):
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
        return array.reshape(*batch, self.n)

    def _combined(self, joined: Array, batch: tuple[int, ...]) -> Array:
        return np.reshape(joined.astype(bool)[..., self.components].all(-1), (*batch, self.n))


class BranchedIndexer(ActionIndexer):
    """One branch for each component, end to end."""

    def __init__(self, space: Space) -> None:
        super().__init__(space, sizes_of(space))
        self.shape = (len(self.sizes),)
        self.offsets = np.cumsum((0, *self.sizes[:-1]))
        shifts = np.repeat(self.starts - self.offsets, self.sizes)
        self.table = (np.arange(self.n) + shifts).astype(space.dtype)

    def __getitem__(self, numbers: int | Array) -> Raw:
        return self.table[numbers].reshape(*np.shape(numbers)[:-1], *self.space.shape)

    def at(self, fractions: Array, mask: Array | None) -> Array:
        if mask is None:
            places = (fractions * self.sizes).astype(int)
        else:
            parts = np.split(mask, self.offsets[1:], 1)
            places = np.stack(list(map(_legal_at, fractions.T, parts)), 1)
        return np.asarray(self.offsets + places)

    def numbers_of(self, actions: Array) -> Array:
        return np.asarray(self._digits(actions) + self.offsets)

    def mask(self, mask: Raw, *batch: int) -> Array:
        array = _booleans(np.concatenate(mask, -1) if self._is_by_component(mask) else mask)
        if array.shape != (*batch, self.n):
            raise InputError(
                f"the action mask has shape {array.shape}, but with `branching`, {self.space} "
                f"needs a mask for each component: a tuple of them, or all joined as "
                f"{(*batch, self.n)}"
            )
        some = np.logical_or.reduceat(array, self.offsets, -1)
        return np.asarray(array & some.all(-1, keepdims=True))


def _booleans(mask: Raw) -> Array:
    if type(mask) is np.ndarray and mask.itemsize == 1 and not mask.tobytes().strip(b"\0\1"):
        return mask.astype(bool)  # The usual case, at a tenth of the cost.
    try:
        array = numbers_in(np.asarray(mask))
    except ValueError:  # Its parts are ragged.
        array = np.array(None)
    if array.dtype != bool and (
        array.dtype.kind not in "iuf" or ((array != 0) & (array != 1)).any()
    ):
        raise InputError(f"an action mask holds only 0 and 1, or booleans, not {short_repr(mask)}")
    return array.astype(bool)


def _legal_at(fractions: Array, mask: Array) -> Array:
    passed = mask.cumsum(1) <= (fractions * mask.sum(1))[:, None]
    return np.asarray(passed.sum(1))


@functools.lru_cache(maxsize=32)
def action_indexer(space: Space, branching: bool | None) -> ActionIndexer:
    """None is for players without Q-values, and branches only where it must."""
    if not 0 < sum(sizes_of(space)) <= MAX_ACTIONS:
        raise InputError(
            f"The action space {short_repr(str(space))} has too many actions: the limit is "
            f"{MAX_ACTIONS:,} choices in all its components, since each needs a Q-value of its own."
        )
    if branching is False and needs_branching(space):
        raise InputError(
            f"The action space {short_repr(str(space))} has too many actions: the limit is "
            f"{MAX_ACTIONS:,} combinations, since each needs a Q-value of its own. Set "
            "`branching`, which gives each component its own values."
        )
    branched = len(sizes_of(space)) > 1 and (branching or needs_branching(space))
    return BranchedIndexer(space) if branched else JointIndexer(space)


def spaces_of(env: AnyEnv | TensorEnvLike) -> Spaces:
    try:
        if isinstance(env, VectorEnv):
            observations, actions = env.single_observation_space, env.single_action_space
        else:
            observations, actions = env.observation_space, env.action_space
    except AttributeError as error:
        raise UnsupportedEnvError(
            f"The environment must set its two spaces in `__init__`: {error}."
        ) from error
    return Spaces(actions=action_space_of(actions), observations=Space.of(observations))
