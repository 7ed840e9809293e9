"""Replay's arrays, and reading them in tensor operations so that it compiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np

from rl_toolkit import resources
from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, host_array, where
from rl_toolkit.autodiff.variable import Variable, lazy_zeros, set_memory
from rl_toolkit.devices import CPU, Device, find_device
from rl_toolkit.program.ir import BOOL, DTYPES, FLOAT32, INT64, Array, Shape, Type
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.frames import FrameStore, Layout, Store, read_observations

OLDEST, TOTAL = 0, 1
"""The places in `Table.cursors`."""
Discounts = Sequence[float] | Tensor
"""The powers of gamma, from 0 up: one for each step that a window may span."""


@dataclass(frozen=True)
class RowSchema:
    """The shapes and dtypes of one transition."""

    treedef: trees.TreeDef
    leaves: tuple[Type, ...]
    action: Type
    mask: Shape | None
    cuts: bool = False
    """Whether rows note an exploring action, before which a window then ends."""
    memory: int = 0
    """The width of a recurrent agent's memory, which each row then keeps."""

    @staticmethod
    def like(
        treedef: trees.TreeDef, obs: Sequence[Array], action: Array, mask: Array | None
    ) -> RowSchema:
        return RowSchema(
            treedef,
            tuple(Type(x.shape, x.dtype if x.dtype in DTYPES else FLOAT32) for x in obs),
            Type(action.shape, FLOAT32 if action.dtype.kind == "f" else INT64),
            None if mask is None else mask.shape,
        )


def discounts_for(gamma: float, n_steps: int) -> list[float]:
    return [gamma**k for k in range(n_steps)]


