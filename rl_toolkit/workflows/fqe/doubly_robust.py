"""Corrects fitted values by their TD errors, weighted by where the policy goes.

    estimate = mean V(first state) + Σ w(s, a) (r + gamma V(s') - Q(s, a))

This is right if either the fitted values or the weights are (Kallus and Uehara, "Double
reinforcement learning for efficient off-policy evaluation in Markov decision processes", 2020).
The weights come from a Markov chain over strata of states, whose transitions are those in which the
data acts as the policy would. The chain is solved exactly, so no horizon is too long for it.
"""

from typing import NamedTuple

import numpy as np

from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.fqe.decisions import TERMINAL, UNKNOWN, Decisions, Objective
from rl_toolkit.workflows.fqe.fitting import Values

_NEARLY_ONE = 1 - 1e-9  # Keeps the chain solvable without a discount, if its episodes never end.


class Sample(NamedTuple):
    """An estimate, and each cluster's share of its error. Differences of these are paired."""

    mean: float
    errors: Array

    def minus(self, other: "Sample") -> "Sample":
        return Sample(self.mean - other.mean, self.errors - other.errors)

    @property
    def standard_error(self) -> float:
        return float(np.sqrt((self.errors**2).sum()))


class Corrected(NamedTuple):
    """The result of `correct`.

    Attributes:
        sample: The estimate.
        weights: How often the policy makes each decision in an episode, discounted.
        visits: How often it comes to each state in an episode, discounted.
    """

    sample: Sample
    weights: Array
    visits: Array


class _Solution(NamedTuple):
    """The chain's discounted visits to each stratum, and its expected sums of TD errors.

    `visits` has a row for each step that another one follows, and `ahead` has the sums from one
    step later on. Without a horizon, there is one row for all steps.
    """

    visits: Array
    ahead: Array
    last_visits: Array
    first: Array


def correct(
    decisions: Decisions, values: Values, importance: Array, strata: Array, objective: Objective
) -> Corrected:
    """Return the doubly robust estimate. `importance` weighs the decisions within a stratum."""
    size, starts, is_unknown = strata.max() + 1, decisions.starts, decisions.following == UNKNOWN
    following = np.where(is_unknown, decisions.state, decisions.following)
    discount = objective.gamma * (following != TERMINAL)
    here = strata[decisions.state]

    def stratum_means(share: Array, each: Array) -> Array:
        return np.bincount(here, share * each, size)

    td_error = decisions.reward + discount * values.v[following] - values.q
    share = move_share = _shares(importance, here, following != TERMINAL, is_unknown)
    # The last step before the horizon has only its reward, so a table's last rows serve for it.
    last_error, last_share = decisions.reward - values.q, _shares(importance, here, False, False)
    if objective.is_timed:  # An end at the horizon says nothing of where an earlier step leads.
        last_error, last_share, is_cut = td_error, share, decisions.time + 1 == objective.horizon
        following = np.where(is_cut, decisions.state, following)
        discount = np.where(is_cut, objective.gamma, discount)
        has_others = np.bincount(here, importance * ~is_cut)[here] > 0
        earlier = importance * ~(is_cut & has_others)
        move_share = _shares(earlier, here, following != TERMINAL, is_unknown)

    there = strata[following]
    moves = np.bincount(here * size + there, move_share * discount, size**2).reshape(size, size)
    errors, last_errors = stratum_means(share, td_error), stratum_means(last_share, last_error)
    first = np.bincount(strata[starts], minlength=size) / len(starts)
    chain = _solve(moves, errors, last_errors, first, objective.horizon)
    from_start = values.v[starts] + chain.first[strata[starts]]

    # Each decision moves the estimate by how far it lies from the means of its stratum.
    visits, last_visits = chain.visits.sum(0)[here], chain.last_visits[here]
    ahead = discount * (chain.visits.T @ chain.ahead)[here, there]
    terms = (share, visits * td_error), (move_share, ahead), (last_share, last_visits * last_error)
    influence = sum(_leave_one_out(x) * (y - stratum_means(x, y)[here]) for x, y in terms)
    by_cluster = decisions.by_cluster(decisions.state, np.asarray(influence))
    by_cluster += mean_of(decisions, from_start).errors

    arrivals: Array = np.bincount(
        following.clip(min=0), move_share * visits * discount, len(strata)
    )
    arrivals[starts] += 1 / len(starts)
    weights = share * visits + last_share * last_visits
    return Corrected(Sample(float(from_start.mean()), by_cluster), weights, arrivals)


def mean_of(decisions: Decisions, each: Array) -> Sample:
    """Return the mean of one number for each episode."""
    deviations = (each - each.mean()) / np.sqrt(len(each) * max(len(each) - 1, 1))
    return Sample(float(each.mean()), decisions.by_cluster(decisions.starts, deviations))


def _shares(
    importance: Array, here: Array, goes_on: Array | bool, is_unknown: Array | bool
) -> Array:
    """Return each decision's share of its stratum.

    A table's last row gives its share to the other decisions that an episode goes on from, since
    leaving it out would overstate the risk of terminating. Where there are none, it keeps its
    share, and is taken to stay where it is.
    """
    is_known = goes_on & ~np.asarray(is_unknown)
    known, unknown = (np.bincount(here, importance * x)[here] for x in (is_known, is_unknown))
    gained = 1 + unknown / np.where(known > 0, known, 1)
    weights = importance * np.where(is_known, gained, np.where(is_unknown, known == 0, 1))
    return np.asarray(weights / np.bincount(here, weights)[here])


def _leave_one_out(share: Array) -> Array:
    """Make up for the part of its own error that a decision has put into its stratum's mean."""
    return np.asarray(share / np.sqrt((1 - share).clip(min=0.1)))


def _solve(
    moves: Array, errors: Array, last_errors: Array, first: Array, horizon: int | None
) -> _Solution:
    if horizon is None:
        system = np.eye(len(moves)) - _NEARLY_ONE * moves
        sums, total = np.linalg.solve(system, errors), np.linalg.solve(system.T, first)
        return _Solution(total[None], sums[None], 0 * first, sums)
    visits, sums = np.empty((2, horizon, len(moves)))
    visits[0], sums[-1] = first, last_errors
    for t in range(1, horizon):
        visits[t], sums[-1 - t] = visits[t - 1] @ moves, errors + moves @ sums[-t]
    return _Solution(visits[:-1], sums[1:], visits[-1], sums[0])
