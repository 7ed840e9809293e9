"""Replay's columns. They are Variables, so that reading them compiles into the update."""

import copy
import math
from typing import Literal, cast

import numpy as np

from rl_toolkit import resources
from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.functions import minimum, stack
from rl_toolkit.autodiff.indexing import put_rows, take_rows
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, host_array, where
from rl_toolkit.autodiff.variable import Variable, lazy_zeros
from rl_toolkit.devices.base import Device
from rl_toolkit.program.ir import BOOL, FLOAT32, INT64, Array, Type
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.frames import FrameRing
from rl_toolkit.replay.schema import LIVES, MASK, NEXT_MASK, RowSchema

OLDEST, TOTAL = 0, 1  # The entries of `Storage.cursors`.
_NO_LIMIT = 2**62


class Storage(Stateful):
    """A ring of transitions, with one row for each and one column for each field of the schema.

    Transitions are numbered from the start of the run, and number n is in row n % capacity. Rows
    are linked into episodes, so sub-environments may write in any order: "previous" holds the
    number of the transition before, "next" holds the row after, and -1 means none. Observation leaf
    i is in "obs{i}" and "next{i}". For an image those hold frame numbers, which index "frames{i}".

    Attributes:
        frames: The frame ring of each observation leaf that has one.
        columns: Pairs of a name and a Variable. Each has one spare row at its end, which absorbs
            writes that must have no effect.
        cursors: The number of the oldest stored transition, and of the next one to be written.
        nbytes: The memory that it takes when full, with `other_bytes`.
    """

    _unlisted = frozenset({"frames", "_by_name"})
    _visible_until: Variable | None = None

    def __init__(
        self, schema: RowSchema, capacity: int, frames: dict[int, FrameRing], other_bytes: int = 0
    ) -> None:
        self.schema, self.capacity, self.frames = schema, capacity, frames
        layout = {name: (capacity + 1, row) for name, row in self._row_types().items()}
        layout |= {f"frames{i}": (ring.room, ring.frame) for i, ring in frames.items()}
        self.nbytes = other_bytes + sum(n * x.size * x.dtype.itemsize for n, x in layout.values())
        fitting = math.floor(capacity * resources.memory() / self.nbytes)
        remedy = f"Lower `buffer_size` to well under {fitting:,}."
        resources.require_memory(self.nbytes, f"Replay for {capacity:,} transitions", remedy)
        self._by_name = {k: lazy_zeros((n, *x.shape), x.dtype) for k, (n, x) in layout.items()}
        self.columns = tuple(self._by_name.items())
        self.cursors = Variable([0, 0], INT64)

    def _row_types(self) -> dict[str, Type]:
        types = self.schema.action_columns | {"reward": Type((), FLOAT32)}
        types["terminated"] = Type((), BOOL)
        types |= dict.fromkeys(("previous", "next"), Type((), INT64)) | dict(self.schema.extras)
        for i, leaf in enumerate(self.schema.observations):
            stored = Type((self.frames[i].stack,), INT64) if i in self.frames else leaf
            types |= {f"obs{i}": stored, f"next{i}": stored}
        return types | {f"mark{i}": Type((), INT64) for i in self.frames}

    @property
    def device(self) -> Device:
        return self.cursors.device

    @property
    def stored(self) -> range:
        """The numbers of the transitions that it holds now."""
        return range(*host_array(self.cursors).tolist())

    def array(self, name: str) -> Array:
        """Return a column without its spare row: a view on the CPU, and a copy elsewhere."""
        column = host_array(self._by_name[name])
        return column if name.startswith("frames") else column[: self.capacity]

    def set_stored(self, numbers: range) -> None:
        """Declare these transitions stored after their rows were filled, and rebuild "next"."""
        self.cursors.assign([numbers.start, numbers.stop])
        rows = np.arange(numbers.start, numbers.stop) % self.capacity
        previous, following = self.array("previous")[rows], self.array("next")
        linked = previous >= numbers.start
        following[rows] = -1
        following[previous[linked] % self.capacity] = rows[linked]

    def visible(self) -> Tensor:
        """Return the `cursors` for readers, which leave out any hidden transitions."""
        if self._visible_until is None:
            return self.cursors
        return stack([self.cursors[OLDEST], minimum(self.cursors[TOTAL], self._visible_until)])

    def allow_hiding(self) -> Variable:
        """Prepare for `hide_next`. Return the state that it sets, for a checkpoint to save."""
        self._visible_until = Variable(_NO_LIMIT, INT64)
        return self._visible_until

    def hide_next(self, count: int) -> bool:
        """Hide the next `count` transitions, so that one thread may write while another reads.

        The transitions that they could overwrite are evicted at once. If none would be left, this
        does nothing and returns False.
        """
        stored = self.stored
        oldest = max(stored.start, stored.stop + count - self.capacity)
        for i, ring in self.frames.items():
            marks, first_kept = self.array(f"mark{i}"), ring.first_kept_after(count)
            while oldest in stored and ring.first_needed(marks[oldest % len(marks)]) < first_kept:
                oldest += 1
        if oldest not in stored:
            return False
        self.cursors.assign([oldest, stored.stop])
        cast(Variable, self._visible_until).assign(stored.stop)
        return True

    def show_all(self) -> None:
        cast(Variable, self._visible_until).assign(_NO_LIMIT)

    def without_hiding(self) -> "Storage":
        """Return the same storage, for a reader on the thread that writes."""
        alias = copy.copy(self)
        alias._visible_until = None  # noqa: SLF001
        return alias

    def clear_if(self, condition: Tensor) -> None:
        self.cursors.assign(where(condition, self.cursors[TOTAL], self.cursors))

    def read(self, name: str, rows: Tensor) -> Tensor:
        return take_rows(self._by_name[name], rows)

    def write(self, name: str, rows: Tensor, values: Tensor) -> None:
        column = self._by_name[name]
        column.assign(put_rows(column, rows, values.astype(column.dtype)))

    def next_rows(self, rows: Tensor) -> Tensor:
        """Return the row after each one in its episode, or -1 if none is visible."""
        following = self.read("next", rows)
        if self._visible_until is None:
            return following
        oldest, total = self.visible()
        return where((following - oldest) % self.capacity < total - oldest, following, -1)

    def previous_rows(self, rows: Tensor) -> Tensor:
        """Return the row before each one in its episode, or -1 if none is stored."""
        previous = self.read("previous", rows)
        return where(previous >= self.cursors[OLDEST], previous % self.capacity, -1)

    def is_terminal(self, rows: Tensor) -> Tensor:
        """Return whether each row terminated its episode, or lost a life if `LIVES` is stored."""
        terminated = self.read("terminated", rows)
        if not self.schema.extra(LIVES):
            return terminated
        previous = self.previous_rows(rows)
        has_fewer = self.read(LIVES, rows) < self.read(LIVES, previous.clip(min=0))
        return terminated | ((previous >= 0) & has_fewer)

    def read_observations(self, side: Literal["obs", "next"], rows: Tensor) -> trees.Tree:
        """Return the observations before or after the action, with `rows.shape` as leading axes."""
        leaves = []
        for i, leaf in enumerate(self.schema.observations):
            values = self.read(f"{side}{i}", rows)
            if i in self.frames:
                frames = self.read(f"frames{i}", values % self.frames[i].room)
                values = frames.reshape(*rows.shape, *leaf.shape)
            leaves.append(values)
        return trees.unflatten(self.schema.treedef, iter(leaves))

    def read_actions(self, rows: Tensor) -> trees.Tree:
        leaves = (self.read(name, rows) for name in self.schema.action_columns)
        return trees.unflatten(self.schema.action_treedef, leaves)

    def read_batch(self, rows: Tensor, weight: Tensor | None = None) -> Batch:
        """Return the one-step transitions in these rows. Compiling drops the unused reads."""
        extras = {name: self.read(name, rows) for name, _ in self.schema.extras}
        return Batch(
            obs=self.read_observations("obs", rows),
            action=self.read_actions(rows),
            reward=self.read("reward", rows),
            next_obs=self.read_observations("next", rows),
            terminated=self.is_terminal(rows),
            mask=extras.pop(MASK, None),
            next_mask=extras.pop(NEXT_MASK, None),
            weight=weight,
            index=rows,
            extras=extras or None,
        )
