"""Collects from one Gymnasium environment, or from several that are stepped one after another."""

from typing import cast

import numpy as np

from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.snapshot import NOT_REPRODUCIBLE, EpisodeRecorder
from rl_toolkit.envs.stepping import SingleStepper, observation_reader
from rl_toolkit.envs.types import AnyEnv, Env, Info
from rl_toolkit.envs.vectorize import SequentialVectorEnv
from rl_toolkit.errors import EnvError
from rl_toolkit.replay.schema import NEXT_MASK
from rl_toolkit.training.collectors.gymnasium import GymnasiumCollector, Snapshot
from rl_toolkit.training.step_state import PolicySpec


class SyncCollector(GymnasiumCollector):
    """Steps each sub-environment directly, which is faster than through a vector environment.

    Args:
        env: A single environment, or a `SequentialVectorEnv`.
        seed: The seed of the first sub-environment. Each further one gets the next number.
        policy: What the collector must know of the policy.
        recorded: Whether to record the running episodes, which `state_dict` needs.
        can_retry: Whether a resumed run would choose the same action for a step that failed.
    """

    def __init__(
        self, env: AnyEnv, seed: int, policy: PolicySpec, *, recorded: bool, can_retry: bool = False
    ) -> None:
        sub_envs = env.sub_envs if isinstance(env, SequentialVectorEnv) else [cast(Env, env)]
        self._recorders = [EpisodeRecorder(x, i) for i, x in enumerate(sub_envs) if recorded]
        self._steppers = steppers = [
            SingleStepper(
                x, policy.branching, env_index, len(sub_envs), spaces=spaces_of(x, policy.sets)
            )
            for env_index, x in enumerate(self._recorders or sub_envs)
        ]
        for env_index, stepper in enumerate(steppers):
            stepper.reset(seed + env_index)
        if len({x.mask is None for x in steppers}) > 1:
            raise EnvError("Only some of the environments give an action mask. Give one in all.")
        super().__init__(env, steppers[-1], seed, policy)
        self._can_retry = can_retry and len(sub_envs) == 1
        self._failed_at: int | None = None  # The count at which the environment's `step` raised.

        # A memoryview reads or sets one number in half the time that NumPy takes.
        arrays, actions = self._arrays, self.current.actions
        encoded = arrays.action if actions.shape else arrays.action.data
        outcome = arrays.reward.data, arrays.terminated.data, arrays.truncated.data
        self._views = actions.lookup, encoded, *outcome
        self._envs = list(enumerate(steppers))
        for env_index, stepper in self._envs:
            stepper.step_into([part[env_index, ...] for part in arrays.next_obs])
            self._copy_observations(stepper, env_index)

    def take_step(self) -> None:
        actions, encoded, reward, terminated, truncated = self._views
        self.needs_reset, ended = True, False
        try:
            for env_index, stepper in self._envs:
                reward[env_index], over, cut = stepper.step(actions[encoded[env_index]])
                terminated[env_index], truncated[env_index] = over, cut
                ended = ended or over or cut
                if stepper.mask is not None:
                    self._arrays.extras[NEXT_MASK][env_index] = stepper.mask
        except BaseException:
            self._failed_at = self.current.step
            raise
        self.needs_reset = ended

    def reset_ended(self) -> None:
        *_, terminated, truncated = self._views
        for env_index, stepper in self._envs:
            if terminated[env_index] or truncated[env_index]:
                self._finish_episode(env_index)
                stepper.reset()
                self._copy_observations(stepper, env_index)
        self.needs_reset = False

    def _info(self, env_index: int) -> Info:
        return self._steppers[env_index].info()

    def _reset(self, seed: int) -> None:
        for env_index, stepper in self._envs:
            stepper.count = self.current.step
            stepper.reset(seed + env_index)
            self._copy_observations(stepper, env_index)

    def resume_after_evaluation(self) -> None:
        """Repeat the last reset if no step followed it, so that evaluating changes no result."""
        if self.longest_episode or len(self._recorders) != 1:
            self.restart()
        else:
            self._steppers[0].reset(self._recorders[0].rewind())
            self._copy_observations(self._steppers[0], 0)
            self.needs_reset = False

    def _snapshot(self) -> Snapshot | None:
        if not self.needs_reset:
            return [recorder.snapshot() for recorder in self._recorders]
        if self._can_retry and self._failed_at == self.current.step:
            return [self._recorders[0].snapshot_before_failure(self.longest_episode)]
        return None

    def _restore(self, snapshot: Snapshot) -> str | None:
        for stepper in self._steppers:
            stepper.count = self.current.step
        sub_envs = snapshot if isinstance(snapshot, list) else snapshot["members"]
        if not sub_envs or (isinstance(snapshot, dict) and snapshot["resetting"].any()):
            return "it was stepped in another way"
        problems = [recorder.restore(sub_envs) for recorder in self._recorders]
        if any(problems) or sub_envs[0]["outcome"] is not None:
            return next(filter(None, problems), None)
        # The snapshot is from before a failure, so the outcome is compared here.
        (recorder,) = self._recorders
        obs = observation_reader(self.current.space)(recorder.last_obs)
        same = all(map(np.array_equal, obs, (part[0] for part in self._arrays.obs)))
        same = same and bool(np.isclose(recorder.total_reward, self._returns[0]))
        return None if same else NOT_REPRODUCIBLE
