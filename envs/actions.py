"""Maps between an environment's discrete actions and action indices, the columns of Q."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rl_toolkit import shell
from rl_toolkit.aliases import released_names
from rl_toolkit.autodiff.functions import flatten, one_hot
from rl_toolkit.autodiff.indexing import ensure, take_rows
from rl_toolkit.autodiff.tensor import Tensor, full, tensor, where
from rl_toolkit.envs.spaces import OLD_GYM, Space, Spaces, is_old_gym
from rl_toolkit.envs.types import AnyEnv, Env, Raw, TensorEnvLike
from rl_toolkit.errors import InputError, UnsupportedEnvError, short_repr
from rl_toolkit.program.ir import INT64, Array, Shape, numbers_in

MAX_ACTIONS = 65_536
ArrayOrTensor = Any  # Some methods serve both NumPy code and compiled code, with one formula.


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
    """Return the `action_masks` method of `env` or of one of its wrappers, if there is one."""
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


def sizes_of(space: Space) -> tuple[int, ...]:
    """Return the number of choices in each component of an action."""
    return space.sizes or (2,) * min(math.prod(space.shape), MAX_ACTIONS)


def needs_branching(space: Space) -> bool:
    sizes = sizes_of(space)
    return len(sizes) > 1 and math.prod(sizes) > MAX_ACTIONS


class ActionIndexer(ABC):
    """Converts between actions and their indices, and applies action masks.

    The columns of Q form one or more branches, and an action has one index in each. Its value is
    the mean over the branches, so the best action takes the best index of each.

    Attributes:
        space: The action space.
        sizes: The number of choices in each component of an action.
        starts: The lowest value of each component.
        branches: The number of columns in each branch.
        n: The total number of columns of Q.
        shape: The shape of one action's indices: () with one branch, and (branches,) otherwise.
    """

    shape: Shape

    def __init__(self, space: Space, branches: tuple[int, ...]) -> None:
        self.space, self.sizes = space, sizes_of(space)
        self.starts = space.starts or (0,) * len(self.sizes)
        self.branches, self.n = branches, sum(branches)

    @abstractmethod
    def _build_table(self) -> Array: ...

    @functools.cached_property
    def table(self) -> Array:
        """The action, or the value of a component, that each column of Q stands for."""
        return self._build_table().astype(self.space.dtype)

    @functools.cached_property
    def lookup(self) -> "ActionIndexer | list[Raw]":
        """An object that is indexed like this one. For a Discrete space it is a list, for speed."""
        return self if self.space.shape else list(self.table)

    def __getitem__(self, index: int | Array) -> Raw:
        """Return the environment's action for one index, or a batch of actions for a batch."""
        batch = np.shape(index)[: np.ndim(index) - len(self.shape)]
        return self.table[index].reshape(batch + self.space.shape)

    def to_actions(self, index: Tensor) -> Tensor:
        """Return the environment's actions for a batch of indices, in tensor operations."""
        table = tensor(self.table, device=index.device)
        return take_rows(table, index).reshape(len(index), *self.space.shape)

    def to_index(self, actions: Tensor) -> Tensor:
        """Return the indices of a batch of the environment's actions. An invalid one raises."""
        expect_shape(actions.shape[:1] + self.space.shape, action=actions)
        if actions.dtype.kind == "f":
            ensure(actions == actions.floor(), InputError, "Actions must be whole numbers.")
        choices = flatten(actions).astype(INT64) - np.array(self.starts)
        message = f"An action in the batch is out of range: expected one in {self.space}."
        ensure((choices >= 0) & (choices < np.array(self.sizes)), IndexError, message)
        return self._index_of(choices)

    @abstractmethod
    def _index_of(self, choices: Tensor) -> Tensor: ...

    def contains(self, action: Raw) -> bool:
        array = np.asarray(action)
        if array.shape != self.space.shape or array.dtype.kind not in "biuf":
            return False
        choices = array.ravel() - np.array(self.starts)
        return bool(((choices >= 0) & (choices < self.sizes) & (choices % 1 == 0)).all())

    @abstractmethod
    def mask(self, mask: Raw, *batch: int) -> Array:
        """Convert a mask in any accepted form to booleans of shape (*batch, n)."""

    def _is_by_component(self, mask: Raw) -> bool:
        if len(self.sizes) == 1 or not isinstance(mask, tuple):
            return False
        return [np.shape(x)[-1:] for x in mask] == [(n,) for n in self.sizes]

    def sample(self, uniform: ArrayOrTensor, mask: ArrayOrTensor | None) -> ArrayOrTensor:
        """Turn numbers in [0, 1) of shape (batch, *shape) into uniformly random legal indices."""
        return (uniform * self.n).astype(INT64) if mask is None else _nth_legal(uniform, mask)

    def argmax(self, q: Tensor, mask: Tensor | None) -> Tensor:
        """Return the index of the best legal action in each row of `q`."""
        return masked_values(q, mask).argmax(1)

    def weights(self, index: Tensor, q: Tensor) -> Tensor:
        """Return weights shaped like `q`, whose product with `q` sums to each action's value."""
        return self.merge_branches(
            one_hot(self.index_in_branch(index), max(self.branches)).astype(q.dtype)
        )

    # The next four methods let a formula for one branch work on several. With one they do nothing.

    def split_branches(self, q: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Reshape `q` and `mask` to (batch * branches, columns of the widest branch)."""
        return q, mask

    def index_in_branch(self, index: Tensor) -> Tensor:
        """Convert columns of Q to columns of what `split_branches` returns."""
        return index

    def merge_branches(self, policy: Tensor) -> Tensor:
        """Convert each branch's probabilities to (batch, n) weights that sum to 1 in each row."""
        return policy

    def mean_over_branches(self, values: Tensor) -> Tensor:
        """Reduce (batch * branches,) values to (batch,)."""
        return values


class JointIndexer(ActionIndexer):
    """Gives each combination of components one index. The last component changes fastest."""

    shape = ()

    def __init__(self, space: Space) -> None:
        super().__init__(space, (math.prod(sizes_of(space)),))
        self._strides = self.n // np.cumprod(self.sizes)

    def _choices(self) -> Array:
        return np.asarray(np.arange(self.n)[:, None] // self._strides % self.sizes)

    def _build_table(self) -> Array:
        return np.reshape(self._choices() + self.starts, (self.n, *self.space.shape))

    @functools.cached_property
    def components(self) -> Array:
        """The positions of each action's components in a concatenated per-component mask."""
        return np.asarray(self._choices() + np.cumsum((0, *self.sizes[:-1])))

    def _index_of(self, choices: Tensor) -> Tensor:
        return (choices * self._strides).sum(1) if len(self.sizes) > 1 else choices[:, 0]

    def mask(self, mask: Raw, *batch: int) -> Array:
        """Accept one boolean for each combination, or one mask for each component."""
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
    """Gives each component of an action a branch of its own.

    This is action branching: Tavakoli, Pardo and Kormushev, "Action branching architectures for
    deep reinforcement learning", 2018. Narrower branches are padded with illegal actions.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(space, sizes_of(space))
        self.shape = (len(self.sizes),)
        self.offsets = np.cumsum((0, *self.sizes[:-1]))
        sizes, self._width = np.array(self.sizes)[:, None], max(self.sizes)
        self._is_choice = np.arange(self._width) < sizes
        self._columns = self.offsets[:, None] + np.arange(self._width).clip(max=sizes - 1)

    def _build_table(self) -> Array:
        return np.asarray(np.arange(self.n) + np.repeat(self.starts - self.offsets, self.sizes))

    def _index_of(self, choices: Tensor) -> Tensor:
        return choices + self.offsets

    def _padded(self, x: ArrayOrTensor) -> ArrayOrTensor:
        """Reshape (batch, n) to (batch, branches, width), repeating each branch's last column."""
        x = x if self._is_choice.all() else x[:, self._columns.ravel()]
        return x.reshape(len(x), *self._columns.shape)

    def sample(self, uniform: ArrayOrTensor, mask: ArrayOrTensor | None) -> ArrayOrTensor:
        if mask is None:
            return (uniform * np.array(self.sizes)).astype(INT64) + self.offsets
        return _nth_legal(uniform, self._padded(mask) & self._is_choice) + self.offsets

    def argmax(self, q: Tensor, mask: Tensor | None) -> Tensor:
        # The first of equal values wins, so padding never does.
        return cast(Tensor, self._padded(masked_values(q, mask)).argmax(2) + self.offsets)

    def split_branches(self, q: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        expect_shape(q.shape, mask=mask)
        legal = full(q.shape, True, bool, q.device) if mask is None else mask.astype(bool)
        legal = self._padded(legal) & self._is_choice
        return self._padded(q).reshape(-1, self._width), legal.reshape(-1, self._width)

    def index_in_branch(self, index: Tensor) -> Tensor:
        return (index - self.offsets).reshape(-1)

    def merge_branches(self, policy: Tensor) -> Tensor:
        merged = policy.reshape(-1, self._columns.size) / len(self.sizes)
        return merged if self._is_choice.all() else merged[:, np.flatnonzero(self._is_choice)]

    def mean_over_branches(self, values: Tensor) -> Tensor:
        return values.reshape(-1, len(self.sizes)).mean(1)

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
        return mask.astype(bool)  # The usual case, which is ten times quicker this way.
    try:
        array = numbers_in(np.asarray(mask))
    except ValueError:  # Its parts are ragged.
        array = np.array(None)
    if array.dtype != bool and (
        array.dtype.kind not in "iuf" or ((array != 0) & (array != 1)).any()
    ):
        raise InputError(f"an action mask holds only 0 and 1, or booleans, not {short_repr(mask)}")
    return array.astype(bool)


def _nth_legal(uniform: ArrayOrTensor, mask: ArrayOrTensor) -> ArrayOrTensor:
    return (mask.cumsum(-1) <= (uniform * mask.sum(-1))[..., None]).sum(-1)


def expect_shape(shape: Shape, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and x.shape != shape:
            raise InputError(f"`{name}` must have shape {shape}, but has {x.shape}.")


def masked_values(q: Tensor, mask: Tensor | None) -> Tensor:
    """Replace the value of each illegal action with minus infinity."""
    expect_shape(q.shape, mask=mask)
    return q if mask is None else where(mask, q, -math.inf)


@functools.lru_cache(maxsize=32)
def action_indexer(space: Space, branching: bool | None) -> ActionIndexer:
    """Return the indexer for an action space.

    `branching` is None for a policy without Q-values, which branches only where there are too many
    combinations to list.
    """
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


__getattr__ = released_names(__name__)
