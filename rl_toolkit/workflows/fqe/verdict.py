"""The estimates that end an offline run, in place of a score."""

from dataclasses import replace

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.workflows.fqe.decisions import Decisions, Objective
from rl_toolkit.workflows.fqe.estimate import LOGGED, MAX_HORIZON, FittedPolicies
from rl_toolkit.workflows.fqe.result import ANYTHING, Estimate

_MOST_UPDATES = 5000
_NONE_HELD_OUT = (
    "no episodes were held out (`holdout`), and an agent looks too good on those that it has "
    "learned from"
)


def final_estimates(
    agent: Agent, episodes: EpisodeData, holdout: float, steps: int, seed: int
) -> tuple[Estimate, Estimate]:
    """Compare an agent with the logged policy on the episodes that were held out.

    Return the estimates of the discounted return, and of the total over the longest episode. The
    fits have fewer updates after a run of few `steps`.
    """
    updates = min(_MOST_UPDATES, max(steps // 2, 1))
    counted = episodes.held_out(holdout) if holdout else np.ones(len(episodes.lengths), bool)

    def estimate(objective: Objective) -> Estimate:
        found = FittedPolicies(agent, LOGGED, episodes, objective, updates, seed).estimate(counted)
        if holdout:
            return found
        return replace(found, difference_ci=ANYTHING, reason=found.reason or _NONE_HELD_OUT)

    horizon = min(Decisions.of(episodes).longest, MAX_HORIZON)
    return estimate(Objective(agent.config.gamma, None)), estimate(Objective(1.0, horizon))
