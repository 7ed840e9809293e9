"""The codec for action spaces that have a Box, with or without discrete parts beside it."""

import math
from collections.abc import Iterable
from typing import NamedTuple, cast

import numpy as np

from rl_toolkit.autodiff.functions import concatenate, flatten
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.envs.codecs.base import ActionCodec, ArrayOrTensor, as_given_to_env, split_columns
from rl_toolkit.envs.codecs.discrete import ActionIndexer, indexer_for, sizes_of
from rl_toolkit.envs.spaces import Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import FLOAT32, INT64, Array

_MAX_JOINT_CHOICES = 32  # With more combinations, each discrete component gets its own branch.


class ContinuousCodec(ActionCodec):
    """Encodes the continuous components as numbers from -1 to 1, followed by any discrete indices.

    Attributes:
        size: The number of continuous components.
        discrete: The indexer of the discrete parts together, or None if there are none.
    """

    dtype = FLOAT32

    def __init__(self, space: Space) -> None:
        self.space = space
        self._boxes = tuple(x for x in space.parts if x.kind == "box")
        self._others = tuple(x for x in space.parts if x.kind != "box")
        self.size = sum(math.prod(x.shape) for x in self._boxes)
        self.discrete: ActionIndexer | None = None
        if self._others:
            together = Space("tuple", children=tuple(enumerate(self._others)))
            many = math.prod(sizes_of(together)) > _MAX_JOINT_CHOICES
            self.discrete = indexer_for(together, branching=many)
        self.n = self.discrete.n if self.discrete else 0
        self.shape = (self.size + (len(self.discrete.branches) if self.discrete else 0),)
        self._ranges = tuple(map(_Range.of, self._boxes))

    def split(self, encoded: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Return the continuous components of encoded actions, and discrete indices or None."""
        if self.discrete is None:
            return encoded, None
        index = encoded[..., self.size :].astype(INT64)
        return encoded[..., : self.size], index.reshape(encoded.shape[:-1] + self.discrete.shape)

    def join(self, continuous: ArrayOrTensor, index: ArrayOrTensor | None) -> ArrayOrTensor:
        """Undo `split`, for a batch."""
        if index is None:
            return continuous.astype(FLOAT32)
        parts = [x.reshape(len(x), -1).astype(FLOAT32) for x in (continuous, index)]
        return concatenate(parts, 1) if isinstance(index, Tensor) else np.concatenate(parts, 1)

    def _in_order(self, boxes: Iterable[Raw], others: Iterable[Raw]) -> Raw:
        boxes, others = iter(boxes), iter(others)
        return self.space.join(next(boxes if x.kind == "box" else others) for x in self.space.parts)

    def _scaled(self, continuous: ArrayOrTensor) -> list[ArrayOrTensor]:
        parts = split_columns(continuous, self._boxes)
        return [each.scale(x) for each, x in zip(self._ranges, parts, strict=True)]

    def __getitem__(self, encoded: int | Array) -> Raw:
        if len(self.space.shape) == 1:  # A flat Box needs no splitting into parts.
            return self._ranges[0].scale(encoded).astype(self.space.dtype, copy=False)
        continuous, index = self.split(encoded)
        boxes = map(as_given_to_env, map(np.asarray, self._scaled(continuous)), self._boxes)
        return self._in_order(boxes, self.discrete[index] if self.discrete else ())

    def decode(self, encoded: Tensor) -> Tree:
        continuous, index = self.split(encoded)
        others = self.discrete.decode(index) if self.discrete else ()
        return self._in_order(self._scaled(continuous), others)

    def encode(self, actions: Tree) -> Tensor:
        pairs = zip(self._checked_parts(actions), self.space.parts, strict=True)
        parts = [(leaf.kind == "box", x.reshape(len(x), *leaf.shape)) for x, leaf in pairs]
        boxes, others = ([x for is_box, x in parts if is_box is kind] for kind in (True, False))
        unscaled = [flatten(each.unscale(x)) for each, x in zip(self._ranges, boxes, strict=True)]
        index = self.discrete.encode(tuple(others)) if self.discrete else None
        return cast(Tensor, self.join(concatenate(unscaled, 1), index))

    def sample(self, uniform: ArrayOrTensor, mask: ArrayOrTensor | None) -> ArrayOrTensor:
        index = None
        if discrete := self.discrete:
            index = discrete.sample(uniform[:, self.size :].reshape(-1, *discrete.shape), mask)
        return self.join(2 * uniform[:, : self.size] - 1, index)

    def mask(self, mask: Raw, *batch: int) -> Array:
        if self.discrete is None:
            raise InputError(f"there is an action mask, but {self.space} has no discrete part")
        return self.discrete.mask(mask, *batch)


class _Range(NamedTuple):
    """The bounds of a Box, in the dtype that its actions are stored in."""

    low: Array
    high: Array
    centre: Array
    radius: Array

    @staticmethod
    def of(box: Space) -> "_Range":
        low, high = (np.reshape(x, box.shape) for x in (box.low, box.high))
        values = low, high, low / 2 + high / 2, high / 2 - low / 2
        return _Range(*(np.asarray(x, box.storage) for x in values))

    def scale(self, unit: ArrayOrTensor) -> ArrayOrTensor:
        """Map [-1, 1] to the bounds. The clip keeps rounding from taking an action past them."""
        values = unit.astype(self.low.dtype) * self.radius + self.centre
        if isinstance(values, Tensor):
            return values.clip(self.low, self.high)
        return np.minimum(np.maximum(values, self.low), self.high)

    def unscale(self, values: Tensor) -> Tensor:
        divisor = np.where(self.radius > 0, self.radius, 1).astype(self.low.dtype)
        return ((values.astype(self.low.dtype) - self.centre) / divisor).astype(FLOAT32)


def discrete_part(codec: ActionCodec) -> ActionIndexer | None:
    """Return the indexer of the part of an action that masks apply to, if there is one."""
    return codec.discrete if isinstance(codec, ContinuousCodec) else cast(ActionIndexer, codec)
