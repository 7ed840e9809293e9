"""Experience from a Gymnasium vector environment."""

from collections.abc import Sequence

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from rl_toolkit.envs.attributes import attributes, set_attributes
from rl_toolkit.envs.kinds import Lanes, layers
from rl_toolkit.envs.vectors import Vector
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.transition import Transition
from rl_toolkit.training.sources.base import Episode
from rl_toolkit.training.sources.gymnasium import GymnasiumSource, Snapshot


class VectorSource(GymnasiumSource):
    now: Vector

    def __init__(self, env: Lanes, seed: int, branching: bool | None = None) -> None:
        super().__init__(env, Vector(env, branching), seed)
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
        self._ended = np.zeros(env.num_envs, bool)

    def step(self, numbers: Array) -> Transition:
        """Lanes that spent the step on a reset are left out."""
        now = self.now
        obs, mask, actions = now.obs, now.mask, now.actions[numbers]
        self.disturbed = True  # It stays so if anything raises before `advance` is done.
        next_obs, next_mask, reward, terminated, self._ended, real = now.step(actions)
        self._returns += reward * real
        self._lengths += real
        steps = Transition(obs, actions, reward, next_obs, terminated, self._ended, mask, next_mask)
        lanes = real.nonzero()[0]
        return steps if len(lanes) == now.lanes else steps.pick(lanes)

    def advance(self) -> Sequence[Episode]:
        self.disturbed = False
        if not len(done := self._ended.nonzero()[0]):
            return ()
        returns, lengths = self._returns[done].tolist(), self._lengths[done].tolist()
        episodes = list(map(Episode, returns, lengths, map(self.now.info, done.tolist())))
        self._returns[done] = self._lengths[done] = 0
        return episodes

    def _progress(self) -> tuple[Array, Array]:
        return self._returns, self._lengths

    def _set_progress(self, returns: Array, lengths: Array) -> None:
        self._returns[:], self._lengths[:] = returns, lengths

    def _snapshot(self) -> Snapshot | None:
        if self.disturbed:
            return None
        try:
            members = self.now.ask_recorders("snapshot") if self.now.recorded else None
        except (EOFError, ConnectionError):
            return None  # A signal to the whole process group has ended the workers.
        return {
            "members": members,
            "attributes": [attributes(layer) for layer in layers(self.now.env)],
            "resetting": self.now.resetting,
        }

    def _restore(self, snapshot: Snapshot) -> str | None:
        assert isinstance(snapshot, dict)
        now, inner = self.now, self.now.env.unwrapped
        now.resetting = snapshot["resetting"]
        for layer, values in zip(layers(now.env), snapshot["attributes"], strict=False):
            set_attributes(layer, values)
        if now.recorded and snapshot["members"]:
            return next(filter(None, now.ask_recorders("restore", snapshot["members"])), None)
        if now.recorded or isinstance(inner, AsyncVectorEnv):
            return "its workers keep no record of their episodes, as those made with `n_envs` do"
        # Gymnasium's native vector environments keep all their state in plain attributes.
        if type(inner).__module__.startswith("gymnasium."):
            return None
        return "it is a native vector environment"
