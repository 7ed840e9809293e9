"""Experience from one Gymnasium environment."""

from collections.abc import Sequence

import numpy as np

from rl_toolkit.envs.kinds import Env
from rl_toolkit.envs.recording import DIFFERS, Recorder
from rl_toolkit.envs.stepping import Single
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.transition import PerLane, Transition
from rl_toolkit.training.sources.base import Episode
from rl_toolkit.training.sources.gymnasium import GymnasiumSource, Snapshot


class SingleSource(GymnasiumSource):
    now: Single

    def __init__(
        self, env: Env, seed: int, *, recorded: bool, can_retry: bool, branching: bool | None = None
    ) -> None:
        """Only a `recorded` one has a `state`.

        `can_retry` says that the same action would be chosen again for a step that failed.
        """
        self._recorder = Recorder(env) if recorded else None
        super().__init__(env, Single(self._recorder or env, branching), seed)
        self._actions, self._can_retry = self.now.actions.own, can_retry
        self._return, self._length, self._ended = 0.0, 0, False
        self._failed_at: int | None = None  # The count at which the environment's `step` raised.

    def step(self, numbers: PerLane) -> Transition:
        now = self.now
        obs, mask, action = now.obs, now.mask, self._actions[numbers]
        self.disturbed = True  # It stays so if anything raises before `advance` is done.
        try:
            reward, terminated, truncated = now.step(action)
        except BaseException:
            self._failed_at = now.count
            raise
        self._return += reward
        self._length += 1
        self._ended = ended = terminated or truncated
        return Transition(obs, action, reward, now.obs, terminated, ended, mask, now.mask)

    def advance(self) -> Sequence[Episode]:
        if not self._ended:
            self.disturbed = False
            return ()
        episode = Episode(self._return, self._length, self.now.info())
        self.now.reset()
        self._return, self._length, self.disturbed = 0.0, 0, False
        return (episode,)

    def take_back(self) -> None:
        """Between episodes, the next begins as it would have, so evaluating changes no result."""
        if self._length or not self._recorder:
            self.restart()
        else:
            self.now.reset(self._recorder.rewind())
            self.disturbed = False

    def _progress(self) -> tuple[Array, Array]:
        return np.array([self._return]), np.array([self._length])

    def _set_progress(self, returns: Array, lengths: Array) -> None:
        self._return, self._length = returns.item(), lengths.item()

    def _snapshot(self) -> Snapshot | None:
        assert self._recorder
        if not self.disturbed:
            return [self._recorder.snapshot()]
        if self._can_retry and self._failed_at == self.now.count:
            return [self._recorder.snapshot_before_failure(self._length)]
        return None

    def _restore(self, snapshot: Snapshot) -> str | None:
        assert self._recorder
        assert isinstance(snapshot, list)
        problem = self._recorder.restore(snapshot)
        if problem or snapshot[0]["outcome"] is not None:
            return problem
        # The snapshot is from before a failure, so the outcome is compared here.
        obs = self.now.space.reader()(self._recorder.last_obs)
        same = all(map(np.array_equal, obs, self.now.obs))
        return None if same and np.isclose(self._recorder.total_reward, self._return) else DIFFERS
