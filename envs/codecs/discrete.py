"""Codecs for discrete actions, whose encoded form is their index among the columns of Q."""

import functools
import itertools
import math
from abc import abstractmethod
from typing import cast

import numpy as np

from rl_toolkit.autodiff.functions import concatenate, flatten, one_hot
from rl_toolkit.autodiff.indexing import ensure, take_rows
from rl_toolkit.autodiff.tensor import Tensor, full, tensor, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.envs.codecs.base import (
    MAX_ACTIONS,
    ActionCodec,
    ArrayOrTensor,
    as_given_to_env,
    expect_shape,
    split_columns,
)
from rl_toolkit.envs.spaces import Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import INT64, Array, numbers_in


def sizes_of(space: Space) -> tuple[int, ...]:
    """Return the number of choices in each component of an action."""
    each = (x.sizes or (2,) * min(math.prod(x.shape), MAX_ACTIONS) for x in space.parts)
    return tuple(itertools.chain(*each))


def needs_branching(space: Space) -> bool:
    sizes = sizes_of(space)
    return len(sizes) > 1 and math.prod(sizes) > MAX_ACTIONS


class ActionIndexer(ActionCodec):
    """Converts between actions and their indices, and applies action masks.

    The columns of Q form one or more branches, and an action has one index in each. Its value is
    the mean over the branches, so the best action takes the best index of each.

    Attributes:
        sizes: The number of choices in each component of an action.
        starts: The lowest value of each component.
        branches: The number of columns in each branch.
        n: The total number of columns of Q.
        shape: The shape of one action's indices: () with one branch, and (branches,) otherwise.
    """

    dtype = INT64

    def __init__(self, space: Space, branches: tuple[int, ...]) -> None:
        self.space, self.sizes = space, sizes_of(space)
        each = (x.starts or (0,) * len(sizes_of(x)) for x in space.parts)
        self.starts = tuple(itertools.chain(*each))
        self.branches, self.n = branches, sum(branches)

    @abstractmethod
    def _build_table(self) -> Array: ...

    @functools.cached_property
    def table(self) -> Array:
        """The action, or the value of a component, that each column of Q stands for."""
        return self._build_table().astype(self.space.dtype or INT64)

    @functools.cached_property
    def lookup(self) -> "ActionCodec | list[Raw]":
        """An object that is indexed like this one. For a Discrete space it is a list, for speed."""
        return self if self.space.shape or self.space.children else list(self.table)

    def __getitem__(self, encoded: int | Array) -> Raw:
        space, batch = self.space, np.shape(encoded)[: np.ndim(encoded) - len(self.shape)]
        if not space.children:
            return self.table[encoded].reshape(batch + space.shape)
        parts = split_columns(self.table[encoded].reshape(*batch, len(self.sizes)), space.parts)
        return space.join(map(as_given_to_env, parts, space.parts))

    def decode(self, encoded: Tensor) -> Tree:
        values = flatten(take_rows(tensor(self.table, device=encoded.device), encoded))
        return self.space.join(split_columns(values, self.space.parts))

    def encode(self, actions: Tree) -> Tensor:
        parts = self._checked_parts(actions)
        for x in parts:
            if x.dtype.kind == "f":
                ensure(x == x.floor(), InputError, "Actions must be whole numbers.")
        choices = concatenate([x.astype(INT64) for x in parts], 1) - np.array(self.starts)
        message = f"An action in the batch is out of range: expected one in {self.space}."
        ensure((choices >= 0) & (choices < np.array(self.sizes)), IndexError, message)
        return self._index_of(choices)

    @abstractmethod
    def _index_of(self, choices: Tensor) -> Tensor: ...

    def _is_by_component(self, mask: Raw) -> bool:
        if len(self.sizes) == 1 or not isinstance(mask, tuple):
            return False
        return [np.shape(x)[-1:] for x in mask] == [(n,) for n in self.sizes]

    def sample(self, uniform: ArrayOrTensor, mask: ArrayOrTensor | None) -> ArrayOrTensor:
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
        shape = (len(self.sizes),) if self.space.children else self.space.shape
        return np.reshape(self._choices() + self.starts, (self.n, *shape))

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

    def by_branch(self, x: ArrayOrTensor) -> ArrayOrTensor:
        """Reshape (batch, n, ...) to (batch, branches, width, ...), repeating last columns."""
        x = x if self._is_choice.all() else x[:, self._columns.ravel()]
        return x.reshape(len(x), *self._columns.shape, *x.shape[2:])

    def sample(self, uniform: ArrayOrTensor, mask: ArrayOrTensor | None) -> ArrayOrTensor:
        if mask is None:
            return (uniform * np.array(self.sizes)).astype(INT64) + self.offsets
        return _nth_legal(uniform, self.by_branch(mask) & self._is_choice) + self.offsets

    def argmax(self, q: Tensor, mask: Tensor | None) -> Tensor:
        # The first of equal values wins, so padding never does.
        return cast(Tensor, self.by_branch(masked_values(q, mask)).argmax(2) + self.offsets)

    def split_branches(self, q: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        expect_shape(q.shape, mask=mask)
        legal = full(q.shape, True, bool, q.device) if mask is None else mask.astype(bool)
        legal = self.by_branch(legal) & self._is_choice
        return self.by_branch(q).reshape(-1, self._width), legal.reshape(-1, self._width)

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


def masked_values(q: Tensor, mask: Tensor | None) -> Tensor:
    """Replace the value of each illegal action with minus infinity."""
    expect_shape(q.shape, mask=mask)
    return q if mask is None else where(mask, q, -math.inf)


def indexer_for(space: Space, branching: bool) -> ActionIndexer:
    """Return an indexer for a discrete space, or raise if it has too many choices."""
    if not 0 < sum(sizes_of(space)) <= MAX_ACTIONS:
        raise InputError(
            f"The action space {short_repr(str(space))} has too many actions: the limit is "
            f"{MAX_ACTIONS:,} choices in all its components, since each needs a Q-value of its own."
        )
    branched = branching and len(sizes_of(space)) > 1
    return BranchedIndexer(space) if branched else JointIndexer(space)
