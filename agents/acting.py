"""The policy as a prepared call, for those who act again and again."""

import sys
from collections.abc import Sequence

import numpy as np

from rl_toolkit.agents import policy
from rl_toolkit.agents.memory import blank_memory
from rl_toolkit.agents.parts import AgentParts, actions_for
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.envs.kinds import Raw
from rl_toolkit.program.ir import Array, Shape


def greedy_call(agent: AgentParts, lanes: int, masked: bool) -> PreparedCall:
    """It takes the parts of checked observations, then any mask, and gives action numbers.

    With a memory, it then takes that and the numbers that are forced, and gives the new one too.
    """
    observations, actions = agent.spec.observations, actions_for(agent)
    assert observations and actions
    mask = np.ones((lanes, actions.n), bool) if masked else None
    memory = blank_memory(agent.model, lanes)
    forced = None if memory is None else np.full((lanes, *actions.shape), -1)
    return PreparedCall(policy.act, agent, observations.zeros(lanes), mask, memory, forced)


class SingleActor:
    """`act` for one observation of a given layout. Each thread has its own."""

    def __init__(self, agent: AgentParts, parts: Sequence[Array], mask: Array | None) -> None:
        """`parts` and `mask` are checked ones, with a batch axis."""
        self.layout = layout_of(parts, mask)
        self._greedy = PreparedCall(policy.choose, agent, list(parts), mask)
        self._exploring = PreparedCall(policy.choose, agent, list(parts), mask, np.zeros(()))
        self._epsilon = 0.0
        self._actions = actions = actions_for(agent)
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
