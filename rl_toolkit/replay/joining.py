"""Makes one batch of those that two tables gave, and takes what was learned apart again."""

from dataclasses import replace

from rl_toolkit.autodiff.functions import concatenate
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import Tree, leaves_of, map_leaves
from rl_toolkit.replay.batch import Batch, History


def joined(first: Batch, second: Batch, length: int) -> Batch:
    """Both go time by time through sequences of this length, and so does the result."""

    def rows(a: Tree, b: Tree) -> Tree:
        a, b = map_leaves(lambda x: _by_time(x, length), (a, b))
        return map_leaves(_flat, _side_by_side(a, b, axis=1))

    whole: Batch = rows(*(replace(x, history=None) for x in (first, second)))
    if not (a := first.history) or not (b := second.history):
        return whole
    left, right = (len(x.place) // length for x in (a, b))

    def places(history: History, size: int, offset: int) -> list[Tensor]:
        both = history.place, history.next_place
        return [x // size * (left + right) + x % size + offset for x in both]

    steps, before = _side_by_side(a[:2], b[:2], axis=1)
    memory = _side_by_side(a.memory, b.memory, axis=0)
    at = rows(places(a, left, 0), places(b, right, left))
    return replace(whole, history=History(steps, before, memory, *at))


def parted(each: Tensor, size: int, length: int) -> tuple[Tensor, Tensor]:
    """A value for each row, as those of the first batch's `size` sequences, and the second's."""
    by_time = each.reshape(length, -1)
    return by_time[:, :size].flatten(), by_time[:, size:].flatten()


def _by_time(x: Tensor | None, length: int) -> Tensor | None:
    return None if x is None else x.reshape(length, -1, *x.shape[1:])


def _flat(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.reshape(-1, *x.shape[2:])


def _side_by_side(a: Tree, b: Tree, axis: int) -> Tree:
    pairs = zip(leaves_of(a), leaves_of(b), strict=True)
    both = (None if x is None else concatenate([x, y], axis) for x, y in pairs)
    return map_leaves(lambda _: next(both), a)
