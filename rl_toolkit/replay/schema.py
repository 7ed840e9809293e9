"""`Transition`: what a source of experience gives, and a writer takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

PerLane = Any
"""One value, or from several lanes an array or a tensor with a row for each."""


@dataclass(slots=True)
class Transition:
    """A checked step. Observations are in parts, and actions are the environment's own."""

    obs: Sequence[PerLane]
    action: PerLane
    reward: PerLane
    next_obs: Sequence[PerLane]
    terminated: PerLane
    truncated: PerLane
    mask: PerLane = None
    next_mask: PerLane = None
    memory: PerLane = None
    """What a recurrent agent remembered before it saw `obs`."""

    def pick(self, lane: int) -> "Transition":
        return Transition(
            obs=[part[lane, ...] for part in self.obs],
            action=self.action[lane],
            reward=self.reward[lane],
            next_obs=[part[lane, ...] for part in self.next_obs],
            terminated=self.terminated[lane],
            truncated=self.truncated[lane],
            mask=None if self.mask is None else self.mask[lane],
            next_mask=None if self.next_mask is None else self.next_mask[lane],
            memory=None if self.memory is None else self.memory[lane],
        )
