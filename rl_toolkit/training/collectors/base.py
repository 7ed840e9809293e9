"""What every source of experience provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.devices import Device
from rl_toolkit.envs.actions import action_indexer
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import Info
from rl_toolkit.errors import InputError
from rl_toolkit.evaluation.rollout import Step, step_of
from rl_toolkit.replay.writer import LaneWriter
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.step_state import StepState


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

    def present(self, spaces: Spaces, n_envs: int, masked: bool) -> StepState:
        actions = action_indexer(spaces.actions, self.branching)
        return StepState(spaces.observations, actions, n_envs, masked, self.memory_width)


class Collector(ABC):
    is_compiled = False
    """Whether its steps are tensor code, so that the whole loop can run on the agent's device."""
    acts = True
    """Whether its steps take actions, and give transitions to store."""

    def __init__(self, spaces: Spaces, current: StepState) -> None:
        self.spaces, self.current = spaces, current
        self.needs_reset = False
        """Whether the episodes in progress are lost, so that it must `restart`."""

    @abstractmethod
    def build_env_steps(self) -> LoopSteps:
        """They take the actions that `current` has, and put there what those led to."""

    @abstractmethod
    def build_reset_steps(self) -> LoopSteps:
        """They note the episodes that the step has ended, and begin new ones."""

    def overhearing(self, n_envs: LaneWriter) -> LoopSteps:
        """They store, as `n_envs` would, what others went through in the episodes that ended."""
        return []

    @abstractmethod
    def take_episodes(self) -> list[tuple[int, Episode]]:
        """Those that have ended since it was last asked, each with the count of steps by then."""

    @abstractmethod
    def infos(self) -> list[Info]:
        """A copy of each lane's, between `build_env_steps` and `build_reset_steps`."""

    @abstractmethod
    def restart(self) -> None:
        """Go on from new episodes."""

    def take_back(self) -> None:
        """Go on after an evaluation has had its turn on what this steps."""
        self.restart()

    def recover(self, error: BaseException) -> None:  # noqa: B027
        """The loop has raised this. Be `needs_reset` if need be, and say when it happened."""

    def follow(self, device: Device) -> None:  # noqa: B027
        """Move to the agent's device, if it `is_compiled`."""

    @property
    def longest_episode(self) -> int:
        """Among those in progress."""
        return int(self.current.lengths.numpy().max())

    def state_dict(self) -> Document:
        current = self.current
        return {
            "count": current.step,
            "obs": [part.numpy() for part in current.obs],
            "mask": None if current.mask is None else current.mask.numpy(),
            "returns": current.returns.numpy(),
            "lengths": current.lengths.numpy(),
            "memory": None if current.memory is None else current.memory.numpy(),
        }

    def load_state_dict(self, state: Document) -> str | None:
        """Gives a notice, if the episodes in progress could not be restored."""
        current = self.current
        if (n_envs := len(state["returns"])) != current.n_envs:
            raise InputError(f"The run had {n_envs} environments, but now has {current.n_envs}.")
        if (state["mask"] is None) != (current.mask is None):
            raise InputError("The run's environment has gained or lost its action masks.")
        for name in "count", "returns", "lengths":
            getattr(current, name).assign(state[name])
        if current.memory is not None:
            current.memory.assign(state["memory"])
        # One environment's have been saved without their first axis.
        for variable, saved in zip(
            [*current.obs, current.mask], [*state["obs"], state["mask"]], strict=True
        ):
            if variable is not None:
                variable.assign(saved.reshape(variable.shape))
        return None

    def lend(self) -> None:  # noqa: B027
        """Other code runs from now, and may use whatever this steps."""

    def reclaim(self) -> None:  # noqa: B027
        """Be `needs_reset` if it did."""


def present_steps(collector: Collector) -> list[Step]:
    """One for each lane that has taken the step in progress."""
    current, infos = collector.current, collector.infos()
    steps = current.in_memory()
    steps.action = current.actions[steps.action]
    n_envs = current.valid.numpy().nonzero()[0].tolist()
    times = current.lengths.tolist()
    return [step_of(steps.pick(i), current.space, infos[i], times[i], i) for i in n_envs]
