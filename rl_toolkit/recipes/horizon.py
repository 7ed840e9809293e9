"""What episodes reveal about the horizon, 1 / (1 - gamma), that their task needs."""

from dataclasses import dataclass

import numpy as np

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.program.ir import Array

_SHORTEST, _USUAL = 10, round(1 / (1 - DQNConfig.gamma))
_SHARE_OF_LIMIT, _SHORT_SHARE = 0.4, 0.25
_LONGEST_OVER_DELAY = 3  # A reward at a third of the horizon keeps 72% of its value.
_NEIGHBOURS = 10
_FEW_EPISODES = 5
_OFTEN = 0.25


def gamma_of(horizon: float) -> float:
    """Return the discount for a horizon, with 1 - gamma rounded to two digits."""
    return round(1 - float(f"{1 / horizon:.2g}"), 12)


@dataclass(frozen=True)
class EpisodeRewards:
    """The rewards of whole episodes, which are numbered in the order in which they ended.

    Attributes:
        reward: The reward of each step.
        episode: The episode of each step.
        time: The number of steps before each step in its episode.
        terminated: Whether each episode reached a terminal state.
    """

    reward: Array
    episode: Array
    time: Array
    terminated: Array

    @staticmethod
    def end_to_end(reward: Array, lengths: Array, terminated: Array) -> "EpisodeRewards":
        episode = np.repeat(np.arange(len(lengths)), lengths)
        time = np.arange(len(reward)) - (np.cumsum(lengths) - lengths)[episode]
        return EpisodeRewards(reward, episode, time, terminated)

    def __len__(self) -> int:
        return len(self.terminated)

    @property
    def lengths(self) -> Array:
        return np.bincount(self.episode, minlength=len(self))

    def returns(self, gamma: float = 1.0) -> Array:
        return np.bincount(self.episode, self.reward * gamma ** self.time.astype(float), len(self))

    def misranked_share(self, gamma: float) -> float:
        """Return how often discounting prefers the one of two episodes with the lower return.

        Only episodes that are close in time are compared, since one policy played them.
        """
        total, discounted = self.returns(), self.returns(gamma)
        misranked = compared = 0
        for lag in range(1, _NEIGHBOURS + 1):
            differs = ~np.isclose(total[lag:], total[:-lag], rtol=1e-6, atol=0)
            gain = (total[lag:] - total[:-lag]) * (discounted[lag:] - discounted[:-lag])
            misranked, compared = misranked + (differs & (gain < 0)).sum(), compared + differs.sum()
        return float(misranked / max(compared, 1))

    def delay(self) -> float:
        """Return the steps that pass, in nine episodes of ten, before the first large reward."""
        size = np.abs(self.reward - np.median(self.reward))
        is_large, first = size > size.max() / 2, np.full(len(self), np.inf)
        np.minimum.at(first, self.episode[is_large], self.time[is_large])
        first = first[np.isfinite(first)]
        return float(np.quantile(first, 0.1)) if len(first) >= _FEW_EPISODES else 0.0


def first_gamma(episodes: EpisodeRewards, her: bool) -> float:
    """Return the usual discount, or a lower one if a time limit keeps episodes short.

    Values would otherwise rest mostly on what follows the limit, which is never seen. With `her`,
    the cost of one step must stand out against the value of a whole episode.
    """
    longest = episodes.lengths.max()
    if her:
        return gamma_of(np.clip(_SHORT_SHARE * longest, _SHORTEST, _USUAL))
    if longest < _USUAL and episodes.terminated.mean() <= 0.5:
        return gamma_of(max(_SHARE_OF_LIMIT * longest, _SHORTEST))
    return DQNConfig.gamma


def team_gamma(episodes: EpisodeRewards) -> float:
    """Return a team's first discount, whose horizon is short unless rewards come late.

    One player's step changes the team's value only a little, and a long horizon drowns that.
    """
    horizon = max(_SHORT_SHARE * episodes.lengths.max(), _LONGEST_OVER_DELAY * episodes.delay())
    return gamma_of(np.clip(horizon, _SHORTEST, _USUAL))


def longer_gamma(gamma: float, length: float) -> float | None:
    """Return the next discount to try for episodes of this length, or None if this one spans it."""
    horizon = 1 / (1 - gamma)
    if round(horizon) > length:
        return None
    return gamma_of(min(10 * horizon, _LONGEST_OVER_DELAY * length))


def offline_gamma(episodes: EpisodeRewards) -> float:
    """Return the discount for a dataset, on which no other one can be tried out."""
    gamma, delay = first_gamma(episodes, her=False), episodes.delay()
    if delay > 1 / (1 - gamma) and episodes.misranked_share(gamma) > _OFTEN:
        return gamma_of(_LONGEST_OVER_DELAY * delay)
    return gamma
