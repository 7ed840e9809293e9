"""What every source of experience provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

from rl_toolkit.envs.kinds import Info
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.replay.transition import PerLane, Transition
from rl_toolkit.storage.archive import Document


class _Totals(NamedTuple):
    total_reward: float
    """The environment's own, before any scaling or clipping."""
    length: int


class Episode(_Totals):
    """It unpacks to its total reward and its length."""

    info: Info
    """That of its last step."""

    def __new__(cls, total_reward: float, length: int, info: Info | None = None) -> Self:
        episode = super().__new__(cls, total_reward, length)
        episode.info = info or {}
        return episode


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

    def take_back(self) -> None:
        """Go on after an evaluation has had its turn on what this steps."""
        self.restart()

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
