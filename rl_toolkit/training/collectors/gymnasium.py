"""What the collectors that step Gymnasium environments in Python have in common."""

import math
from abc import abstractmethod

from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.tensor import host_array
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.envs.types import AnyEnv, Info, Raw, innermost
from rl_toolkit.errors import EnvError, short_repr
from rl_toolkit.evaluation.evaluate import derive_seeds
from rl_toolkit.replay.schema import MASK
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Collector, Episode
from rl_toolkit.training.step_state import PolicySpec, StepState

Snapshot = list[Document] | Document


class GymnasiumCollector(Collector):
    """Steps `env` through a `stepper`, which must already have been reset with `seed`."""

    def __init__(self, env: AnyEnv, stepper: Stepper, seed: int, policy: PolicySpec) -> None:
        current = StepState(stepper.spaces, stepper.n_envs, stepper.mask is not None, policy)
        super().__init__(stepper.spaces, current)
        self._seed, self._detector = seed, _UseDetector(env)
        self._arrays, self._episodes = self.current.host_arrays(), list[tuple[int, Episode]]()
        self._returns, self._lengths = host_array(current.returns), host_array(current.lengths)
        self._valid = host_array(current.valid)
        self._info_arrays = {key: host_array(x) for key, x in current.info_columns().items()}

    @abstractmethod
    def take_step(self) -> None:
        """Step the environments. `needs_reset` stays set after an error, or until `reset_ended`."""

    @abstractmethod
    def reset_ended(self) -> None:
        """Record the episodes that ended, and start new ones in their place."""

    @abstractmethod
    def _info(self, env_index: int) -> Info: ...

    @abstractmethod
    def _reset(self, seed: int) -> None:
        """Reset all sub-environments, and give their steppers the current step count."""

    @abstractmethod
    def _snapshot(self) -> Snapshot | None:
        """Return what `_restore` needs, or None if the environment cannot be restored."""

    @abstractmethod
    def _restore(self, snapshot: Snapshot) -> str | None:
        """Bring the environment back to the snapshot. Return the reason if that fails."""

    def build_env_steps(self) -> LoopSteps:
        return [self.take_step, self._copy_infos] if self._info_arrays else [self.take_step]

    def _copy_infos(self) -> None:
        """Keep the entries of `info` that replay has columns for. NaN marks a missing one."""
        ended, self.needs_reset = self.needs_reset, True  # An error here loses the step.
        for env_index, info in enumerate(self.infos()):
            if self._valid[env_index]:  # A step that was spent on a reset is not stored.
                self.current.check_lives(info)
            for key, column in self._info_arrays.items():
                try:
                    column[env_index] = info.get(key, math.nan)
                except (TypeError, ValueError):
                    raise EnvError(
                        f"Replay stores `info[{key!r}]` as numbers of shape {column.shape[1:]}, "
                        f"but it is {short_repr(info[key])}."
                    ) from None
        self.needs_reset = ended

    def build_reset_steps(self) -> LoopSteps:
        return [self.reset_ended]

    def infos(self) -> list[Info]:
        return list(map(self._info, range(self.current.n_envs)))

    def _finish_episode(self, env_index: int) -> None:
        totals = self._returns.item(env_index), self._lengths.item(env_index)
        self._episodes.append((self.current.step, Episode(*totals, self._info(env_index))))
        self._returns[env_index] = self._lengths[env_index] = 0

    def take_episodes(self) -> list[tuple[int, Episode]]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def _copy_observations(self, stepper: Stepper, env_index: int | slice) -> None:
        """Copy the stepper's observations and masks into the step state, after a reset."""
        for place, part in zip(self._arrays.obs, stepper.obs, strict=True):
            place[env_index] = part
        if stepper.mask is not None:
            self._arrays.extras[MASK][env_index] = stepper.mask

    def restart(self) -> None:
        self._reset(derive_seeds(1, self._seed, self.current.step)[0])
        self.current.clear_episodes()
        self.needs_reset = False

    def release_env(self) -> None:
        self._detector.arm()

    def reclaim_env(self) -> None:
        self.needs_reset |= self._detector.disarm()

    def state_dict(self) -> Document:
        return self.current.state_dict() | {"env": self._snapshot()}

    def load_state_dict(self, state: Document) -> str | None:
        self.current.load_state_dict(state)
        problem: str | None = "it had raised an error, or other code had used it"
        if state["env"] is not None:
            try:
                problem = self._restore(state["env"])
            except (LookupError, TypeError) as error:
                raise EnvError(f"Replaying the running episode raised {error!r}.") from error
        return self._restored_unless(problem)


class _PatchedMethods:
    """Replaces an environment's `step` and `reset` until either is called, to notice that call."""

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


class _UseDetector:
    """Notices when other code steps or resets the environment while the trainer is not running.

    Gymnasium has no hook for that, so the detector patches the two methods. It puts them back when
    it is disarmed or deleted.
    """

    def __init__(self, env: AnyEnv) -> None:
        self._env = innermost(env)
        self._patch: _PatchedMethods | None = None

    def arm(self) -> None:
        if self._patch is None:
            # Detectors on one environment share a patch, so they can be disarmed in any order.
            present = getattr(vars(self._env).get("step"), "__self__", None)
            shared = present if isinstance(present, _PatchedMethods) else None
            self._patch = shared or _PatchedMethods(self._env)
            self._patch.watchers += 1

    def disarm(self) -> bool:
        """Remove the patch. Return whether the environment was used since `arm`."""
        patch, self._patch = self._patch, None
        if patch is None:
            return False
        patch.watchers -= 1
        if not patch.watchers:
            patch.remove()
        return patch.used

    __del__ = disarm
