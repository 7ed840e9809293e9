"""The interface that every action codec implements."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from rl_toolkit.autodiff.functions import flatten
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.autodiff.trees import Tree, map_leaves
from rl_toolkit.envs.spaces import Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import FLOAT32, Array, DType, Shape

MAX_ACTIONS = 65_536
ArrayOrTensor = Any  # Some methods serve both NumPy code and compiled code, with one formula.


class ActionCodec(ABC):
    """Converts between the environment's actions and encoded actions.

    An encoded action is one array, whatever the structure and the units of the action space.

    Attributes:
        space: The action space.
        shape: The shape of one encoded action.
        dtype: The dtype of encoded actions.
        n: The width of an action mask, which is 0 without a discrete part.
    """

    space: Space
    shape: Shape
    dtype: ClassVar[DType]
    n: int

    @abstractmethod
    def __getitem__(self, encoded: int | Array) -> Raw:
        """Return the environment's action for one encoded action, or a batch for a batch."""

    @functools.cached_property
    def lookup(self) -> "ActionCodec | list[Raw]":
        """An object that is indexed like this one, for one action at a time."""
        return self

    @abstractmethod
    def decode(self, encoded: Tensor) -> Tree:
        """Return the environment's actions for a batch, in tensor operations."""

    @abstractmethod
    def encode(self, actions: Tree) -> Tensor:
        """Encode a batch of the environment's actions. An invalid discrete one raises."""

    @abstractmethod
    def sample(self, uniform: ArrayOrTensor, mask: ArrayOrTensor | None) -> ArrayOrTensor:
        """Turn numbers in [0, 1) of shape (batch, *shape) into uniformly random legal actions."""

    @abstractmethod
    def mask(self, mask: Raw, *batch: int) -> Array:
        """Convert a mask in any accepted form to booleans of shape (*batch, n)."""

    def contains(self, action: Raw) -> bool:
        try:
            parts = [np.asarray(x) for x in self.space.split(action)]
        except ValueError:
            return False
        return all(
            x.shape == leaf.shape and x.dtype.kind in "biuf" and leaf.holds(x).all()
            for x, leaf in zip(parts, self.space.parts, strict=True)
        )

    def _checked_parts(self, actions: Tree) -> list[Tensor]:
        """Return the leaves of a batch of actions, each flattened to (batch, components)."""
        parts = self.space.split(actions, "an action")
        for x, leaf in zip(parts, self.space.parts, strict=True):
            expect_shape(parts[0].shape[:1] + leaf.shape, action=x)
        return list(map(flatten, parts))


def split_columns(columns: ArrayOrTensor, leaves: Sequence[Space]) -> list[ArrayOrTensor]:
    """Cut (..., components) into one array of shape (..., *leaf.shape) for each leaf."""
    stops = itertools.accumulate(math.prod(leaf.shape) for leaf in leaves)
    return [
        columns[..., stop - math.prod(leaf.shape) : stop].reshape(columns.shape[:-1] + leaf.shape)
        for stop, leaf in zip(stops, leaves, strict=True)
    ]


def as_given_to_env(values: Array, leaf: Space) -> Raw:
    """Cast to the leaf's dtype. A single discrete choice becomes a scalar, as Gymnasium's are."""
    typed = values.astype(leaf.dtype)
    return typed if leaf.kind == "box" else typed[()]


def expect_shape(shape: Shape, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and x.shape != shape:
            raise InputError(f"`{name}` must have shape {shape}, but has {x.shape}.")


def encoded_actions(codec: ActionCodec, actions: Raw) -> Array:
    """Encode a batch of the environment's actions that is given as arrays."""
    widened = map_leaves(lambda x: x.astype(FLOAT32) if x.dtype == "float16" else x, actions)
    return codec.encode(map_leaves(tensor, widened)).numpy()
