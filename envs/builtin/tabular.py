"""Tiny environments that each test one thing that a value learner must get right."""

from abc import ABC, abstractmethod

import gymnasium as gym
import numpy as np

from rl_toolkit.envs.types import Info
from rl_toolkit.program.ir import Array


class Tabular(gym.Env[int, int], ABC):
    """An environment with integer states and actions, whose exact Q-values are known."""

    n_states, n_actions = 1, 2
    starts: tuple[int, ...] = (0,)
    time_limit = 100

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Discrete(self.n_states)  # type: ignore[assignment]
        self.action_space = gym.spaces.Discrete(self.n_actions)  # type: ignore[assignment]
        self.state = self.time = 0

    @abstractmethod
    def outcome(self, state: int, action: int) -> tuple[float, int | None]:
        """Return the mean reward of `action` in `state`, and the next state or None at the end."""

    def q_values(self, gamma: float) -> Array:
        """Return the optimal Q-values for the discount `gamma`, shape (states, actions)."""
        q = np.zeros((self.n_states, self.n_actions))
        for _ in range(100_000):
            before = q.copy()
            for state, action in np.ndindex(q.shape):
                reward, following = self.outcome(state, action)
                q[state, action] = reward + (0 if following is None else gamma * q[following].max())
            if np.abs(q - before).max() < 1e-12:
                return q
        raise ValueError(f"The values do not converge for gamma={gamma}.")

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[int, Info]:
        super().reset(seed=seed)
        self.state, self.time = self.starts[self.np_random.integers(len(self.starts))], 0
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, Info]:
        reward, following = self.outcome(self.state, int(action))
        self.state, self.time = self.state if following is None else following, self.time + 1
        return self.state, reward, following is None, self.time >= self.time_limit, {}


class ConstantReward(Tabular):
    """An episode of one step with reward 1."""

    def outcome(self, state: int, action: int) -> tuple[float, int | None]:
        return 1.0, None


class ObservationReward(Tabular):
    """An episode of one step, whose reward is -1 or 1 depending on the observation."""

    n_states, starts = 2, (0, 1)

    def outcome(self, state: int, action: int) -> tuple[float, int | None]:
        return 2.0 * state - 1, None


class DelayedReward(Tabular):
    """An episode of two steps with reward 1 at the end, so that the first state is worth gamma."""

    n_states = 2

    def outcome(self, state: int, action: int) -> tuple[float, int | None]:
        return (1.0, None) if state else (0.0, 1)


class ActionReward(Tabular):
    """An episode of one step, with reward 1 if the action equals the observation, or else -1."""

    n_states, starts = 2, (0, 1)

    def outcome(self, state: int, action: int) -> tuple[float, int | None]:
        return (1.0 if action == state else -1.0), None


class TimeLimited(Tabular):
    """Reward 1 at every step, truncated after three. The value is still 1 / (1 - gamma)."""

    time_limit = 3

    def outcome(self, state: int, action: int) -> tuple[float, int | None]:
        return 1.0, 0


class CoinFlip(ConstantReward):
    """An episode of one step with reward 0 or 2, equally likely, to test distributional heads."""

    def step(self, action: int) -> tuple[int, float, bool, bool, Info]:
        return 0, 2.0 * int(self.np_random.integers(2)), True, False, {}


_MAP = ("...G", ".#.X", "....")
_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
_OPEN = [(r, c) for r, line in enumerate(_MAP) for c, cell in enumerate(line) if cell == "."]


class GridWorld(Tabular):
    """Go up, right, down or left from any open cell. G ends with 1, X with -1, and # is a wall."""

    n_states, n_actions = len(_OPEN), len(_MOVES)
    starts = tuple(range(len(_OPEN)))
    time_limit = 30

    def outcome(self, state: int, action: int) -> tuple[float, int | None]:
        row, column = (at + step for at, step in zip(_OPEN[state], _MOVES[action], strict=True))
        cell = _MAP[row][column] if 0 <= row < len(_MAP) and 0 <= column < len(_MAP[0]) else "#"
        if cell in "GX":
            return (1.0 if cell == "G" else -1.0), None
        return 0.0, state if cell == "#" else _OPEN.index((row, column))
