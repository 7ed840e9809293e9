"""`estimate`, which values a policy from data alone, and compares it with another."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.errors import InputError, logger, short_repr
from rl_toolkit.evaluation.evaluate import student_t
from rl_toolkit.evaluation.policies import PolicyLike
from rl_toolkit.program.ir import Array
from rl_toolkit.settings import as_seed, parse_number
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.workflows.fqe.decisions import Objective
from rl_toolkit.workflows.fqe.doubly_robust import Sample
from rl_toolkit.workflows.fqe.result import ANYTHING, Estimate
from rl_toolkit.workflows.fqe.valuation import FittedPolicy, Valuation, choices_of

UPDATES, MAX_HORIZON = 10_000, 10_000
LOGGED: Literal["logged"] = "logged"
# Fitted values are smoother than the true ones, which no resampling shows. On tasks with exact
# values, that error was seldom more than this fraction of the difference between two policies.
_BIAS = 0.1


def estimate(
    agent: PolicyLike,
    data: Dataset | PathLike,
    seed: int = 0,
    *,
    updates: int = UPDATES,
    horizon: int | None = None,
    gamma: float | None = None,
    against: PolicyLike | Literal["logged"] | None = None,
) -> Estimate:
    """Return an `Estimate` of a policy's value from data alone (off-policy evaluation).

    This runs fitted Q evaluation (FQE) with a doubly robust correction, and leaves the agent
    unchanged. Where the data cannot tell, the intervals are infinite, and a warning says why.

    Args:
        agent: An agent, whose greedy policy is valued, or a function of (obs, mask). For a table,
            the function is given a row as a dict by column, and returns one of the table's actions.
        data: A `Dataset`, or its file.
        seed: The seed of the fits.
        updates: The number of updates in each fit.
        horizon: The number of steps whose rewards are summed, by default all of them.
        gamma: The discount. By default it is 1 with a `horizon`, and otherwise the agent's.
        against: Another policy to compare with, or "logged" for the one that made the data.
    """
    _require_policy("agent", agent)
    if against is not None and not (isinstance(against, str) and against == LOGGED):
        _require_policy("against", against, '"logged", ')
    updates = parse_number("updates", updates, int, 1)
    objective = _objective([agent, against], horizon, gamma)
    episodes = episodes_of(data)
    fitted = FittedPolicies(agent, against, episodes, objective, updates, as_seed(seed))
    found = fitted.estimate(np.ones(len(episodes.lengths), bool))
    if (holdout := fitted.holdout) is not None:
        logger.warning(
            "An agent has learned from this very data, so its estimate may be too high. %s",
            "The intervals also cover what the episodes that were held out of its training show."
            if holdout
            else "Estimate it on other episodes, or train it with `holdout`.",
        )
        found = _widened(found, fitted.estimate(episodes.held_out(holdout))) if holdout else found
    if found.reason:
        logger.warning("The data cannot tell what the policy is worth: %s.", found.reason)
    return found


def _require_policy(name: str, policy: object, others: str = "") -> None:
    if not (isinstance(policy, Agent) or callable(policy)):
        raise InputError(
            f"`{name}` must be {others}an Agent or a function of (obs, mask), not "
            f"{short_repr(policy)}."
        )


def _objective(policies: list[object], horizon: int | None, gamma: float | None) -> Objective:
    if horizon is not None:
        horizon = parse_number("horizon", horizon, int, 1, MAX_HORIZON)
    if gamma is not None:
        return Objective(parse_number("gamma", gamma, float, 0, 1), horizon)
    if horizon is not None:
        return Objective(1.0, horizon)
    for policy in policies:
        if isinstance(policy, Agent):
            return Objective(policy.config.gamma, None)
    raise InputError(
        "A function has no discount of its own. Give `horizon`, the number of steps to sum the "
        "rewards of, or `gamma`."
    )


class FittedPolicies:
    """A policy and any that it is compared with, fitted on all of a dataset.

    Attributes:
        holdout: If one is an agent that has learned from this data, the share that it held out.
    """

    def __init__(
        self,
        policy: PolicyLike,
        against: PolicyLike | str | None,
        episodes: EpisodeData,
        objective: Objective,
        updates: int,
        seed: int,
    ) -> None:
        self._against, self._objective = against, objective
        policies = [x for x in (policy, against) if not (x is None or isinstance(x, str))]
        agents = [x for x in policies if isinstance(x, Agent)]
        choices = [choices_of(x, episodes, agents[0] if agents else None) for x in policies]
        self._fitted = [FittedPolicy(x, objective, updates, seed) for x in choices]
        supports = (x.spec.support if isinstance(x, Agent) else None for x in policies)
        pairs = zip(supports, choices, strict=True)
        shares = (x.holdout for x, own in pairs if x and x.digest == own.episodes.digest)
        self.holdout = min(shares, default=None)

    def estimate(self, counted: Array) -> Estimate:
        """Return the estimate from the episodes for which `counted` is true."""
        (own, other), (gamma, horizon, _) = self._values(counted), self._objective
        # A part of the data may lack its rare outcomes, so all of it says how much they vary.
        whole, other_whole = (own, other) if counted.all() else self._values(counted | True)
        growth = 1 / math.sqrt(counted.mean())

        bias = own.misfit + _BIAS * abs(own.sample.mean - own.logged.mean)
        ci = _ci(own.sample, growth * whole.sample.standard_error, bias)
        found = Estimate(own.sample.mean, ci, gamma, own.uncovered, horizon)
        if own.obstacle:
            found = replace(found, ci=ANYTHING, reason=own.obstacle)
        if self._against is None:
            return found

        difference, reason = own.sample.minus(other.sample), own.obstacle
        if other.obstacle and not reason:
            reason = f"for the policy given as `against`, {other.obstacle}"
        least_error = growth * whole.sample.minus(other_whole.sample).standard_error
        ci = _ci(difference, least_error, own.misfit + _BIAS * abs(difference.mean))
        return replace(
            found,
            difference=difference.mean,
            difference_ci=ANYTHING if reason else ci,
            against="the other policy" if self._fitted[1:] else "the logged policy",
            reason=reason,
        )

    def _values(self, counted: Array) -> tuple[Valuation, Valuation]:
        """Return the policy's value, and that of the other or else of the logged policy."""
        own, *others = (x.value(counted) for x in self._fitted)
        return own, others[0] if others else own._replace(sample=own.logged, obstacle=None)


def _widened(found: Estimate, other: Estimate) -> Estimate:
    def both(first: Any, second: Any) -> Any:
        return first and (min(first[0], second[0]), max(first[1], second[1]))

    ci, difference_ci = both(found.ci, other.ci), both(found.difference_ci, other.difference_ci)
    return replace(found, ci=ci, difference_ci=difference_ci, reason=found.reason or other.reason)


def _ci(sample: Sample, least_error: float, bias: float) -> tuple[float, float]:
    """Return a Student-t interval, with fewer degrees of freedom if a few clusters dominate."""
    squares = (sample.errors / (sample.standard_error or 1)) ** 2
    dof = 2 / (squares**2).sum() if squares.any() else math.inf
    t = student_t(round(min(dof, len(squares) - 1)) or 1)
    half = t * max(sample.standard_error, least_error) + bias
    return sample.mean - half, sample.mean + half
