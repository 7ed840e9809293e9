"""What every source of experience provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.devices import Device
from rl_toolkit.envs.actions import actions_of
from rl_toolkit.envs.kinds import Info
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.errors import InputError
from rl_toolkit.replay.writers import LaneWriter
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.present import Present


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


class Needs(NamedTuple):
    """What a source must know of whoever acts."""

    branching: bool | None = None
    memory_width: int = 0

    def present(self, spaces: Spaces, lanes: int, masked: bool) -> Present:
        actions = actions_of(spaces.actions, self.branching)
        return Present(spaces.observations, actions, lanes, masked, self.memory_width)


class Source(ABC):
    is_compiled = False
    """Whether its steps are tensor code, so that the whole loop can run on the agent's device."""
    acts = True
    """Whether its steps take actions, and give transitions to store."""

    def __init__(self, spaces: Spaces, now: Present) -> None:
        self.spaces, self.now = spaces, now
        self.disturbed = False
        """Whether the episodes in progress are lost, so that it must `restart`."""

    @abstractmethod
    def stepping(self) -> LoopSteps:
        """They take the actions that `now` has, and put there what those led to."""

    @abstractmethod
    def advancing(self) -> LoopSteps:
        """They note the episodes that the step has ended, and begin new ones."""

    def overhearing(self, lanes: LaneWriter) -> LoopSteps:
        """They store, as `lanes` would, what others went through in the episodes that ended."""
        return []

    @abstractmethod
    def take_episodes(self) -> list[tuple[int, Episode]]:
        """Those that have ended since it was last asked, each with the count of steps by then."""

    @abstractmethod
    def infos(self) -> list[Info]:
        """A copy of each lane's, between `stepping` and `advancing`."""

    @abstractmethod
    def restart(self) -> None:
        """Go on from new episodes."""

    def take_back(self) -> None:
        """Go on after an evaluation has had its turn on what this steps."""
        self.restart()

    def recover(self, error: BaseException) -> None:  # noqa: B027
        """The loop has raised this. Be `disturbed` if need be, and say when it happened."""

    def follow(self, device: Device) -> None:  # noqa: B027
        """Move to the agent's device, if it `is_compiled`."""

    @property
    def longest_episode(self) -> int:
        """Among those in progress."""
        return int(self.now.lengths.numpy().max())

    def state(self) -> Document:
        now = self.now
        return {
            "count": now.step,
            "obs": [part.numpy() for part in now.obs],
            "mask": None if now.mask is None else now.mask.numpy(),
            "returns": now.returns.numpy(),
            "lengths": now.lengths.numpy(),
            "memory": None if now.memory is None else now.memory.numpy(),
        }

    def load(self, state: Document) -> str | None:
        """Gives a notice, if the episodes in progress could not be restored."""
        now = self.now
        if (lanes := len(state["returns"])) != now.lanes:
            raise InputError(f"The run had {lanes} environments, but now has {now.lanes}.")
        if (state["mask"] is None) != (now.mask is None):
            raise InputError("The run's environment has gained or lost its action masks.")
        for name in "count", "returns", "lengths":
            getattr(now, name).assign(state[name])
        if now.memory is not None:
            now.memory.assign(state["memory"])
        # One environment's have been saved without their first axis.
        for variable, saved in zip(
            [*now.obs, now.mask], [*state["obs"], state["mask"]], strict=True
        ):
            if variable is not None:
                variable.assign(saved.reshape(variable.shape))
        return None

    def lend(self) -> None:  # noqa: B027
        """Other code runs from now, and may use whatever this steps."""

    def reclaim(self) -> None:  # noqa: B027
        """Be `disturbed` if it did."""
