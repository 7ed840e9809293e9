"""`Actor`: acts for an agent, and carries its memory from step to step."""

import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents import inputs
from rl_toolkit.agents.action_selection import act, choose, q_values
from rl_toolkit.agents.base import BaseAgent, indexer_of, to_user_actions
from rl_toolkit.agents.recurrent import zero_rnn_state
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array, Shape
from rl_toolkit.settings import parse_number


class Actor:
    """Plays one episode at a time for an `agent`, or one in each of `n` lanes.

    Make it with `agent.actor`. It follows the agent's weights as they change.
    """

    def __init__(self, agent: BaseAgent, n: int | None = None) -> None:
        self._agent, self._lanes = agent, None if n is None else parse_number("n", n, int, 1, 2**20)
        self._memory = zero_rnn_state(agent.model, self._lanes or 1)
        self._calls: dict[object, PreparedCall] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_calls": {}}

    def act(self, obs: Raw, epsilon: float = 0.0, mask: Raw = None) -> Raw:
        """As `DQNAgent.act`, with `obs`, `epsilon` and `mask`, but it remembers the step.

        It takes it that this action is played.
        """
        agent, epsilon = self._agent, parse_number("epsilon", epsilon, float, 0, 1)
        parts, alone = self._observations(obs)
        legal = inputs.mask(agent, obs, mask, len(parts[0]), alone)
        chance = np.array(epsilon) if epsilon else None
        arguments = parts, legal, self._memory, chance
        key = layout_of(parts, legal), chance is None
        if key not in self._calls:
            self._calls[key] = PreparedCall(_act, agent, *arguments)
        given = [*parts, *(x for x in arguments[1:] if x is not None)]
        numbers, *remembered = map(np.array, self._calls[key].run(given))
        self._memory = remembered[0] if remembered else self._memory
        chosen = to_user_actions(agent, numbers)
        if not alone:
            return chosen
        return chosen[0] if chosen.ndim > 1 else chosen.item()

    def q_values(self, obs: Raw) -> Array:
        """Those that `act` would choose from for `obs` now. It remembers nothing."""
        parts, alone = self._observations(obs)
        q: Array = call(_values, self._agent, parts, self._memory).numpy()
        return q[0] if alone else q

    def reset(self, lanes: ArrayLike | None = None) -> None:
        """Forget the episode: everywhere, or in `lanes`, given as numbers or as a boolean each."""
        forgetting = np.full(self._lanes or 1, lanes is None)
        try:
            if lanes is not None and np.size(lanes):
                forgetting[np.atleast_1d(lanes)] = True
        except IndexError:
            raise InputError(
                f"`lanes` must be numbers below {len(forgetting)}, or one boolean for each, not "
                f"{short_repr(lanes)}."
            ) from None
        if self._memory is not None:
            self._memory[forgetting] = 0

    def _observations(self, obs: Raw) -> tuple[list[Array], bool]:
        parts, alone = inputs.observations(self._agent.spec, obs)
        if (None if alone else len(parts[0])) != self._lanes:
            wanted = "one observation" if self._lanes is None else f"a batch of {self._lanes}"
            found = "one" if alone else f"a batch of {len(parts[0])}"
            raise InputError(
                f"This actor takes {wanted}, but got {found}. `agent.actor()` is for one "
                "environment, and `agent.actor(n)` for n."
            )
        return parts, alone


def _act(
    agent: BaseAgent,
    parts: list[Tensor],
    mask: Tensor | None,
    rows: Tensor | None,
    epsilon: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    return act(agent, parts, mask, rows, epsilon=epsilon)


def _values(agent: BaseAgent, parts: list[Tensor], rows: Tensor | None) -> Tensor:
    return q_values(agent, parts, memory=rows)


def greedy_call(agent: BaseAgent, lanes: int, masked: bool) -> PreparedCall:
    """It takes the parts of checked observations, then any mask, and gives action numbers.

    With a memory, it then takes that and the numbers that are forced, and gives the new one too.
    """
    observations, actions = agent.spec.observations, indexer_of(agent)
    assert observations and actions
    mask = np.ones((lanes, actions.n), bool) if masked else None
    memory = zero_rnn_state(agent.model, lanes)
    forced = None if memory is None else np.full((lanes, *actions.shape), -1)
    return PreparedCall(act, agent, observations.zeros(lanes), mask, memory, forced)


class SingleActor:
    """`act` for one observation of a given layout. Each thread has its own."""

    def __init__(self, agent: BaseAgent, parts: Sequence[Array], mask: Array | None) -> None:
        """`parts` and `mask` are checked ones, with a batch axis."""
        self.layout = layout_of(parts, mask)
        self._greedy = PreparedCall(choose, agent, list(parts), mask)
        self._exploring = PreparedCall(choose, agent, list(parts), mask, np.zeros(()))
        self._epsilon = 0.0
        self._actions = actions = indexer_of(agent)
        self._plain: Sequence[Raw] | None = range(sys.maxsize)  # If actions are no arrays.
        if actions:
            self._plain = (
                None if actions.space.shape else agent.spec.labels or actions.table.tolist()
            )
        space = agent.spec.observations
        floats = space is None or (not space.children and space.storage.kind == "f")
        self.plain_shape: Shape | None = parts[0].shape[1:] if floats and mask is None else None
        """Any array of this shape is a valid observation, and so needs no more checks."""

    def act(self, arrays: Sequence[Array], epsilon: float) -> Raw:
        """`arrays` are the parts, then the mask if the layout has one."""
        if not epsilon:
            numbers = self._greedy.run(arrays)
        elif epsilon == self._epsilon:  # It is still staged.
            numbers = self._exploring.run(arrays)
        else:
            self._epsilon = 0.0
            numbers = self._exploring.run([*arrays, epsilon])
            self._epsilon = epsilon
        if self._plain is not None:
            return self._plain[numbers[0].item()]
        assert self._actions
        return self._actions[np.asarray(numbers[0])[0]]


def layout_of(parts: Sequence[Array], mask: Array | None) -> tuple[Shape, Shape | None]:
    """Without spaces, shapes may vary from call to call."""
    return parts[0].shape, None if mask is None else mask.shape
