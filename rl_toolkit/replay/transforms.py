"""Reads runs of consecutive steps from a table, for agents with a memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from rl_toolkit.autodiff.functions import concatenate
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.scan import scan
from rl_toolkit.autodiff.tensor import Tensor, arange, full, where
from rl_toolkit.autodiff.trees import Tree, leaves_of, map_leaves
from rl_toolkit.program.ir import BOOL, FLOAT32, INT64
from rl_toolkit.replay.batch import Batch, History, SequenceSteps
from rl_toolkit.replay.storage import Discounts, Storage

_SHARE_OF_LARGEST = 0.9  # In a sequence's priority, as in R2D2. The rest is the mean's.


@dataclass(frozen=True)
class Sequencing:
    length: int
    """The steps that are learned from."""
    burn_in: int
    """The steps before them that only warm the state."""

    def around(
        self,
        table: Storage,
        rows: Tensor,
        discounts: Discounts,
        weight: Tensor | None,
        stream: RandomStream,
    ) -> Batch:
        """For each row, a sequence of its episode that has it at a random place.

        The batch has `length` transitions of each, time by time. Where the episode or the data
        end first, the sequence's own transitions fill the rest again, with a weight of 0.
        """
        size, times = len(rows), arange(self.length, rows.device)[:, None]
        earlier, found = _walk(table.preceding, rows, self.length - 1 + self.burn_in)
        back = (stream.uniform((size,)) * self.length).astype(INT64)
        chain, valid = _walk(
            lambda x: table.read("next", x), _at(earlier, back), self.length - 1 + len(discounts)
        )
        lengths = valid[: self.length].sum(0)
        place = times % lengths
        learned = (times < lengths).astype(FLOAT32) * (self.length / lengths.mean())
        weights = learned if weight is None else learned * weight
        batch = table.gather(_at(chain, place).flatten(), discounts, weights.flatten())

        before, first = None, chain[0]
        if self.burn_in:
            ago = back + self.burn_in - arange(self.burn_in, rows.device)[:, None]
            first = (warming := _at(earlier, ago))[0]
            before = SequenceSteps(
                _seen(table, "obs", warming), table.read("action", warming), _at(found, ago)
            )
        # Each observation but the first is where a step led, as is the one after an episode's last.
        later = iter(leaves_of(_seen(table, "next", chain[:-1])))
        obs = map_leaves(lambda x: concatenate([x, next(later)]), _seen(table, "obs", chain[:1]))
        flat = (place * size + arange(size, rows.device)).flatten()
        history = History(
            steps=SequenceSteps(obs, table.read("action", chain), valid),
            before=before,
            memory=table.read("memory", first) if table.form.memory else None,
            place=flat,
            next_place=flat + size * (1 if batch.steps is None else batch.steps),
        )
        return replace(batch, history=history)

    def priorities(self, each: Tensor) -> Tensor:
        """From each transition's own to that of its sequence."""
        each = each.reshape(self.length, -1)
        mixed = _SHARE_OF_LARGEST * each.max(0) + (1 - _SHARE_OF_LARGEST) * each.mean(0)
        return mixed.broadcast_to(each.shape).flatten()


def _walk(link: Callable[[Tensor], Tensor], rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rows and `count` links from them, and which were there. The last that was repeats."""
    start = rows, full(rows.shape, True, BOOL, rows.device)

    def follow(now: tuple[Tensor, Tensor], _: None) -> tuple[Tree, Tree]:
        linked = link(now[0])
        return (where(linked < 0, now[0], linked), linked >= 0), now

    walked: tuple[Tensor, Tensor] = scan(follow, start, None, length=count + 1)[1]
    return walked


def _seen(table: Storage, side: str, rows: Tensor) -> Tree:
    flat = table.observations(side, rows.flatten())
    return map_leaves(lambda x: x.reshape(*rows.shape, *x.shape[1:]), flat)


def _at(x: Tensor, times: Tensor) -> Tensor:
    """From (time, batch), each sequence's entries at its own times."""
    return take_rows(x.flatten(), times * x.shape[1] + arange(x.shape[1], x.device))


def concatenate_batches(first: Batch, second: Batch, length: int) -> Batch:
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


def split_rows(each: Tensor, size: int, length: int) -> tuple[Tensor, Tensor]:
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
