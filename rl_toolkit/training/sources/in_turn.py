"""Experience from one Gymnasium environment, or from several that are stepped one after another."""

from collections.abc import Sequence

import numpy as np

from rl_toolkit.envs.kinds import Env, Info, SomeEnv
from rl_toolkit.envs.recording import DIFFERS, Recorder
from rl_toolkit.envs.stepping import Single
from rl_toolkit.errors import EnvError
from rl_toolkit.training.sources.base import Needs
from rl_toolkit.training.sources.gymnasium import GymnasiumSource, Snapshot


class InTurnSource(GymnasiumSource):
    def __init__(
        self,
        env: SomeEnv,
        members: Sequence[Env],
        seed: int,
        *,
        recorded: bool,
        can_retry: bool,
        needs: Needs,
    ) -> None:
        """`env` is the one member, or the vector of them. Only a `recorded` source has a `state`.

        `can_retry` says that the same action would be chosen again for a step that failed.
        """
        self._recorders = [Recorder(x, i) for i, x in enumerate(members) if recorded]
        self._steppers = steppers = [
            Single(x, needs.branching, lane, len(members))
            for lane, x in enumerate(self._recorders or members)
        ]
        for lane, stepper in enumerate(steppers):
            stepper.reset(seed + lane)
        if len({x.mask is None for x in steppers}) > 1:
            raise EnvError("Only some of the environments give an action mask. Give one in all.")
        super().__init__(env, steppers[-1], seed, needs)
        self._can_retry = can_retry and len(members) == 1
        self._failed_at: int | None = None  # The count at which the environment's `step` raised.

        # A memoryview reads or sets one number in half the time that NumPy takes.
        arrays, actions = self._arrays, self.now.actions
        numbers = arrays.action if actions.shape else arrays.action.data
        outcome = arrays.reward.data, arrays.terminated.data, arrays.truncated.data
        self._views = actions.own, numbers, *outcome
        self._lanes = list(enumerate(steppers))
        for lane, stepper in self._lanes:
            stepper.step_into([part[lane, ...] for part in arrays.next_obs])
            self._show(stepper, lane)

    def take_step(self) -> None:
        actions, numbers, reward, terminated, truncated = self._views
        self.disturbed, ended = True, False
        try:
            for lane, stepper in self._lanes:
                reward[lane], over, cut = stepper.step(actions[numbers[lane]])
                terminated[lane], truncated[lane] = over, cut
                ended = ended or over or cut
                if stepper.mask is not None:
                    self._arrays.next_mask[lane] = stepper.mask
        except BaseException:
            self._failed_at = self.now.step
            raise
        self.disturbed = ended

    def advance(self) -> None:
        *_, terminated, truncated = self._views
        for lane, stepper in self._lanes:
            if terminated[lane] or truncated[lane]:
                self._close_episode(lane)
                stepper.reset()
                self._show(stepper, lane)
        self.disturbed = False

    def _info(self, lane: int) -> Info:
        return self._steppers[lane].info()

    def _reset(self, seed: int) -> None:
        for lane, stepper in self._lanes:
            stepper.count = self.now.step
            stepper.reset(seed + lane)
            self._show(stepper, lane)

    def take_back(self) -> None:
        """Between episodes, the next begins as it would have, so evaluating changes no result."""
        if self.longest_episode or len(self._recorders) != 1:
            self.restart()
        else:
            self._steppers[0].reset(self._recorders[0].rewind())
            self._show(self._steppers[0], 0)
            self.disturbed = False

    def _snapshot(self) -> Snapshot | None:
        if not self.disturbed:
            return [recorder.snapshot() for recorder in self._recorders]
        if self._can_retry and self._failed_at == self.now.step:
            return [self._recorders[0].snapshot_before_failure(self.longest_episode)]
        return None

    def _restore(self, snapshot: Snapshot) -> str | None:
        for stepper in self._steppers:
            stepper.count = self.now.step
        members = snapshot if isinstance(snapshot, list) else snapshot["members"]
        if not members or (isinstance(snapshot, dict) and snapshot["resetting"].any()):
            return "it was stepped in another way"
        problems = [recorder.restore(members) for recorder in self._recorders]
        if any(problems) or members[0]["outcome"] is not None:
            return next(filter(None, problems), None)
        # The snapshot is from before a failure, so the outcome is compared here.
        (recorder,) = self._recorders
        obs = self.now.space.reader()(recorder.last_obs)
        same = all(map(np.array_equal, obs, (part[0] for part in self._arrays.obs)))
        return None if same and np.isclose(recorder.total_reward, self._returns[0]) else DIFFERS
