"""What the sources have in common that step Gymnasium's environments in Python."""

from abc import abstractmethod

from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.tensor import host_array
from rl_toolkit.envs.kinds import Info, SomeEnv
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.envs.watching import UseDetector
from rl_toolkit.errors import EnvError
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.seeds import derive_seeds
from rl_toolkit.training.sources.base import Episode, Needs, Source

Snapshot = list[Document] | Document


class GymnasiumSource(Source):
    def __init__(self, env: SomeEnv, stepper: Stepper, seed: int, needs: Needs) -> None:
        """The stepper, and any others like it, have been reset with the seed."""
        now = needs.present(stepper.spaces, stepper.lanes, stepper.mask is not None)
        super().__init__(stepper.spaces, now)
        self._seed, self._detector = seed, UseDetector(env)
        self._arrays, self._episodes = self.now.in_memory(), list[tuple[int, Episode]]()
        self._returns, self._lengths = host_array(self.now.returns), host_array(self.now.lengths)

    @abstractmethod
    def take_step(self) -> None:
        """It leaves the source `disturbed` if it raises, or until `advance` if that is to come."""

    @abstractmethod
    def advance(self) -> None: ...

    @abstractmethod
    def _info(self, lane: int) -> Info: ...

    @abstractmethod
    def _reset(self, seed: int) -> None:
        """All lanes, whose steppers take on the present count."""

    @abstractmethod
    def _snapshot(self) -> Snapshot | None:
        """None if the environment cannot be brought back to where it stands."""

    @abstractmethod
    def _restore(self, snapshot: Snapshot) -> str | None:
        """Gives the reason, if that fails."""

    def stepping(self) -> LoopSteps:
        return [self.take_step]

    def advancing(self) -> LoopSteps:
        return [self.advance]

    def infos(self) -> list[Info]:
        return list(map(self._info, range(self.now.lanes)))

    def _close_episode(self, lane: int) -> None:
        episode = Episode(self._returns.item(lane), self._lengths.item(lane), self._info(lane))
        self._episodes.append((self.now.step, episode))
        self._returns[lane] = self._lengths[lane] = 0

    def take_episodes(self) -> list[tuple[int, Episode]]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def _show(self, stepper: Stepper, lanes: int | slice) -> None:
        """The next actions of those lanes are chosen from what the stepper has now."""
        for place, part in zip(self._arrays.obs, stepper.obs, strict=True):
            place[lanes] = part
        if stepper.mask is not None:
            self._arrays.mask[lanes] = stepper.mask

    def restart(self) -> None:
        self._reset(derive_seeds(1, self._seed, self.now.step)[0])
        self.now.forget()
        self.disturbed = False

    def lend(self) -> None:
        self._detector.arm()

    def reclaim(self) -> None:
        self.disturbed |= self._detector.disarm()

    def state(self) -> Document:
        return super().state() | {"env": self._snapshot()}

    def load(self, state: Document) -> str | None:
        super().load(state)
        problem: str | None = "it had failed, or been used from outside"
        if state["env"] is not None:
            try:
                problem = self._restore(state["env"])
            except (LookupError, TypeError) as error:
                raise EnvError(
                    f"Playing the episode in progress again raised {error!r}."
                ) from error
        self.disturbed = problem is not None
        if problem is None:
            return None
        return (
            f"The environment cannot be restored exactly: {problem}. Going on from a new episode."
        )
