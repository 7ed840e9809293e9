"""Values one policy on a dataset, and finds any reason why the data cannot tell its value."""

from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.datasets.conversion import convert_to_spaces
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.envs.actions import is_continuous
from rl_toolkit.envs.types import Raw
from rl_toolkit.evaluation.policies import PolicyLike, with_spaces
from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.fqe.choices import agent_choices, rule_choices
from rl_toolkit.workflows.fqe.clock import clock_in, view_for
from rl_toolkit.workflows.fqe.continuous import ContinuousProblem
from rl_toolkit.workflows.fqe.decisions import LEAST_CLUSTERS, Decisions, Objective
from rl_toolkit.workflows.fqe.discrete import DiscreteProblem
from rl_toolkit.workflows.fqe.doubly_robust import Corrected, Sample, correct, mean_of
from rl_toolkit.workflows.fqe.fitting import Values, fit_values
from rl_toolkit.workflows.fqe.strata import state_features, stratify

_LEAST_EXAMPLES = 10  # The effective number of decisions that an interval must rest on.
_NOTABLE = 0.05
_ENDLESS = 1e7  # An expected number of steps that only the chain's own limit keeps finite.


class Valuation(NamedTuple):
    """A policy's value.

    Attributes:
        sample: The estimate.
        logged: The value of the policy that logged the data.
        misfit: By how much the same method misses the data's own mean return, beyond chance.
        uncovered: The fraction of the policy's steps in which the data lacks its action.
        obstacle: Why the data cannot tell the value, as a clause, or None if it can.
    """

    sample: Sample
    logged: Sample
    misfit: float
    uncovered: float
    obstacle: str | None


class Choices(NamedTuple):
    """A policy's action in each state of `episodes`, and the settings of a critic for it."""

    episodes: EpisodeData
    chosen: Raw
    config: DQNConfig


def choices_of(policy: PolicyLike, episodes: EpisodeData, like: Agent | None) -> Choices:
    """Ask a policy. A function reads the data as the agent that it is compared with does."""
    agent, own = policy if isinstance(policy, Agent) else like, episodes
    if agent and agent.spec.spaces:
        own = convert_to_spaces(episodes, agent.spec.spaces, agent.spec.table_schema)
    if isinstance(policy, Agent):
        chosen = agent_choices(with_spaces(policy, own.spaces), own)
    else:
        table = episodes.table() | own.table() if episodes.table_schema else None
        chosen = rule_choices(policy, own, table)
    kept = {x: getattr(agent.config, x) for x in ("image_layout", "cnn")} if agent else {}
    has_state = isinstance(policy, Agent) and is_recurrent(policy.model)
    return Choices(own, chosen, DQNConfig(recurrent="gru" if has_state else "none", **kept))


class FittedPolicy:
    """A policy's fitted values and importance weights on a dataset."""

    def __init__(self, choices: Choices, objective: Objective, updates: int, seed: int) -> None:
        self._obstacle = _beyond_the_data(choices.episodes, objective)
        episodes, states, self._objective = view_for(choices.episodes, objective)
        self._decisions = decisions = Decisions.of(episodes)
        self._episode_of_state, self._features = episodes.episode_of_state, state_features(episodes)
        kind = ContinuousProblem if is_continuous(episodes.spaces.actions) else DiscreteProblem
        chosen = map_leaves(lambda x: x[states], choices.chosen)
        problem = kind(episodes, decisions, chosen, choices.config)
        self._values = fit_values(problem, decisions, self._objective, updates, seed)
        features = self._features[:, :-1] if self._objective.is_timed else self._features
        self._importance, self._uncovered = problem.coverage(features)

    def value(self, counted: Array) -> Valuation:
        """Correct the fitted values by the episodes for which `counted` is true."""
        decisions = self._decisions.of_episodes(counted, self._episode_of_state)
        rows = counted[self._decisions.episode]
        values, importance = self._values._replace(q=self._values.q[rows]), self._importance[rows]

        # With none of the policy's own actions, all decisions at least settle the values' level.
        has_examples = importance.any()
        found = self._correct(decisions, values, importance + (not has_examples))
        guesses, steps = float(found.visits[self._uncovered].sum()), float(found.visits.sum())
        obstacle = self._obstacle
        if steps > _ENDLESS:
            obstacle = "episodes do not end, so their total needs a `horizon` or a `gamma` below 1"
        if guesses > _NOTABLE:
            obstacle = (
                f"in {guesses / steps:.1%} of its steps, or about {guesses:.2g} an episode, the "
                "policy chooses an action that the data does not cover there"
            )
        is_thin = _effective_size(found.weights) < _LEAST_EXAMPLES
        if is_thin if has_examples else not obstacle:
            obstacle = "the data has too few steps in which it acts as the policy would"
        return Valuation(found.sample, *self._logged(decisions), guesses / steps, obstacle)

    def _correct(self, decisions: Decisions, values: Values, importance: Array) -> Corrected:
        features, value = self._features, values.mean_v
        if self._objective.is_timed:  # The chain counts the steps, so a stratum spans all times.
            features, time = features[:, :-1], features[:, -1].astype(int)
            value = value - (np.bincount(time, value) / np.bincount(time))[time]
        strata = stratify(features, value, decisions.state[importance > 0])
        return correct(decisions, values, importance, strata, self._objective)

    def _logged(self, decisions: Decisions) -> tuple[Sample, float]:
        """Return the logged policy's value, and by how much our method misses it, beyond chance."""
        # Any function of the state may stand in for the fitted values.
        values = self._values._replace(q=self._values.v[decisions.state])
        modelled = self._correct(decisions, values, np.ones(len(values.q))).sample
        has_returns = decisions.is_complete(self._objective).all()
        if not has_returns or len(decisions.starts) < LEAST_CLUSTERS:
            return modelled, 0.0
        observed = mean_of(decisions, decisions.returns(self._objective))
        gap = modelled.minus(observed)
        return observed, max(abs(gap.mean) - 2 * gap.standard_error, 0)


def _effective_size(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())


def _beyond_the_data(episodes: EpisodeData, objective: Objective) -> str | None:
    """Look for an input such as the month, which would go on to values that the data lacks."""
    decisions = Decisions.of(episodes)
    longest, cut_off = decisions.longest, ~decisions.is_complete(objective)
    is_longer = (objective.horizon or np.inf) > longest
    matters = is_longer and cut_off.mean() * objective.gamma**longest >= _NOTABLE
    if not (name := matters and clock_in(episodes)):
        return None
    return (
        f"the input {name} moves on at every step, and no episode shows what happens after "
        f"{longest:,} steps, so a `horizon` of at most that is needed"
    )
