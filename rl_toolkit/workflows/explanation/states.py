"""A sample of the states that an agent meets, and what it does in them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_toolkit.agents.action_selection import q_values, select_actions
from rl_toolkit.agents.actor_critic.policy import action_values
from rl_toolkit.agents.base import BaseActorCritic, BaseAgent, codec_of
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.autodiff.indexing import take_along_axis
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.envs.types import Raw
from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.replaying import (
    along_episodes,
    in_batches,
    require_masks_in,
    rnn_state_after,
)

_MAX_NUMBERS = 20_000_000  # In the observations of a sample, and in its masks.


def room_for(agent: BaseAgent, steps: int) -> int:
    """Return how many states, up to `steps`, a sample may have within its limit on memory."""
    assert agent.spec.observations
    size = sum(math.prod(x.shape) for x in agent.spec.observations.parts)
    return min(steps, max(_MAX_NUMBERS // max(size, codec_of(agent).n), 16))


@dataclass(frozen=True)
class States:
    """Observations as a list of leaves, with any masks and recurrent states, one row for each."""

    parts: list[Array]
    mask: Array | None = None
    rnn_state: Array | None = None

    @staticmethod
    def of(agent: BaseAgent, episodes: EpisodeData, count: int) -> States:
        """Sample the states in which `episodes` took an action."""
        require_masks_in(episodes, agent)
        rows = np.sort(np.random.default_rng(0).permutation(episodes.before)[:count])
        masks = masks_for(codec_of(agent), None if episodes.masks is None else episodes.masks[rows])

        def advance(states: Array, rnn_state: Raw, taken: Array) -> Any:
            return call(_advance, agent, episodes.parts(states), rnn_state, taken)

        recurrent = is_recurrent(agent.model)
        rnn_state = along_episodes(advance, agent, episodes)[rows] if recurrent else None
        return States(episodes.parts(rows), masks, rnn_state)

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, rows: Array) -> States:
        return States(*map_leaves(lambda x: x if x is None else x[rows], self._fields()))

    def joined(self, other: States) -> States:
        def join(a: Raw, b: Raw) -> Raw:
            return None if a is None else np.concatenate([a, b])

        parts = list(map(join, self.parts, other.parts))
        return States(parts, join(self.mask, other.mask), join(self.rnn_state, other.rnn_state))

    def _fields(self) -> tuple[list[Array], Array | None, Array | None]:
        return self.parts, self.mask, self.rnn_state

    def apply(self, function: Callable[..., Tensor], agent: BaseAgent, *columns: Array) -> Array:
        """Return `function(agent, obs, mask, rnn_state, *columns)`, compiled, for all rows."""

        def for_batch(rows: Array) -> Array:
            arguments = *self[rows]._fields(), *(x[rows] for x in columns)
            return np.array(call(function, agent, *arguments).numpy())

        return in_batches(for_batch, np.arange(len(self)))


def _advance(
    agent: BaseAgent, obs: list[Tensor], rnn_state: Tensor, taken: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the recurrent state before and after the action that was taken."""
    return rnn_state + 0, rnn_state_after(agent, obs, None, rnn_state, taken)


def greedy_actions(agent: BaseAgent, states: States) -> Array:
    """Return the agent's encoded action in each state."""
    return states.apply(_greedy, agent)


def _greedy(agent: BaseAgent, obs: list[Tensor], mask: Raw, rnn_state: Raw) -> Tensor:
    action: Tensor = select_actions(agent, obs, mask, rnn_state).action
    return action


def values_of(agent: BaseAgent, states: States, actions: Array) -> Array:
    """Return the Q-values (states, k) of encoded `actions` of shape (states, k, ...)."""
    if isinstance(agent, BaseActorCritic):
        each = [states.apply(_critic, agent, actions[:, i]) for i in range(actions.shape[1])]
        return np.stack(each, 1)
    return states.apply(_q_values, agent, actions)


def _critic(agent: BaseAgent, obs: list[Tensor], _: Raw, __: Raw, action: Tensor) -> Tensor:
    return action_values(agent, obs, codec_of(agent).decode(action))


def _q_values(agent: BaseAgent, obs: list[Tensor], _: Raw, rnn_state: Raw, index: Tensor) -> Tensor:
    chosen = take_along_axis(q_values(agent, obs, rnn_state), index.reshape(len(index), -1), 1)
    return chosen.reshape(*index.shape[:2], -1).mean(2)
