"""The interface that every collector implements."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple, Self

from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.devices import Device
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import Info
from rl_toolkit.evaluation.rollout import Step, step_of
from rl_toolkit.replay.writer import Writer
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.step_state import StepState


class _Totals(NamedTuple):
    total_reward: float
    length: int


class Episode(_Totals):
    """A training episode that has ended. It unpacks to `total_reward` and `length`.

    Attributes:
        total_reward: The sum of the environment's own rewards, before any scaling or clipping.
        length: The number of steps.
        info: The `info` of the last step.
    """

    info: Info

    def __new__(cls, total_reward: float, length: int, info: Info | None = None) -> Self:
        episode = super().__new__(cls, total_reward, length)
        episode.info = info or {}
        return episode


class Collector(ABC):
    """Takes the actions in `current`, and writes there what they led to.

    Attributes:
        is_compiled: Whether its steps are tensor code, so that the whole loop can run on one
            device.
        needs_reset: Whether the running episodes are lost, so that `restart` must be called.
    """

    is_compiled = False

    def __init__(self, spaces: Spaces, current: StepState) -> None:
        self.spaces, self.current, self.needs_reset = spaces, current, False

    @abstractmethod
    def build_env_steps(self) -> LoopSteps:
        """Return the loop steps that step the environments."""

    @abstractmethod
    def build_reset_steps(self) -> LoopSteps:
        """Return the loop steps that record the episodes that ended, and start new ones."""

    def build_opponent_steps(self, writer: Writer) -> LoopSteps:
        """Return the loop steps that store the opponents' transitions in the games that ended."""
        return []

    @abstractmethod
    def take_episodes(self) -> list[tuple[int, Episode]]:
        """Return the episodes that ended since the last call, each with the step at its end."""

    @abstractmethod
    def infos(self) -> list[Info]:
        """Return a copy of each sub-environment's `info`, after its step and before any reset."""

    @abstractmethod
    def restart(self) -> None:
        """Start new episodes in all sub-environments."""

    def resume_after_evaluation(self) -> None:
        """Carry on after an evaluation has used the training environment."""
        self.restart()

    def on_error(self, error: BaseException) -> None:
        """Set `needs_reset` if the loop's error calls for it, and add the step to the message."""

    def to(self, device: Device) -> None:
        """Move a compiled collector to `device`."""

    def release_env(self) -> None:
        """Prepare for user code, which may step or reset the environment, until `reclaim_env`."""

    def reclaim_env(self) -> None:
        """Set `needs_reset` if user code stepped or reset the environment since `release_env`."""

    @property
    def longest_episode(self) -> int:
        """The length of the longest running episode."""
        return int(self.current.lengths.numpy().max())

    @abstractmethod
    def state_dict(self) -> Document: ...

    @abstractmethod
    def load_state_dict(self, state: Document) -> str | None:
        """Restore the running episodes. Return a notice if they cannot be restored exactly."""

    def _restored_unless(self, problem: str | None) -> str | None:
        self.needs_reset = problem is not None
        notice = f"The environment cannot be restored exactly: {problem}. A new episode begins."
        return notice if problem else None

    def current_steps(self) -> list[Step]:
        """Return the step in progress of each sub-environment, as `on_step` receives it."""
        current, infos = self.current, self.infos()
        steps, times = current.host_arrays(), current.lengths.tolist()
        valid = current.valid.numpy().nonzero()[0].tolist()
        each = {i: replace(steps.of_env(i), action=current.actions[steps.action[i]]) for i in valid}
        return [step_of(step, self.spaces, infos[i], times[i], i) for i, step in each.items()]
