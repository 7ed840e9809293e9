"""What the sources for one Gymnasium environment and for a vector of them have in common."""

from abc import abstractmethod

from rl_toolkit.envs.kinds import SomeEnv
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.envs.watching import UseDetector
from rl_toolkit.errors import EnvError, InputError
from rl_toolkit.program.ir import Array
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.seeds import derive_seeds
from rl_toolkit.training.sources.base import Source

Snapshot = list[Document] | Document


class GymnasiumSource(Source):
    def __init__(self, env: SomeEnv, stepper: Stepper, seed: int) -> None:
        super().__init__(stepper)
        self._seed, self._detector = seed, UseDetector(env)
        stepper.reset(seed)

    @abstractmethod
    def _progress(self) -> tuple[Array, Array]:
        """The return and the length so far of each lane's episode."""

    @abstractmethod
    def _set_progress(self, returns: Array, lengths: Array) -> None: ...

    @abstractmethod
    def _snapshot(self) -> Snapshot | None:
        """None if the environment cannot be brought back to where it stands."""

    @abstractmethod
    def _restore(self, snapshot: Snapshot) -> str | None:
        """Gives the reason, if that fails."""

    def restart(self) -> None:
        self.now.reset(derive_seeds(1, self._seed, self.now.count)[0])
        returns, lengths = self._progress()
        self._set_progress(0 * returns, 0 * lengths)
        self.disturbed = False

    @property
    def longest_episode(self) -> int:
        _, lengths = self._progress()
        return int(lengths.max())

    def lend(self) -> None:
        self._detector.arm()

    def reclaim(self) -> None:
        self.disturbed |= self._detector.disarm()

    def state(self) -> Document:
        now, (returns, lengths) = self.now, self._progress()
        return {
            "count": now.count,
            "obs": now.obs,
            "mask": now.mask,
            "returns": returns,
            "lengths": lengths,
            "env": self._snapshot(),
        }

    def load(self, state: Document) -> str | None:
        now = self.now
        if (lanes := len(state["returns"])) != now.lanes:
            raise InputError(f"The run had {lanes} environments, but now has {now.lanes}.")
        now.count, now.obs, now.mask = state["count"], state["obs"], state["mask"]
        self._set_progress(state["returns"], state["lengths"])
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
