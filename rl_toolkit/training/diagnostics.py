"""The statistics that `diagnose` needs beyond a run's metrics. None of them affects training."""

from collections import deque

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.encoders import LeafEncoding
from rl_toolkit.agents.losses import lambda_returns
from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.storage import Storage
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Episode

_ROWS = 10_000  # How many of the newest transitions are looked at.
_EPISODES = 200


class Diagnostics:
    """Reads replay during pauses, so that it costs the loop nothing.

    Rewards are those that the agent learns from, after any scaling and clipping.
    """

    def __init__(self, agent: Agent, storage: Storage, n_envs: int) -> None:
        self._agent, self._storage, self._envs = agent, storage, n_envs
        self._first: list[float] = []  # The returns of episodes before any learning.
        self._latest: deque[float] = deque(maxlen=_EPISODES)
        self._longest = 0
        self._rewards = [0.0, 0.0]  # The lowest and the highest reward.
        self._midway = [0.0, 0.0]  # The same, among steps that did not terminate.
        self._scanned = 0  # The number of the first transition that these ranges do not cover yet.

    def add_episode(self, episode: Episode, learned: bool) -> None:
        if learned:
            self._latest.append(episode.total_reward)
        elif len(self._first) < 5 * _EPISODES:
            self._first.append(episode.total_reward)
        self._longest = max(self._longest, episode.length)

    def scan_rewards(self) -> None:
        """Widen the reward ranges by the transitions that were stored since the last call."""
        rows = self._rows_from(self._scanned)
        rewards, self._scanned = self._storage.array("reward")[rows], self._storage.stored.stop
        self._rewards = _widened(self._rewards, rewards)
        self._midway = _widened(self._midway, rewards[~self._storage.array("terminated")[rows]])

    def _rows_from(self, number: int) -> Array:
        """Return the rows from transition `number` on, even those of a cleared rollout."""
        stop, capacity = self._storage.stored.stop, self._storage.capacity
        return np.arange(max(number, stop - capacity, 0), stop) % capacity

    def state_dict(self) -> Document:
        self.scan_rewards()

        rows = self._rows_from(self._storage.stored.stop - _ROWS)
        rewards = self._storage.array("reward")[rows].astype(float)
        paid = np.abs(rewards[rewards != 0])
        return {
            "first": self._first,
            "latest": list(self._latest),
            "longest": self._longest,
            "rewards": self._rewards,
            "midway": self._midway,
            "reward_size": float(paid.mean()) if len(paid) else None,
            "input_size": self._input_size(rows[-500:]),
            "unscaled_inputs": any(map(_is_unscaled, self._agent.encoder.plan)),
        } | self._returns()

    def load_state_dict(self, state: Document | None) -> None:
        if state:
            self._first, self._longest = state["first"], state["longest"]
            self._rewards, self._midway = state["rewards"], state["midway"]
            self._latest.extend(state["latest"])

    def _input_size(self, rows: Array) -> float | None:
        """Return the largest magnitude that reaches the network. A normalised input counts as 1."""
        storage, sizes = self._storage, []
        for i, leaf in enumerate(self._agent.encoder.plan):
            if leaf.name is None or not len(rows):
                continue
            if not _is_unscaled(leaf):
                sizes.append(1.0)
                continue
            values = storage.array(f"obs{i}")[rows]
            if i in storage.frames:
                values = storage.array(f"frames{i}")[values[-50:] % storage.frames[i].room]
            sizes.append(float(np.abs(values.astype(float)).max(initial=0)))
        return max(sizes, default=None)

    def _returns(self) -> Document:
        """Summarise the newest discounted returns by their 5th and 95th percentiles."""
        storage, gamma = self._storage, self._agent.config.gamma
        rows = self._rows_from(max(storage.stored.start, storage.stored.stop - _ROWS))
        if not len(rows):
            return {}
        reward, terminated = storage.array("reward")[rows], storage.array("terminated")[rows]
        following = storage.array("next")[rows]
        # Past the end of the data, assume that an episode continues with average rewards.
        ending = max(1 - gamma * (1 - terminated.mean()), 1 / len(rows))
        mean_reward = float(reward.mean(dtype=float))
        returns = lambda_returns(
            reward=tensor(reward, float),
            discount=tensor(gamma * ~terminated),
            value_next=tensor(mean_reward / ending, float),
            following=tensor(np.where(following < 0, -1, (following - rows[0]) % storage.capacity)),
            q_lambda=1.0,
            longest=len(rows),
        ).numpy()
        return {
            "returns": np.percentile(returns, [5, 95]).tolist(),
            "mean_reward": mean_reward,
            "always_terminates": bool(((following < 0) & ~terminated).sum() <= self._envs),
        }


def _widened(bounds: list[float], values: Array) -> list[float]:
    low, high = bounds
    return [min(low, float(values.min(initial=0))), max(high, float(values.max(initial=0)))]


def _is_unscaled(leaf: LeafEncoding) -> bool:
    """Return whether a part of the observation reaches the network in the environment's units."""
    is_scaled = leaf.standardizer or (leaf.layout and leaf.space.pixels)
    return leaf.name is not None and leaf.space.kind == "box" and not is_scaled
