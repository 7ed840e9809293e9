"""Replay's arrays, and sampling written in tensor operations so that it compiles."""

from typing import Any

from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, arange, where
from rl_toolkit.autodiff.variable import RandomStream, Variable, unwritten_zeros
from rl_toolkit.program.ir import FLOAT32, FLOAT64, INT64, Type
from rl_toolkit.replay import observations
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.priorities import SumTree


class Table(Stateful):
    """One row per transition. Column "next" holds the row that continues a row's episode, or -1."""

    def __init__(
        self,
        layout: dict[str, Type],
        outline: Any,
        leaves: tuple[Type, ...],
        n_steps: int,
        gamma: float,
        stream: RandomStream,
        tree: SumTree | None,
    ) -> None:
        self.columns = tuple((name, unwritten_zeros(*type_)) for name, type_ in layout.items())
        self.outline, self.leaves = outline, leaves
        self.n_steps, self.gamma = n_steps, gamma
        self.stream, self.tree = stream, tree
        self.extent = Variable([0, 0], INT64)  # The oldest row, and how many there are.
        self.beta = Variable(1.0, FLOAT64)

    def draw(self, size: int) -> Batch:
        fractions = self.stream.uniform((size,), FLOAT64)
        if self.tree is None:
            capacity = len(dict(self.columns)["reward"])
            rows = self.extent[0] + (fractions * self.extent[1]).astype(INT64)
            return self.gather(where(rows < capacity, rows, rows - capacity))
        rows = self.tree.find((arange(size) + fractions) / size)
        mass = take_rows(self.tree.levels[0], rows)
        share = (mass.min() / mass).astype(FLOAT32).clip(min=1e-30)
        return self.gather(rows, weight=(share.log() * self.beta.astype(FLOAT32)).exp())

    def gather(self, rows: Tensor, weight: Tensor | None = None) -> Batch:
        """A window of up to `n_steps` from each row. It ends early with its episode or the data."""
        columns = dict(self.columns)
        last, steps, reward = rows, rows * 0 + 1, take_rows(columns["reward"], rows)
        for k in range(1, self.n_steps):
            following = take_rows(columns["next"], last)
            goes_on = following >= 0
            last, steps = where(goes_on, following, last), steps + goes_on
            reward = reward + where(goes_on, self.gamma**k * take_rows(columns["reward"], last), 0)
        masked = "mask" in columns
        return Batch(
            obs=self.observations("obs", rows),
            action=take_rows(columns["action"], rows),
            reward=reward,
            next_obs=self.observations("next", last),
            terminated=take_rows(columns["terminated"], last),
            next_mask=take_rows(columns["next_mask"], last) if masked else None,
            steps=steps if self.n_steps > 1 else None,
            weight=weight,
            index=rows,
            mask=take_rows(columns["mask"], rows) if masked else None,
        )

    def observations(self, side: str, rows: Tensor) -> Any:
        columns = dict(self.columns)
        leaves = (
            observations.read(columns, side, str(i), x, rows) for i, x in enumerate(self.leaves)
        )
        return observations.join(self.outline, leaves)
