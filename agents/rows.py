"""What it takes to apply one network to many rows, of which some may be absent.

A row is an item of a set, or a player of a team. Such tensors have shape (batch, rows, ...).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.trees import Tree, map_leaves
from rl_toolkit.envs.sets import present_rows
from rl_toolkit.envs.spaces import Path, Space
from rl_toolkit.envs.teams import PLAYER, has_parts
from rl_toolkit.envs.types import Raw


class RowLeaf(NamedTuple):
    """A leaf of an observation. In a set or a team, `space` is that of one row.

    `owner` is the path of the set that it is in, if any.
    """

    path: Path
    space: Space
    owner: Path | None


def row_leaves(space: Space) -> Iterator[RowLeaf]:
    sets = [path for path, _ in space.sets()]
    for path, leaf in space.leaves():
        owner = next((x for x in sets if path[: len(x)] == x), None)
        yield RowLeaf(path, leaf.row if space.players or owner is not None else leaf, owner)


def presence(space: Space, obs: Raw) -> list[Tensor | None]:
    """Return for each leaf which rows are present, shape (batch, rows), or None if it has none."""
    if space.players:
        return [(obs[PLAYER] >= 0) & x for x in has_parts(space)]
    owners = (x.owner for x in row_leaves(space))
    return [None if x is None else present_rows(space, obs, x) for x in owners]


def fold(x: Tree) -> Tree:
    """Reshape each tensor from (batch, rows, ...) to (batch * rows, ...)."""
    return map_leaves(lambda y: y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]), x)


def unfold(x: Tree, batch: int) -> Tree:
    """Reshape each tensor from (batch * rows, ...) to (batch, rows, ...)."""
    return map_leaves(lambda y: y.reshape(batch, len(y) // batch, *y.shape[1:]), x)


def for_each_row(x: Tensor, rows: int) -> Tensor:
    """Repeat (batch, ...) to (batch * rows, ...)."""
    repeated: Tensor = fold(x[:, None].broadcast_to((len(x), rows, *x.shape[1:])))
    return repeated


def along(present: Tensor, x: Tensor) -> Tensor:
    """Add axes to `present`, so that it broadcasts against the leading axes of `x`."""
    return present.reshape(*present.shape, *[1] * (x.ndim - present.ndim))


def masked_mean(x: Tensor, present: Tensor) -> Tensor:
    """Return the mean over the rows that are present, or 0 if none is."""
    weights = along(present, x).astype(x.dtype)
    return (x * weights).sum(1) / weights.sum(1).clip(min=1)


def masked_max(x: Tensor, present: Tensor) -> Tensor:
    """Return the maximum over the rows that are present, or 0 if none is."""
    present = along(present, x)
    return where(present.any(1), where(present, x, -math.inf).max(1), 0)
