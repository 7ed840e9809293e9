"""What the sources have in common that step Gymnasium's environments in Python."""

from abc import abstractmethod

from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.tensor import host_array
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.envs.types import AnyEnv, Info, Raw
from rl_toolkit.errors import EnvError
from rl_toolkit.evaluation.evaluate import derive_seeds
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Collector, Episode, Needs

Snapshot = list[Document] | Document


class GymnasiumCollector(Collector):
    def __init__(self, env: AnyEnv, stepper: Stepper, seed: int, needs: Needs) -> None:
        """The stepper, and any others like it, have been reset with the seed."""
        current = needs.present(stepper.spaces, stepper.n_envs, stepper.mask is not None)
        super().__init__(stepper.spaces, current)
        self._seed, self._detector = seed, UseDetector(env)
        self._arrays, self._episodes = self.current.in_memory(), list[tuple[int, Episode]]()
        self._returns, self._lengths = (
            host_array(self.current.returns),
            host_array(self.current.lengths),
        )

    @abstractmethod
    def take_step(self) -> None:
        """It leaves the source `needs_reset` if it raises, or until `advance` if that is to come."""

    @abstractmethod
    def advance(self) -> None: ...

    @abstractmethod
    def _info(self, env_index: int) -> Info: ...

    @abstractmethod
    def _reset(self, seed: int) -> None:
        """All lanes, whose steppers take on the present count."""

    @abstractmethod
    def _snapshot(self) -> Snapshot | None:
        """None if the environment cannot be brought back to where it stands."""

    @abstractmethod
    def _restore(self, snapshot: Snapshot) -> str | None:
        """Gives the reason, if that fails."""

    def build_env_steps(self) -> LoopSteps:
        return [self.take_step]

    def build_reset_steps(self) -> LoopSteps:
        return [self.advance]

    def infos(self) -> list[Info]:
        return list(map(self._info, range(self.current.n_envs)))

    def _close_episode(self, env_index: int) -> None:
        episode = Episode(
            self._returns.item(env_index), self._lengths.item(env_index), self._info(env_index)
        )
        self._episodes.append((self.current.step, episode))
        self._returns[env_index] = self._lengths[env_index] = 0

    def take_episodes(self) -> list[tuple[int, Episode]]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def _show(self, stepper: Stepper, env_index: int | slice) -> None:
        """The next actions of those lanes are chosen from what the stepper has now."""
        for place, part in zip(self._arrays.obs, stepper.obs, strict=True):
            place[env_index] = part
        if stepper.mask is not None:
            self._arrays.mask[env_index] = stepper.mask

    def restart(self) -> None:
        self._reset(derive_seeds(1, self._seed, self.current.step)[0])
        self.current.forget()
        self.needs_reset = False

    def lend(self) -> None:
        self._detector.arm()

    def reclaim(self) -> None:
        self.needs_reset |= self._detector.disarm()

    def state_dict(self) -> Document:
        return super().state_dict() | {"env": self._snapshot()}

    def load_state_dict(self, state: Document) -> str | None:
        super().load_state_dict(state)
        problem: str | None = "it had failed, or been used from outside"
        if state["env"] is not None:
            try:
                problem = self._restore(state["env"])
            except (LookupError, TypeError) as error:
                raise EnvError(
                    f"Playing the episode in progress again raised {error!r}."
                ) from error
        self.needs_reset = problem is not None
        if problem is None:
            return None
        return (
            f"The environment cannot be restored exactly: {problem}. Going on from a new episode."
        )


class _Shadow:
    """Stands in for an environment's `step` and `reset` until one is called, or nobody watches."""

    def __init__(self, env: AnyEnv) -> None:
        self.watchers, self.used = 0, False
        self._env, own = env, vars(env)
        self._hidden = {name: own[name] for name in ("step", "reset") if name in own}
        own.update(step=self.step, reset=self.reset)

    def remove(self) -> None:
        own = vars(self._env)
        for name in "step", "reset":
            if own.get(name) == getattr(self, name):  # The user may have put their own there.
                del own[name]
                if name in self._hidden:
                    own[name] = self._hidden[name]

    def step(self, *args: Raw, **kwargs: Raw) -> Raw:
        return self._pass_on("step", args, kwargs)

    def reset(self, *args: Raw, **kwargs: Raw) -> Raw:
        return self._pass_on("reset", args, kwargs)

    def _pass_on(self, name: str, args: tuple[Raw, ...], kwargs: dict[str, Raw]) -> Raw:
        self.used = True
        self.remove()
        if name in self._hidden:
            return self._hidden[name](*args, **kwargs)
        return getattr(type(self._env), name)(self._env, *args, **kwargs)


class UseDetector:
    """It leaves the environment as it was once it is disarmed or dropped."""

    def __init__(self, env: AnyEnv) -> None:
        self._env = env.unwrapped
        self._shadow: _Shadow | None = None

    def arm(self) -> None:
        if self._shadow is None:
            # Detectors on one environment share a shadow, so they can leave in any order.
            present = getattr(vars(self._env).get("step"), "__self__", None)
            self._shadow = present if isinstance(present, _Shadow) else _Shadow(self._env)
            self._shadow.watchers += 1

    def disarm(self) -> bool:
        """Gives whether the environment was used since it was armed."""
        shadow, self._shadow = self._shadow, None
        if shadow is None:
            return False
        shadow.watchers -= 1
        if not shadow.watchers:
            shadow.remove()
        return shadow.used

    __del__ = disarm