class Storage(Stateful):
    """One row per transition. Transitions are numbered for good; n lives in row n % capacity.

    Column "previous" holds the number of the transition that a row continues, and "next" the row
    that continues it. Both are -1 where there is none. Without frames, each column has a spare row
    at its end, for writes that are to have no effect.
    """

    _unlisted = frozenset({"arrays", "counts", "_memory", "stores", "frame_stores"})

    def __init__(
        self, form: RowSchema, capacity: int, stores: Sequence[Store], extra_bytes: int = 0
    ) -> None:
        """Reserves the memory, unless that and `extra_bytes` are more than the machine has."""
        self.form, self.capacity = form, capacity
        self.stores = stores
        self.frame_stores = [x for x in self.stores if isinstance(x, FrameStore)]
        layout = self._layout()
        self.nbytes = extra_bytes + sum(x.size * x.dtype.itemsize for x in layout.values())
        fitting = math.floor(capacity * resources.memory() / self.nbytes)
        remedy = f"Lower `buffer_size` to well under {fitting:,}."
        resources.require_memory(self.nbytes, f"Replay for {capacity:,} transitions", remedy)
        self._spare = 0 if self.frame_stores else 1
        self.columns = tuple(
            (name, lazy_zeros((rows + self._spare, *rest), dtype))
            for name, ((rows, *rest), dtype) in layout.items()
        )
        self.cursors = Variable([0, 0], INT64)
        """The number of the oldest transition that is still held, and of the next to come."""
        self._attach()

    def _layout(self) -> Layout:
        n, action, mask = self.capacity, self.form.action, self.form.mask
        layout = {
            "action": Type((n, *action.shape), action.dtype),
            "reward": Type((n,), FLOAT32),
            "terminated": Type((n,), BOOL),
            "previous": Type((n,), INT64),
            "next": Type((n,), INT64),
        }
        if mask is not None:
            layout |= dict.fromkeys(("mask", "next_mask"), Type((n, *mask), BOOL))
        if self.form.cuts:
            layout["explored"] = Type((n,), BOOL)
        if self.form.memory:
            layout["memory"] = Type((n, self.form.memory), FLOAT32)
        for store in self.stores:
            layout |= store.layout
        return layout

    def _attach(self) -> None:
        self._memory = {x: host_array(x) for x in (self.cursors, *dict(self.columns).values())}
        self.arrays = {name: self._memory[x][: len(x) - self._spare] for name, x in self.columns}
        """The columns' own memory. Off the processor it is a copy: see `fetch` and `editing`."""
        self.counts: memoryview[int] = self._memory[self.cursors].data
        """The same for the cursors, which is quicker to use than an array."""
        for store in self.stores:
            store.attach(self.arrays)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("arrays", "counts", "_memory"))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._attach()

    @property
    def device(self) -> Device:
        return self.cursors.device

    def fetch(self, *names: str) -> None:
        """Bring `arrays` up to date: those named, or all."""
        if self.device is not CPU:
            named = [column for name, column in self.columns if name in names or not names]
            for variable in self.cursors, *named:
                self._memory[variable][...] = host_array(variable)

    @contextmanager
    def editing(self, device: Device | None = None) -> Iterator[None]:
        """What is written to `arrays` inside then holds on the table's device, or on a new one."""
        self.fetch()
        yield
        if device or self.device is not CPU:
            for variable, memory in self._memory.items():
                set_memory(variable, memory, device or variable.device)

    def to(self, device: str) -> Self:
        if device != self.device:
            with self.editing(find_device(device)):
                pass
        return self

    @property
    def held(self) -> range:
        """The numbers of the transitions that are there."""
        return range(*(self.counts if self.device is CPU else self.cursors.tolist()))

    def hold(self, numbers: range) -> None:
        """Take these as the transitions that are there, once their rows have been filled."""
        self.counts[OLDEST], self.counts[TOTAL] = numbers.start, numbers.stop
        rows = np.arange(numbers.start, numbers.stop) % self.capacity
        previous, following = self.arrays["previous"][rows], self.arrays["next"]
        linked = previous >= numbers.start
        following[rows] = -1
        following[previous[linked] % self.capacity] = rows[linked]

    def clear(self, condition: Tensor) -> None:
        self.cursors.assign(where(condition, self.cursors[TOTAL], self.cursors))

    def read(self, name: str, rows: Tensor) -> Tensor:
        return take_rows(dict(self.columns)[name], rows)

    def preceding(self, rows: Tensor) -> Tensor:
        """The row that each continues, or -1 if that is none or has left."""
        previous = self.read("previous", rows)
        return where(previous >= self.cursors[OLDEST], previous % self.capacity, -1)

    def following(self, rows: Tensor) -> Tensor:
        """The row that goes on with each one's window, or -1."""
        following = self.read("next", rows)
        if self.form.cuts:
            return where(self.read("explored", following.clip(min=0)), -1, following)
        return following

    def gather(self, rows: Tensor, discounts: Discounts, weight: Tensor | None = None) -> Batch:
        """A window of steps from each row. It ends early with its episode or the data."""
        last, steps, reward = rows, rows * 0 + 1, self.read("reward", rows)
        for k in range(1, len(discounts)):
            following = self.following(last)
            goes_on = following >= 0
            last, steps = where(goes_on, following, last), steps + goes_on
            reward = reward + where(goes_on, discounts[k] * self.read("reward", last), 0)
        masked = self.form.mask is not None
        return Batch(
            obs=self.observations("obs", rows),
            action=self.read("action", rows),
            reward=reward,
            next_obs=self.observations("next", last),
            terminated=self.read("terminated", last),
            next_mask=self.read("next_mask", last) if masked else None,
            steps=steps if len(discounts) > 1 else None,
            weight=weight,
            index=rows,
            mask=self.read("mask", rows) if masked else None,
        )

    def observations(self, side: str, rows: Tensor) -> trees.Tree:
        columns = dict(self.columns)
        leaves = (
            read_observations(columns, side, str(i), x, rows)
            for i, x in enumerate(self.form.leaves)
        )
        return trees.unflatten(self.form.treedef, leaves)
