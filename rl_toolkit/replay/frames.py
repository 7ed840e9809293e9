"""Two ways to store one array of an observation: whole, or as frames that are kept once."""

from collections.abc import Sequence

from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import INT64, Array, Type

Layout = dict[str, Type]
_SPARE_BYTES = 32 << 20
_FRAME_BYTES = 256  # Images of at least this size are stored as frames.


class Store:
    layout: Layout
    """The columns that it needs."""

    def attach(self, arrays: dict[str, Array]) -> None:
        """Take hold of those columns' memory."""

    def write(self, row: int, previous: int, obs: Array, next_obs: Array) -> None:
        """`previous` is the row that this one continues, or -1."""
        raise NotImplementedError

    def ends_in(self, row: int, obs: Array) -> bool:
        """Whether this row's step led to that observation."""
        raise NotImplementedError


class WholeStore(Store):
    """Each row has its own copy of both observations, which is quickest for small ones."""

    def __init__(self, name: str, type_: Type, capacity: int) -> None:
        self.name = name
        rows = Type((capacity, *type_.shape), type_.dtype)
        self.layout: Layout = {f"obs{name}": rows, f"next{name}": rows}

    def attach(self, arrays: dict[str, Array]) -> None:
        self._obs, self._next = (arrays[name] for name in self.layout)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("_obs", "_next"))

    def write(self, row: int, previous: int, obs: Array, next_obs: Array) -> None:
        self._obs[row] = obs
        self._next[row] = next_obs

    def ends_in(self, row: int, obs: Array) -> bool:
        return bool(self._next[row].tobytes() == obs.tobytes())


class FrameStore(Store):
    """Rows hold frame numbers. Frames are compared before they are shared, so none is ever wrong.

    A transition adds one frame, and an episode one more. Frames live in a ring with some room to
    spare; if very short episodes use that up, the oldest transitions leave early.
    """

    def __init__(self, name: str, type_: Type, capacity: int, stack: int) -> None:
        self.name = name
        self.stack = stack if type_.shape[0] == stack else 1
        frame = type_.shape[1:] if self.stack > 1 else type_.shape
        affordable = _SPARE_BYTES * self.stack // max(1, type_.size * type_.dtype.itemsize)
        self.reach = min(64 + capacity // 128, 2048) * self.stack
        """How far back a new row may point. That bounds which rows a lost frame can affect."""
        spare = max(capacity // 32, min(2 * self.stack * capacity, affordable))
        self.room = capacity + spare + self.reach + 4 * self.stack
        self.count = 0
        self.crowded = False  # Whether the user has heard that rows leave early.
        numbers = Type((capacity, self.stack), INT64)
        self.layout: Layout = {
            f"obs{name}": numbers,
            f"next{name}": numbers,
            f"mark{name}": Type((capacity,), INT64),
            f"frames{name}": Type((self.room, *frame), type_.dtype),
        }

    def attach(self, arrays: dict[str, Array]) -> None:
        self._obs, self._next, self._mark, self.frames = (arrays[name] for name in self.layout)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("_obs", "_next", "_mark", "frames"))

    def write(self, row: int, previous: int, obs: Array, next_obs: Array) -> None:
        self._mark[row] = self.count
        before, after = (x.reshape(self.stack, *self.frames.shape[1:]) for x in (obs, next_obs))
        numbers = self._next[previous].tolist() if previous >= 0 else []
        if not numbers or numbers[0] < self.count - self.reach:
            numbers = self._append(before)
        self._obs[row] = numbers
        slides = before[1:].tobytes() == after[:-1].tobytes()
        self._next[row] = numbers[1:] + self._append(after[-1:]) if slides else self._append(after)

    def _append(self, frames: Array) -> list[int]:
        numbers = []
        for i, frame in enumerate(frames):
            if not i or frame.tobytes() != frames[i - 1].tobytes():
                self.frames[self.count % self.room] = frame
                self.count += 1
            numbers.append(self.count - 1)
        return numbers

    def ends_in(self, row: int, obs: Array) -> bool:
        return bool(self.frames[self._next[row] % self.room].tobytes() == obs.tobytes())

    def first_frame(self, row: int) -> int:
        """No row from this one on points to an earlier frame."""
        return max(0, int(self._mark[row]) - self.reach)

    def may_be_lost(self, row: int) -> bool:
        return self.first_frame(row) < self.count - self.room


def stores_for(leaves: Sequence[Type], capacity: int, stack: int | None) -> list[Store]:
    """With no `stack`, even images are stored whole."""
    return [
        FrameStore(str(i), x, capacity, stack)
        if stack and len(x.shape) > 1 and x.size * x.dtype.itemsize >= _FRAME_BYTES
        else WholeStore(str(i), x, capacity)
        for i, x in enumerate(leaves)
    ]


def read_observations(
    columns: dict[str, Variable], side: str, name: str, type_: Type, rows: Tensor
) -> Tensor:
    """The "obs" or "next" observations of some rows."""
    found = take_rows(columns[side + name], rows)
    if (frames := columns.get(f"frames{name}")) is None:
        return found
    return take_rows(frames, found % len(frames)).reshape(len(rows), *type_.shape)
