"""`ReplayBuffer`."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from rl_toolkit.autodiff.calls import Call
from rl_toolkit.autodiff.jit import Jit
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.autodiff.variable import RandomStream
from rl_toolkit.errors import InputError, brief
from rl_toolkit.program.ir import BOOL, DTYPES, FLOAT32, INT64, Array, Type
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.observations import FrameStore, WholeStore, split
from rl_toolkit.replay.priorities import FILL_WIDTH, SumTree
from rl_toolkit.replay.table import Table
from rl_toolkit.settings import number

_draw, _fill, _update = Jit(Table.draw), Jit(SumTree.fill), Jit(SumTree.update)
_CROWDED = (
    "Replay has room for the images of only %d of its %d transitions, since episodes are very "
    "short or `stacked_frames` is wrong. The oldest transitions leave early."
)
_FRAME_BYTES = 256  # Images of at least this size are stored as frames.


class ReplayBuffer:
    """The latest `capacity` transitions. The first one added fixes all shapes and dtypes.

    With `n_steps`, a sample spans up to that many consecutive steps, discounted by `gamma`. With
    `stacked_frames`, observations whose first axis has that length are stored a frame at a time.
    Left out, that is done for uint8 screens if the first transition shifts them by one frame.
    """

    def __init__(
        self,
        capacity: int,
        seed: int | None = None,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        stacked_frames: int | None = None,
        prioritized: bool = False,
        priority_alpha: float = 0.5,
        priority_eps: float = 1e-6,
    ) -> None:
        self.capacity: int = number("capacity", capacity, int, 1)
        self._n_steps = number("n_steps", n_steps, int, 1, 64)
        self._gamma = number("gamma", gamma, float, 0, 1)
        self._stack = stacked_frames and number("stacked_frames", stacked_frames, int, 1, 1024)
        self._prioritized = prioritized
        self._alpha = number("priority_alpha", priority_alpha, float, 0, 1)
        self._eps = number("priority_eps", priority_eps, float, 0)
        self._stream = RandomStream(seed)
        self._stores: list[Any] = []
        self._frames: list[FrameStore] = []
        # Transitions are numbered for good; number n lives in row n % capacity.
        self._oldest = self._total = 0
        self._latest = np.full(1, -1)  # Per environment, the last transition of an open episode.
        self._in_tree = range(0)
        self._warned = False
        self._filler: Call | None = None

    def __len__(self) -> int:
        return self._total - self._oldest

    @property
    def nbytes(self) -> int:
        """The memory that it takes when full, once it knows the shapes."""
        return self._nbytes if self._stores else 0

    def add(
        self,
        obs: Any,
        action: Any,
        reward: float,
        next_obs: Any,
        terminated: bool,
        truncated: bool = False,
        *,
        mask: Any = None,
        next_mask: Any = None,
    ) -> None:
        """Copy one transition in. It continues the last one if it starts where that ended."""
        before: list[Array] = []
        after: list[Array] = []
        outlines = split(obs, before), split(next_obs, after)
        action = np.asarray(action)
        if next_mask is None and mask is not None:
            raise InputError("`mask` needs `next_mask` too, which the bootstrap target uses.")
        masks = None if next_mask is None else np.asarray(next_mask, bool)
        _require_finite(obs=before, next_obs=after, reward=[np.asarray(reward)], action=[action])
        if not self._stores:
            self._stack = self._stack or max(map(_evident_stack, before, after))
            self._open(obs, action, masks)
        table = self._table
        _require_same("structure", outlines, (table.outline, table.outline))
        _require_same(
            "shapes", [x.shape for x in before + after], [x.shape for x in table.leaves] * 2
        )
        _require_same("action", action.shape, self._action.shape[1:])
        _require_same("reward", np.shape(reward), ())
        _require_same("mask", () if masks is None else masks.shape, self._mask_shape)
        before, after = (
            [self._as_stored(i, x) for i, x in enumerate(side)] for side in (before, after)
        )
        row = self._latest[0] % self.capacity
        if not all(store.ends_in(row, x) for store, x in zip(self._stores, before, strict=True)):
            self._latest[0] = -1
        mask = True if mask is None else mask
        self._write(
            0,
            before,
            action,
            float(reward),
            after,
            terminated,
            terminated or truncated,
            mask,
            masks,
        )

    def _as_stored(self, position: int, array: Array) -> Array:
        stored = array.astype(self._table.leaves[position].dtype, copy=False)
        if stored.dtype.kind != "f" and stored is not array and not np.array_equal(stored, array):
            raise InputError(
                f"Replay holds {stored.dtype}, as it was first given, which cannot hold "
                f"{brief(array)}."
            )
        return stored

    def sample(self, batch_size: int, *, beta: float = 1.0) -> Batch:
        """Draw with replacement. `beta` is the exponent of prioritized replay's weights."""
        size = number("batch_size", batch_size, int, 1, 2**24)
        if not len(self):
            raise InputError("The replay buffer is empty: `add` a transition before you sample.")
        self._publish(number("beta", beta, float, 0, 1))
        batch: Batch = map_leaves(_as_array, _draw(self._table, size))
        return batch

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Set the priorities of sampled transitions, usually to `abs(result.td_error)`."""
        if not self._prioritized:
            raise InputError("This buffer has no priorities. Make it with prioritized=True.")
        rows, values = np.asarray(index), np.asarray(priorities, np.float64)
        if rows.ndim != 1 or rows.shape != values.shape or rows.dtype.kind not in "iu":
            raise InputError(
                f"Expected one priority per integer index, not {values.shape} for {rows.shape}."
            )
        rows = rows.astype(INT64)
        if (
            (rows < 0)
            | (rows >= self.capacity)
            | ((rows - self._oldest) % self.capacity >= len(self))
        ).any():
            raise InputError("An index is not that of a stored transition. Pass `batch.index`.")
        if rows.size:
            self._publish()
            _update(self._table.tree, rows, values)

    def _open(self, obs: Any, action: Array, mask: Array | None, lanes: int = 1) -> None:
        """Work out the size from one transition's shapes, and reserve the memory if it fits."""
        leaves: list[Array] = []
        outline, n = split(obs, leaves), self.capacity
        types = tuple(Type(x.shape, x.dtype) for x in leaves)
        stores: list[Any] = [
            FrameStore(str(i), x, n, self._stack or 1)
            if leaf.ndim > 1 and leaf.nbytes >= _FRAME_BYTES
            else WholeStore(str(i), x, n)
            for i, (x, leaf) in enumerate(zip(types, leaves, strict=True))
        ]
        layout = {
            "action": Type((n, *action.shape), FLOAT32 if action.dtype.kind == "f" else INT64),
            "reward": Type((n,), FLOAT32),
            "terminated": Type((n,), BOOL),
            "previous": Type((n,), INT64),
            "next": Type((n,), INT64),
        }
        self._mask_shape = () if mask is None else mask.shape
        if mask is not None:
            layout |= dict.fromkeys(("mask", "next_mask"), Type((n, *mask.shape), BOOL))
        for store in stores:
            layout |= store.layout
        self._nbytes = (
            sum(x.size * x.dtype.itemsize for x in layout.values()) + 9 * n * self._prioritized
        )
        if self._nbytes > (memory := _memory()):
            raise InputError(
                f"Replay for {n:,} transitions needs {self._nbytes / 1e9:,.1f} GB, but this "
                "machine "
                f"has {memory / 1e9:,.1f} GB. Lower `buffer_size` to well under "
                f"{math.floor(n * memory / self._nbytes):,}."
            )
        tree = SumTree(n, self._alpha, self._eps) if self._prioritized else None
        self._table = Table(layout, outline, types, self._n_steps, self._gamma, self._stream, tree)
        self._stores, self._frames = stores, [x for x in stores if isinstance(x, FrameStore)]
        self._latest = np.full(lanes, -1)
        self._attach()

    def _attach(self) -> None:
        """Writing goes straight to the table's memory."""
        for store in self._stores:
            store.attach(dict(self._table.columns))
        self._columns = columns = {name: x._data for name, x in self._table.columns}
        self._action, self._reward, self._terminated = (
            columns[x] for x in ("action", "reward", "terminated")
        )
        self._previous, self._next = columns["previous"], columns["next"]
        self._writers = [(i, store.write) for i, store in enumerate(self._stores)]
        # A memoryview sets one number in half the time that NumPy takes.
        scalars = self._latest, self._reward, self._terminated, self._previous, self._next
        self._quick: list[Any] = [x.data for x in scalars]

    def _write(
        self,
        lane: int,
        obs: Sequence[Array],
        action: Any,
        reward: float,
        next_obs: Sequence[Array],
        terminated: bool,
        ended: bool,
        mask: Any,
        next_mask: Any,
    ) -> None:
        """Store a transition that has been checked, and that continues its lane's open episode."""
        latest, rewards, terminals, before, after = self._quick
        total, capacity, previous = self._total, self.capacity, latest[lane]
        row = total % capacity
        if total - self._oldest == capacity:
            self._oldest += 1
        self._action[row] = action
        rewards[row] = reward
        terminals[row] = terminated
        before[row] = previous
        after[row] = earlier = -1
        if previous >= self._oldest:
            earlier = previous % capacity
            after[earlier] = row
        if next_mask is not None:
            self._columns["mask"][row] = mask
            self._columns["next_mask"][row] = next_mask
        for i, write in self._writers:
            write(row, earlier, obs[i], next_obs[i])
        latest[lane] = -1 if ended else total
        self._total = total + 1
        for store in self._frames:
            while store.may_be_lost(self._oldest % capacity):
                self._oldest += 1
                if not self._warned and len(self) < 0.9 * capacity:
                    self._warned = True
                    logging.getLogger("rl_toolkit").warning(_CROWDED, len(self), capacity)

    def _write_many(self, lanes: Array, *fields: Any) -> None:
        """`_write` for several lanes. Each field has one entry for each of `lanes`."""
        obs, action, reward, next_obs, terminated, ended, mask, next_mask = fields
        if self._frames or len(lanes) > self.capacity:
            for i, lane in enumerate(lanes.tolist()):
                masks = (None, None) if mask is None else (mask[i], next_mask[i])
                before, after = [x[i] for x in obs], [x[i] for x in next_obs]
                self._write(
                    lane, before, action[i], reward[i], after, terminated[i], ended[i], *masks
                )
            return
        numbers, previous = np.arange(self._total, self._total + len(lanes)), self._latest[lanes]
        self._total += len(lanes)
        self._oldest = max(self._oldest, self._total - self.capacity)
        rows, linked = numbers % self.capacity, previous >= self._oldest
        self._action[rows], self._reward[rows], self._terminated[rows] = action, reward, terminated
        self._previous[rows], self._next[rows] = previous, -1
        self._next[previous[linked] % self.capacity] = rows[linked]
        if mask is not None:
            self._columns["mask"][rows], self._columns["next_mask"][rows] = mask, next_mask
        for i, store in enumerate(self._stores):
            store.write(rows, None, obs[i], next_obs[i])
        self._latest[lanes] = np.where(ended, -1, numbers)

    def _publish(self, beta: float = 1.0) -> None:
        """Let compiled sampling see what was added since the last time."""
        extent = self._table.extent._data
        extent[0] = self._oldest % self.capacity
        extent[1] = self._total - self._oldest
        if self._prioritized:
            self._table.beta._data[()] = beta
            known, self._in_tree = self._in_tree, range(self._oldest, self._total)
            # Rows that left early lose their priority. The others have been overwritten.
            self._set_leaves(max(known.start, self._total - self.capacity), self._oldest, False)
            self._set_leaves(max(known.stop, self._oldest), self._total, True)

    def _set_leaves(self, start: int, stop: int, present: bool) -> None:
        for first in range(start, stop, FILL_WIDTH):
            if self._filler is None or not self._filler.current():
                self._filler = _fill.call_for(self._table.tree, np.int64(0), np.int64(1), np.True_)
            at, count, there = self._filler.arguments
            at[()], count[()], there[()] = first, stop - first, present
            self._filler.run()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_filler", "_quick"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._stores:
            self._attach()


def _require_finite(**fields: list[Array]) -> None:
    for name, arrays in fields.items():
        for x in arrays:
            if x.dtype not in DTYPES or (x.dtype.kind == "f" and not np.isfinite(x).all()):
                raise InputError(f"`{name}` must hold finite numbers, but has {brief(x)}.")


def _require_same(name: str, found: Any, wanted: Any) -> None:
    if found != wanted:
        raise InputError(f"This transition does not fit in its {name}: {found}, not {wanted}.")


def _evident_stack(obs: Array, next_obs: Array) -> int:
    """Three planes are taken for colours, which a blank screen would also seem to shift."""
    screens = (
        obs.dtype == np.uint8 and obs.ndim >= 3 and 3 != len(obs) <= 16 < min(obs.shape[1:3]) / 2
    )
    return len(obs) if screens and np.array_equal(obs[1:], next_obs[:-1]) else 1


def _as_array(leaf: Any) -> Any:
    return leaf._data if isinstance(leaf, Tensor) else leaf


def _memory() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return int(min(limits))
