"""`Transition`: what a source of experience gives, and a writer takes."""

from dataclasses import dataclass
from typing import Any

from rl_toolkit.program.ir import Array

PerLane = Any
"""One value, or from several lanes an array with a row for each."""


@dataclass(slots=True)
class Transition:
    """A checked step. Observations are in parts, and actions are the environment's own."""

    obs: list[Array]
    action: PerLane
    reward: PerLane
    next_obs: list[Array]
    terminated: PerLane
    ended: PerLane
    """Terminated or truncated."""
    mask: Array | None
    next_mask: Array | None
    lanes: Array | None = None
    """Which of several lanes the rows are from. None stands for all."""

    def pick(self, rows: int | Array) -> "Transition":
        """One lane's row, or the rows of some lanes."""
        return Transition(
            obs=[part.take(rows, 0) for part in self.obs],
            action=self.action.take(rows, 0),
            reward=self.reward[rows],
            next_obs=[part.take(rows, 0) for part in self.next_obs],
            terminated=self.terminated[rows],
            ended=self.ended[rows],
            mask=None if self.mask is None else self.mask.take(rows, 0),
            next_mask=None if self.next_mask is None else self.next_mask.take(rows, 0),
            lanes=None if isinstance(rows, int) else rows,
        )
