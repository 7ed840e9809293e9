"""Off-policy evaluation for discrete actions.

Each state of the dataset gets a mask that allows only the policy's action. Q-learning on it then
has the target r + gamma Q(s', policy(s')), so the usual update fits the policy's own values. While
the data acts as the policy would, a target sums several of its rewards.
"""

from dataclasses import replace

import numpy as np

from rl_toolkit.agents.action_selection import EXPLORED, forward, next_rnn_state
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import AgentSpec, BaseAgent
from rl_toolkit.agents.builder import build_agent
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.dqn import DQNAgent
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.storage import mask_columns_of, storage_of
from rl_toolkit.envs.spaces import Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.program.ir import BOOL, Array, Type
from rl_toolkit.recipes.coverage import RARE, UNIT_FREE, LoggingPolicy
from rl_toolkit.replay.writer import RewardScaling
from rl_toolkit.training.step_state import PolicySpec
from rl_toolkit.workflows.fqe.decisions import Decisions, logged_actions
from rl_toolkit.workflows.fqe.problem import Problem
from rl_toolkit.workflows.replaying import along_episodes, in_batches

_DEPARTING = 0.25  # The weight of a step with another action, whose value no target uses.
_NEW_CRITIC = replace(
    UNIT_FREE, normalize_returns=True, return_normalizer="bounded", dueling=True, double=False
)
_MOST_ACTIONS = 32  # The critic tells no more actions apart, which bounds its time and memory.
_CLONING_UPDATES = 1000  # A small dataset gets fewer, or it would be memorised.
_LEAST_PROBABILITY = 0.002
_LEAST_EXAMPLES = 3
_VISITS_PER_ACTION = 20  # After so many visits to a state, a missing action is no accident.


class DiscreteProblem(Problem):
    """The problem of a policy whose action in each state is `chosen`.

    `like` has the settings that a critic takes over, such as how to read images.
    """

    n_steps = 8

    def __init__(
        self, episodes: EpisodeData, decisions: Decisions, chosen: Raw, like: DQNConfig
    ) -> None:
        space, self._states = episodes.spaces.actions, decisions.state
        taken, chosen = _action_ids(space, logged_actions(episodes), chosen)
        self._n_legal = np.full(len(chosen), len(np.unique(taken)))
        if episodes.masks is not None:
            self._n_legal = episodes.masks.sum(1).clip(min=1)
        self._taken, self._chosen = _merge_rare(taken, chosen, self._states)
        self._matches = self._taken == self._chosen[self._states]

        n, steps = int(max(self._taken.max(), self._chosen.max())) + 1, len(episodes)
        spaces = episodes.spaces._replace(actions=Space("discrete", (), "int64", (n,), (0,)))
        self._episodes = episodes = replace(
            episodes.without_table(), spaces=spaces, action=self._taken[:steps], masks=None
        )
        self._config = replace(
            _NEW_CRITIC, **{x: getattr(like, x) for x in ("recurrent", "image_layout", "cnn")}
        )
        departs = ~self._matches[:steps]
        columns = mask_columns_of(episodes, np.eye(n, dtype=bool)[self._chosen])
        schema = PolicySpec(False, {EXPLORED: Type((), BOOL)}).schema(spaces, True)
        self.storage = storage_of(episodes, schema, RewardScaling(), columns | {EXPLORED: departs})
        self.fit_weights = np.where(departs, _DEPARTING, 1)

    def new_critic(self, gamma: float, seed: int) -> Agent:
        spec = AgentSpec(self._episodes.spaces, network="built-in")
        return build_agent(DQNAgent, spec, replace(self._config, gamma=gamma), seed=seed)

    def values(self, critic: Agent) -> tuple[Array, Array]:
        q = q_values_along(critic, self._episodes).astype(float)
        return q[np.arange(len(q)), self._chosen], q[self._states, self._taken]

    def coverage(self, features: Array) -> tuple[Array, Array]:
        states, generator = np.arange(len(self._chosen)), np.random.default_rng(0)
        updates = min(max(len(self._episodes) // 4, 30), _CLONING_UPDATES)
        logging = LoggingPolicy(self._episodes, self._config, generator, updates)
        logits = tensor(in_batches(logging.logits, states))
        probability = np.exp(logits.log_softmax(1).numpy()[states, self._chosen], dtype=float)

        # The network says where an action is unlikely, and the data says if it is missing there.
        uncovered = np.zeros(len(states), bool)
        for limit in RARE, RARE / 10, RARE / 100:
            is_rare = probability * self._n_legal < limit
            examples = self._count(self._chosen, self._matches & is_rare[self._states])
            uncovered |= is_rare & (examples < _LEAST_EXAMPLES)
        alike = _row_ids(np.column_stack([features, self._chosen]))
        is_common = self._count(alike, None) >= _VISITS_PER_ACTION * self._n_legal
        uncovered |= is_common & (self._count(alike, self._matches) == 0)
        return self._matches / probability[self._states].clip(min=_LEAST_PROBABILITY), uncovered

    def _count(self, kind: Array, counted: Array | None) -> Array:
        """Return for each state how many of the `counted` decisions are in states of its kind."""
        return np.asarray(np.bincount(kind[self._states], counted, kind.max() + 1)[kind])


def _action_ids(space: Space, taken: Raw, chosen: Raw) -> list[Array]:
    """Number the different actions in two batches, whatever their structure."""
    rows = [
        np.column_stack([x.reshape(len(x), -1) for x in space.split(y)]) for y in (taken, chosen)
    ]
    return np.split(_row_ids(np.concatenate(rows)), [len(rows[0])])


def _row_ids(rows: Array) -> Array:
    """Number the different rows of a matrix, shape (rows,). NumPy 2.0.0 returns a column."""
    return np.unique(rows, axis=0, return_inverse=True)[1].ravel()


def _merge_rare(taken: Array, chosen: Array, states: Array) -> tuple[Array, Array]:
    """Keep the policy's most common actions. Merge the rest into its own choice and any other."""
    count = max(taken.max(), chosen.max()) + 1
    if count <= _MOST_ACTIONS:
        return taken, chosen
    common = np.argsort(-np.bincount(chosen, minlength=count), kind="stable")[:_MOST_ACTIONS]
    merged = np.full(count, _MOST_ACTIONS)
    merged[common] = np.arange(_MOST_ACTIONS)
    is_other = (merged[taken] == _MOST_ACTIONS) & (taken != chosen[states])
    return merged[taken] + is_other, merged[chosen]


def q_values_along(agent: BaseAgent, episodes: EpisodeData) -> Array:
    """Return the Q-values of every state, given the earlier steps of its episode."""

    def step(states: Array, rnn_state: Raw, taken: Raw) -> Raw:
        return call(_values, agent, episodes.parts(states), rnn_state, taken)

    return along_episodes(step, agent, episodes)


def _values(
    agent: BaseAgent, parts: list[Tensor], rnn_state: Tensor | None, taken: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    prediction, state = forward(agent, parts, rnn_state)
    q = agent.units.denormalize(prediction.q)
    return q, None if taken is None else next_rnn_state(agent, state, taken)
