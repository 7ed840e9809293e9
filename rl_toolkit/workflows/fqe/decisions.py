"""A dataset as a list of decisions, and the part of the future that an estimate sums over."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.envs.types import Raw
from rl_toolkit.program.ir import Array

TERMINAL, UNKNOWN = -1, -2  # What a decision has in place of a next state.
LEAST_CLUSTERS = 30
_NEGLIGIBLE = 0.002  # A discount below which the rest of an episode does not matter.


class Objective(NamedTuple):
    """The return that is estimated.

    Attributes:
        gamma: The discount.
        horizon: The number of steps that are summed, or None for all of them.
        is_timed: Whether the data's observations end with the time, and its episodes terminate at
            the horizon.
    """

    gamma: float
    horizon: int | None
    is_timed: bool = False


@dataclass(frozen=True, kw_only=True)
class Decisions:
    """The steps of a dataset, followed by those last rows of a table that are no steps.

    Attributes:
        state: The state in which each decision was made.
        following: The state that it led to, or `TERMINAL`, or `UNKNOWN` after such a last row.
        reward: The reward of each decision.
        time: The number of earlier decisions in its episode.
        episode: The episode that it belongs to.
        starts: The first state of each episode.
        cluster: For each state, the part of the data that counts as independent of the others. That
            is its episode, or a stretch of it if there are few episodes.
    """

    state: Array
    following: Array
    reward: Array
    time: Array
    episode: Array
    starts: Array
    cluster: Array

    @classmethod
    def of(cls, episodes: EpisodeData) -> Self:
        starts, episode_of_state = episodes.before[episodes.first_steps], episodes.episode_of_state
        last = _with_last_row(episodes)
        state = np.concatenate([episodes.before, (starts + episodes.lengths)[last]])
        following = np.where(episodes.at_ends(episodes.terminated), TERMINAL, episodes.before + 1)
        return cls(
            state=state,
            following=np.concatenate([following, np.full(last.sum(), UNKNOWN)]),
            reward=np.concatenate([episodes.reward, episodes.unfollowed[last]]),
            time=state - starts[episode_of_state[state]],
            episode=episode_of_state[state],
            starts=starts,
            cluster=_clusters(episode_of_state, np.ones(len(starts), bool)),
        )

    def of_episodes(self, chosen: Array, episode_of_state: Array) -> Self:
        """Keep the episodes for which `chosen` is true. The states keep their numbers."""
        rows = chosen[self.episode]
        return replace(
            self,
            **{x: getattr(self, x)[rows] for x in ("state", "following", "reward", "time")},
            episode=(np.cumsum(chosen) - 1)[self.episode[rows]],
            starts=self.starts[chosen],
            cluster=_clusters(episode_of_state, chosen),
        )

    @property
    def longest(self) -> int:
        """The number of decisions in the longest episode."""
        return int(self.time.max()) + 1

    def by_cluster(self, states: Array, amounts: Array) -> Array:
        return np.bincount(self.cluster[states], amounts, self.cluster[-1] + 1)

    def is_complete(self, objective: Objective) -> Array:
        """Return for each episode whether the data has all the rewards of its return."""
        lengths = np.bincount(self.episode)
        ended = np.bincount(self.episode, self.following == TERMINAL) > 0
        has_horizon = lengths >= (objective.horizon or np.inf)
        return np.asarray(ended | has_horizon | (objective.gamma**lengths < _NEGLIGIBLE))

    def returns(self, objective: Objective) -> Array:
        counts = self.time < (objective.horizon or np.inf)
        return np.bincount(self.episode, self.reward * counts * objective.gamma**self.time)


def _clusters(episode_of_state: Array, chosen: Array) -> Array:
    """Number the clusters in order. States of episodes that are not `chosen` may be in any."""
    if chosen.sum() >= LEAST_CLUSTERS:
        return np.asarray((np.cumsum(chosen) - 1).clip(min=0)[episode_of_state])
    position = (np.cumsum(chosen[episode_of_state]) - 1).clip(min=0)
    count = position[-1] + 1
    return np.asarray(position * min(2 * LEAST_CLUSTERS, count) // count)


def _with_last_row(episodes: EpisodeData) -> Array:
    return np.asarray(~episodes.terminated & (episodes.final_action is not None))


def logged_actions(episodes: EpisodeData) -> Raw:
    """Return the action of each of the dataset's `Decisions`."""
    if (final := episodes.final_action) is None:
        return episodes.action
    return map_leaves(
        lambda x: np.concatenate([x, final[_with_last_row(episodes)]]), episodes.action
    )
