"""What every source of experience provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.replay.transition import PerLane, Transition
from rl_toolkit.storage.archive import Document


class Episode(NamedTuple):
    total_reward: float
    """The environment's own, before any scaling or clipping."""
    length: int


class Source(ABC):
    def __init__(self, now: Stepper) -> None:
        self.now = now
        """The spaces, the count of steps, and what the next action is chosen from."""
        self.disturbed = False
        """Whether the episodes in progress are lost, so that it must `restart`."""

    @abstractmethod
    def step(self, numbers: PerLane) -> Transition:
        """Take the actions with these numbers."""

    @abstractmethod
    def advance(self) -> Sequence[Episode]:
        """Move on from the last step, once that is stored. Gives the episodes that it ended."""

    @abstractmethod
    def restart(self) -> None:
        """Go on from new episodes."""

    @property
    @abstractmethod
    def longest_episode(self) -> int:
        """Among those in progress."""

    @abstractmethod
    def state(self) -> Document: ...

    @abstractmethod
    def load(self, state: Document) -> str | None:
        """Gives a notice, if the episodes in progress could not be restored."""

    @abstractmethod
    def lend(self) -> None:
        """Other code runs from now, and may use whatever this steps."""

    @abstractmethod
    def reclaim(self) -> None:
        """Be `disturbed` if it did."""
