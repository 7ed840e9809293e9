"""Collectors step the environment, and store what happens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.building import fit
from rl_toolkit.agents.parts import mark_masked
from rl_toolkit.envs.attributes import attributes, set_attributes
from rl_toolkit.envs.inspection import stack_size
from rl_toolkit.envs.kinds import layers
from rl_toolkit.envs.recording import DIFFERS, Recorder
from rl_toolkit.envs.stepping import Single
from rl_toolkit.envs.vectors import Vector
from rl_toolkit.replay.buffer import ReplayBuffer
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.training.callbacks import Episode
from rl_toolkit.training.exploration import Explorer, Rule
from rl_toolkit.training.seeds import TRAINING, derive_seeds


class Collector(ABC):
    stepper: Any

    def __init__(self, agent: DQNAgent, config: TrainConfig, seed: int, rule: Rule | None) -> None:
        stepper = self.stepper
        fit(agent, stepper.spaces)
        env_seed, explorer_seed, replay_seed = derive_seeds(3, seed, TRAINING)
        self.halted = False
        self.disturbed = False  # Whether the environment has failed, or been used from outside.
        self.on_episode: Callable[[Episode], None] = lambda episode: None
        self.returns, self.lengths = np.zeros(stepper.lanes), np.zeros(stepper.lanes, int)
        self._scale, self._clip = config.reward_scale, config.reward_clip or math.inf
        self._seed = env_seed
        rollouts = config.q_lambda is not None
        self.replay = ReplayBuffer(
            config.train_freq + stepper.lanes if rollouts else config.buffer_size,
            replay_seed,
            n_steps=1 if rollouts else config.n_steps,
            gamma=agent.config.gamma,
            stacked_frames=config.stacked_frames or stack_size(stepper.env),
            prioritized=config.prioritized,
            priority_alpha=config.priority_alpha,
        )
        stepper.reset(env_seed)
        self.explorer = Explorer(agent, stepper, config, explorer_seed, rule)
        mask = None if stepper.mask is None else np.ones(stepper.actions.n, bool)
        example = stepper.space.join(iter(stepper.space.zeros()))
        self.replay._open(example, stepper.actions.table[0], mask, stepper.lanes)
        if mask is not None:
            mark_masked(agent)

    @abstractmethod
    def collect(self, until: int) -> None:
        """Step until that count is reached, or until it is halted."""

    @abstractmethod
    def _snapshot(self) -> Any: ...

    @abstractmethod
    def _restore(self, snapshot: Any) -> str | None: ...

    def _salvage(self) -> Any:
        """A snapshot of a disturbed environment as it last stood, if one can be had."""
        return None

    def restart(self) -> None:
        """Go on from new episodes. Replay treats those in progress as truncated."""
        self.stepper.reset(derive_seeds(1, self._seed, self.stepper.count)[0])
        self.returns[:] = self.lengths[:] = 0
        self.replay._latest[:] = -1
        self.disturbed = False

    def state(self) -> dict[str, Any]:
        return {
            "count": self.stepper.count,
            "obs": self.stepper.obs,
            "mask": self.stepper.mask,
            "returns": self.returns,
            "lengths": self.lengths,
            "env": self._salvage() if self.disturbed else self._snapshot(),
        }

    def load(self, state: dict[str, Any]) -> str | None:
        """Gives the reason, if the episodes in progress could not be restored."""
        stepper = self.stepper
        stepper.count, stepper.obs, stepper.mask = state["count"], state["obs"], state["mask"]
        self.returns[:], self.lengths[:] = state["returns"], state["lengths"]
        problem = (
            "it had failed, or been used from outside"
            if state["env"] is None
            else self._restore(state["env"])
        )
        if problem:
            self.restart()
        return problem


class SingleCollector(Collector):
    def __init__(self, env: Any, recorded: bool, *arguments: Any) -> None:
        self.stepper = Single(Recorder(env) if recorded else env)
        self._failed_at = -1  # The count at which the environment's `step` last raised.
        super().__init__(*arguments)

    def collect(self, until: int) -> None:
        stepper, choose, write = self.stepper, self.explorer.one, self.replay._write
        actions, scale, clip = stepper.actions.own, self._scale, self._clip
        total, length = self.returns.item(), self.lengths.item()
        try:
            while stepper.count < until and not self.halted:
                if self.disturbed:
                    self.restart()
                    total, length = 0.0, 0
                obs, mask, action = stepper.obs, stepper.mask, actions[choose()]
                self.disturbed = True  # It stays so if the environment raises.
                try:
                    reward, terminated, truncated = stepper.step(action)
                except BaseException:
                    self._failed_at = stepper.count
                    raise
                total, length, ended = total + reward, length + 1, terminated or truncated
                reward *= scale
                if not -clip <= reward <= clip:
                    reward = math.copysign(clip, reward)
                write(0, obs, action, reward, stepper.obs, terminated, ended, mask, stepper.mask)
                if ended:
                    stepper.reset()
                self.disturbed = False
                if ended:
                    episode, total, length = Episode(total, length), 0.0, 0
                    self.on_episode(episode)
        finally:
            self.returns[0], self.lengths[0] = total, length

    def _snapshot(self) -> Any:
        return [self.stepper.env.snapshot()]

    def _salvage(self) -> Any:
        if self._failed_at != self.stepper.count or self.explorer.is_noisy():
            return None
        return [self.stepper.env.snapshot_before_failure(self.lengths.item())]

    def _restore(self, snapshot: Any) -> str | None:
        recorder: Recorder = self.stepper.env
        problem = recorder.restore(snapshot)
        if problem or snapshot[0]["outcome"] is not None:
            return problem
        obs = self.stepper.space.reader()(recorder.last_obs)
        same = all(map(np.array_equal, obs, self.stepper.obs))
        return None if same and np.isclose(recorder.total_reward, self.returns[0]) else DIFFERS


class VectorCollector(Collector):
    def __init__(self, env: Any, *arguments: Any) -> None:
        self.stepper = Vector(env)
        self._lanes = np.arange(env.num_envs)
        super().__init__(*arguments)

    def collect(self, until: int) -> None:
        stepper = self.stepper
        while stepper.count < until and not self.halted:
            if self.disturbed:
                self.restart()
            obs, mask, actions = (
                stepper.obs,
                stepper.mask,
                stepper.actions.table[self.explorer.many()],
            )
            self.disturbed = True  # It stays so if the environment raises.
            next_obs, next_mask, reward, terminated, ended, real = stepper.step(actions)
            self.disturbed = False
            self.returns += reward * real
            self.lengths += real
            reward = reward * self._scale
            if self._clip < math.inf:
                reward = reward.clip(-self._clip, self._clip)
            fields = [
                self._lanes,
                obs,
                actions,
                reward,
                next_obs,
                terminated,
                ended,
                mask,
                next_mask,
            ]
            self.replay._write_many(
                *(fields if real.all() else [_rows(x, real.nonzero()[0]) for x in fields])
            )
            if len(done := ended.nonzero()[0]):
                episodes = list(
                    map(Episode, self.returns[done].tolist(), self.lengths[done].tolist())
                )
                self.returns[done] = self.lengths[done] = 0
                for episode in episodes:
                    self.on_episode(episode)

    def _snapshot(self) -> Any:
        env = self.stepper.env
        try:
            members = self.stepper.ask_recorders("snapshot") if self.stepper.recorded else None
        except (EOFError, ConnectionError):
            return None  # A signal to the whole process group has ended the workers.
        return {
            "members": members,
            "attributes": [attributes(layer) for layer in layers(env)],
            "resetting": self.stepper.resetting,
        }

    def _restore(self, snapshot: Any) -> str | None:
        env, inner = self.stepper.env, self.stepper.env.unwrapped
        self.stepper.resetting = snapshot["resetting"]
        for layer, values in zip(layers(env), snapshot["attributes"], strict=False):
            set_attributes(layer, values)
        if self.stepper.recorded and snapshot["members"]:
            return next(
                filter(None, self.stepper.ask_recorders("restore", snapshot["members"])), None
            )
        if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
            return "its workers keep no record of their episodes, as those made with `n_envs` do"
        # Gymnasium's native vector environments keep all their state in plain attributes.
        return (
            None
            if type(inner).__module__.startswith("gymnasium.")
            else "it is a native vector environment"
        )


def _rows(field: Any, chosen: Any) -> Any:
    if isinstance(field, list):
        return [part.take(chosen, 0) for part in field]
    return None if field is None else field.take(chosen, 0)


def collector_for(env: Any, recorded: bool, *arguments: Any) -> Collector:
    return (
        VectorCollector(env, *arguments)
        if isinstance(env, VectorEnv)
        else SingleCollector(env, recorded, *arguments)
    )
