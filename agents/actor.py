"""Runs an agent's policy on NumPy arrays, step after step, through prepared calls."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents import inputs
from rl_toolkit.agents.action_selection import Exploration, PolicyOutput, q_values, select_actions
from rl_toolkit.agents.base import (
    BaseActorCritic,
    BaseAgent,
    codec_of,
    to_user_action,
    to_user_actions,
)
from rl_toolkit.agents.recurrent import zero_rnn_state
from rl_toolkit.aliases import RenamedAttributes
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.envs.codecs.discrete import ActionIndexer
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array, Shape
from rl_toolkit.settings import parse_number


class ArrayPolicy:
    """`select_actions` for arrays that have been checked. It compiles once per layout."""

    def __init__(self, agent: BaseAgent) -> None:
        self._agent = agent
        self._calls: dict[object, PreparedCall] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ArrayPolicy, (self._agent,)

    def __call__(
        self,
        obs: Sequence[Array],
        mask: Array | None,
        rnn_state: Array | None,
        exploration: Exploration | Array | None = None,
    ) -> PolicyOutput:
        """Return the actions and the new recurrent state as copies, and no extras."""
        key = *layout_of(obs, mask), type(exploration)
        if key not in self._calls:
            arguments = list(obs), mask, rnn_state, exploration
            self._calls[key] = PreparedCall(_without_extras, self._agent, *arguments)
        exploring = exploration if isinstance(exploration, tuple) else [exploration]
        arrays = [x for x in (*obs, mask, rnn_state, *exploring) if x is not None]
        index, *state = map(np.array, self._calls[key].run(arrays))
        return PolicyOutput(index, state[0] if state else None, {})


class Actor(RenamedAttributes):
    """Acts for an agent through an episode, and carries a recurrent agent's state between steps.

    Make one with `agent.actor()`. It always uses the agent's current weights.

    Args:
        agent: The agent whose policy it follows.
        n: The number of environments to act in at once, or None for a single one.
    """

    def __init__(self, agent: BaseAgent, n: int | None = None) -> None:
        self._agent = agent
        self._n_envs = None if n is None else parse_number("n", n, int, 1, 2**20)
        self._rnn_state = zero_rnn_state(agent.model, self._n_envs or 1)

    @functools.cached_property
    def _policy(self) -> ArrayPolicy:
        return ArrayPolicy(self._agent)

    def act(self, obs: Raw, epsilon: float = 0.0, mask: Raw = None) -> Raw:
        """Choose an action, and advance the recurrent state as if that action is taken.

        Args:
            obs: One observation, or a batch of `n` if the actor was made for several environments.
            epsilon: The probability of a random legal action instead of the greedy one.
            mask: One boolean for each action, true where it is legal, with a batch axis if `obs`
                has one.

        Returns:
            The action, or an array of `n` actions.
        """
        agent, epsilon = self._agent, parse_number("epsilon", epsilon, float, 0, 1)
        leaves, single = self._observations(obs)
        legal = inputs.mask(agent, obs, mask, len(leaves[0]), single)
        exploration = np.array(epsilon) if epsilon else None
        index, self._rnn_state, _ = self._policy(leaves, legal, self._rnn_state, exploration)
        action = (to_user_action if single else to_user_actions)(agent, index)
        return inputs.as_answer(agent.spec, obs, action)

    def q_values(self, obs: Raw) -> Array:
        """Return the Q-values for `obs`, shape (actions,) or (n, actions). The state is kept."""
        if isinstance(self._agent, BaseActorCritic):
            raise InputError(
                "Continuous actions cannot be listed. Use agent.q_values(obs, action)."
            )
        leaves, single = self._observations(obs)
        values = call(q_values, self._agent, leaves, self._rnn_state).numpy()
        q: Array = inputs.by_action(self._agent.spec, obs, leaves, values, single)
        return q

    def reset(self, lanes: ArrayLike | None = None) -> None:
        """Clear the recurrent state, as is needed at the start of an episode.

        Args:
            lanes: The environments to reset, as indices or as one boolean for each. The default is
                all of them.
        """
        selected = np.full(self._n_envs or 1, lanes is None)
        try:
            if lanes is not None and np.size(lanes):
                selected[np.atleast_1d(lanes)] = True
        except IndexError:
            raise InputError(
                f"`lanes` must be indices below {len(selected)}, or one boolean for each "
                f"environment, not {short_repr(lanes)}."
            ) from None
        if self._rnn_state is not None:
            self._rnn_state[selected] = 0

    def _observations(self, obs: Raw) -> tuple[list[Array], bool]:
        leaves, single = inputs.observations(self._agent.spec, obs)
        if (None if single else len(leaves[0])) != self._n_envs:
            wanted = "one observation" if self._n_envs is None else f"a batch of {self._n_envs}"
            found = "one" if single else f"a batch of {len(leaves[0])}"
            raise InputError(
                f"This actor takes {wanted}, but got {found}. `agent.actor()` is for one "
                "environment, and `agent.actor(n)` for n."
            )
        return leaves, single


def _without_extras(agent: BaseAgent, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    return select_actions(agent, *arguments)[:2]


class SingleActor:
    """The fast path of `Agent.act`, for one observation. Each thread has its own.

    Attributes:
        layout: The shapes of the checked observation and mask that it was made for.
        unchecked_shape: The shape of the arrays that are valid observations whatever they hold, or
            None if every observation must be checked.
    """

    def __init__(self, agent: BaseAgent, obs: Sequence[Array], mask: Array | None) -> None:
        self.layout = layout_of(obs, mask)
        self._greedy = PreparedCall(_without_extras, agent, list(obs), mask, None)
        self._exploring = PreparedCall(_without_extras, agent, list(obs), mask, None, np.zeros(()))
        self._staged_epsilon = 0.0
        self._to_action = _converter(agent)
        space = agent.spec.observations
        floats = space is None or (not space.children and space.storage.kind == "f")
        needs_checks = not floats or mask is not None or agent.spec.support
        self.unchecked_shape = None if needs_checks else obs[0].shape[1:]

    def act(self, arrays: Sequence[Array], epsilon: float) -> Raw:
        """Return the action for the observation's leaves, which are followed by any mask."""
        if not epsilon:
            results = self._greedy.run(arrays)
        elif epsilon == self._staged_epsilon:
            results = self._exploring.run(arrays)
        else:
            self._staged_epsilon = 0.0  # In case the call raises.
            results = self._exploring.run([*arrays, epsilon])
            self._staged_epsilon = epsilon
        return self._to_action(results[0])


def _converter(agent: BaseAgent) -> Callable[[Array], Raw]:
    """Return the quickest function from a batch of one encoded action to the user's action."""
    space, codec = agent.spec.actions, codec_of(agent)
    if space and agent.spec.chooses_items:
        return lambda encoded: encoded.item() + space.starts[0]
    if space and not (space.shape or space.children) and isinstance(codec, ActionIndexer):
        choices = agent.spec.labels or codec.table.tolist()
        return lambda encoded: choices[encoded.item()]
    if space and space.kind == "box":
        return lambda encoded: codec[np.asarray(encoded)[0]]
    owner = weakref.proxy(agent)  # The agent holds this function.
    return lambda encoded: to_user_action(owner, np.asarray(encoded))


def layout_of(obs: Sequence[Array], mask: Array | None) -> list[Shape | None]:
    """Return the shapes that a call is compiled for. They vary with sets, or without spaces."""
    return [*(x.shape for x in obs), None if mask is None else mask.shape]
