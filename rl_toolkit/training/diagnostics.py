"""What `diagnose` needs to know of a run besides its metrics. None of it affects training."""

from collections import deque

import numpy as np

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.update import lambda_returns
from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.storage import Storage
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Episode

_ROWS = 10_000  # How many of the newest transitions are looked at.
_EPISODES = 200


class Diagnostics:
    """It reads replay now and then, so the loop does nothing for it. Rewards are as learned."""

    def __init__(self, agent: DQNAgent, table: Storage, n_envs: int) -> None:
        self._agent, self._table, self._envs = agent, table, n_envs
        self._first: list[float] = []  # The returns of episodes before any learning.
        self._latest: deque[float] = deque(maxlen=_EPISODES)
        self._longest = 0
        self._rewards = [0.0, 0.0]  # The least and the greatest.
        self._midway = [0.0, 0.0]  # The same, among steps that did not terminate.
        self._looked = 0  # The number of the first transition that those do not count yet.

    def add_episode(self, episode: Episode, learned: bool) -> None:
        if learned:
            self._latest.append(episode.total_reward)
        elif len(self._first) < 5 * _EPISODES:
            self._first.append(episode.total_reward)
        self._longest = max(self._longest, episode.length)

    def observe(self) -> None:
        """Take in the rewards that were stored since the last look."""
        self._table.fetch("reward", "terminated")
        arrays, rows = self._table.arrays, self._rows_from(self._looked)
        rewards, self._looked = arrays["reward"][rows], self._table.held.stop
        self._rewards = _widened(self._rewards, rewards)
        self._midway = _widened(self._midway, rewards[~arrays["terminated"][rows]])

    def _rows_from(self, number: int) -> Array:
        """A rollout's rows still hold it after it is cleared, so they count too."""
        stop, capacity = self._table.held.stop, self._table.capacity
        return np.arange(max(number, stop - capacity, 0), stop) % capacity

    def state_dict(self) -> Document:
        self.observe()
        self._table.fetch()
        rows = self._rows_from(self._table.held.stop - _ROWS)
        rewards = self._table.arrays["reward"][rows].astype(float)
        paid = np.abs(rewards[rewards != 0])
        return {
            "first": self._first,
            "latest": list(self._latest),
            "longest": self._longest,
            "rewards": self._rewards,
            "midway": self._midway,
            "reward_size": float(paid.mean()) if len(paid) else None,
            "input_size": self._input_size(rows[-500:]),
        } | self._returns()

    def load_state_dict(self, state: Document | None) -> None:
        if state:
            self._first, self._longest = state["first"], state["longest"]
            self._rewards, self._midway = state["rewards"], state["midway"]
            self._latest.extend(state["latest"])

    def _input_size(self, rows: Array) -> float | None:
        """The largest number that reaches the network. What is scaled for it counts as 1."""
        arrays, sizes = self._table.arrays, []
        for i, (name, leaf, layout, standardized) in enumerate(self._agent.encoder.plan):
            if name is None or not len(rows):
                continue
            if leaf.kind != "box" or standardized or (layout and leaf.pixels):
                sizes.append(1.0)
                continue
            values = arrays[f"obs{i}"][rows]
            if (frames := arrays.get(f"frames{i}")) is not None:
                values = frames[values[-50:] % len(frames)]
            sizes.append(float(np.abs(values.astype(float)).max(initial=0)))
        return max(sizes, default=None)

    def _returns(self) -> Document:
        """Of the newest transitions: most of their discounted returns lie within "returns"."""
        table, gamma = self._table, self._agent.config.gamma
        rows = self._rows_from(max(table.held.start, table.held.stop - _ROWS))
        if not len(rows):
            return {}
        reward, terminated, following = (
            table.arrays[name][rows] for name in ("reward", "terminated", "next")
        )
        # Past the end of the data, an episode is taken to go on as an average step does.
        ending = max(1 - gamma * (1 - terminated.mean()), 1 / len(rows))
        mean_reward = float(reward.mean(dtype=float))
        returns = lambda_returns(
            reward=tensor(reward, float),
            discount=tensor(gamma * ~terminated),
            value_next=tensor(mean_reward / ending, float),
            following=tensor(np.where(following < 0, -1, (following - rows[0]) % table.capacity)),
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
