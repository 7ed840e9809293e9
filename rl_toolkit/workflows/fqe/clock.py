"""Makes the time part of the state, where a return depends on how many steps are left."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.datasets.episodes import EpisodeData, frames_of
from rl_toolkit.datasets.support import number_names, numbers_in_states
from rl_toolkit.envs.spaces import Space
from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.fqe.decisions import TERMINAL, Decisions, Objective, logged_actions

_LEAST_AT_LIMIT, _SHARE_AT_LIMIT = 5, 0.02


class View(NamedTuple):
    """A dataset as an estimate sees it, with the original index of each of its `states`."""

    episodes: EpisodeData
    states: Array
    objective: Objective


def view_for(episodes: EpisodeData, objective: Objective) -> View:
    """Return the data with a clock if its process depends on the time, and else as it is.

    Without one, all steps count as samples of one process. So a horizon may outlast the episodes,
    and a policy may reach a state sooner than the data ever did.
    """
    decisions, horizon = Decisions.of(episodes), objective.horizon
    if _has_time_limit(decisions):
        horizon = min(horizon or decisions.longest, decisions.longest)
    elif horizon is None or horizon > decisions.longest or not clock_in(episodes):
        horizon = None
    if horizon is None:
        return View(episodes, np.arange(len(episodes.episode_of_state)), objective)
    return View(
        *_with_clock(episodes, decisions, horizon), Objective(objective.gamma, horizon, True)
    )


def _has_time_limit(decisions: Decisions) -> bool:
    """Return whether episodes terminate after a fixed number of steps, if not before."""
    last = decisions.time == decisions.longest - 1
    are_many = last.sum() >= max(_LEAST_AT_LIMIT, _SHARE_AT_LIMIT * len(decisions.starts))
    return bool(are_many and (decisions.following[last] == TERMINAL).all())


def clock_in(episodes: EpisodeData) -> str | None:
    """Return the name of an input, such as the month, that moves one way at every step."""
    states = episodes.before[~episodes.at_ends(episodes.terminated)]
    numbers = numbers_in_states(episodes)
    changes = numbers[states + 1] - numbers[states]
    clocks = np.flatnonzero((changes > 0).all(0) | (changes < 0).all(0))
    names = number_names(episodes.spaces.observations, episodes.table_schema)
    return names[clocks[0]] if len(states) and len(clocks) else None


def _with_clock(
    episodes: EpisodeData, decisions: Decisions, horizon: int
) -> tuple[EpisodeData, Array]:
    """Add the time to each observation, and terminate each episode that reaches the horizon."""
    reaches = np.bincount(decisions.episode) >= horizon
    lengths = np.where(reaches, horizon, episodes.lengths)
    kept = np.flatnonzero(decisions.time < lengths[decisions.episode])
    kept = kept[np.argsort(decisions.state[kept])]

    episode = np.repeat(np.arange(len(lengths)), lengths + 1)
    time = np.arange(len(episode)) - (np.cumsum(lengths + 1) - lengths - 1)[episode]
    # After a table's last row, any state will do for the terminal one.
    states = decisions.starts[episode] + time.clip(max=episodes.lengths[episode])
    parts = (0, episodes.spaces.observations), (1, Space("box", (1,), "float32"))
    timed = replace(
        episodes,
        spaces=episodes.spaces._replace(observations=Space("tuple", children=parts)),
        table_schema=None,
        frames=frames_of([*episodes.parts(states), time[:, None].astype(np.float32)], lengths),
        masks=None if episodes.masks is None else episodes.masks[states],
        action=map_leaves(lambda x: x[kept], logged_actions(episodes)),
        reward=decisions.reward[kept],
        lengths=lengths,
        terminated=episodes.terminated | reaches,
        unfollowed=np.where(reaches, 0, episodes.unfollowed),
    )
    return timed, states
