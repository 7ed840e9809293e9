"""`Actor`: acts for an agent, and carries its memory from step to step."""

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents import inputs, memory, policy
from rl_toolkit.agents.acting import layout_of
from rl_toolkit.agents.parts import AgentParts, answers
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.envs.kinds import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array
from rl_toolkit.settings import parse_number


class Actor:
    """Plays one episode at a time for an `agent`, or one in each of `n` lanes.

    Make it with `agent.actor`. It follows the agent's weights as they change.
    """

    def __init__(self, agent: AgentParts, n: int | None = None) -> None:
        self._agent, self._lanes = agent, None if n is None else parse_number("n", n, int, 1, 2**20)
        self._memory = memory.blank_memory(agent.model, self._lanes or 1)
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
        chosen = answers(agent, numbers)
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
    agent: AgentParts,
    parts: list[Tensor],
    mask: Tensor | None,
    rows: Tensor | None,
    epsilon: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    return policy.act(agent, parts, mask, rows, epsilon=epsilon)


def _values(agent: AgentParts, parts: list[Tensor], rows: Tensor | None) -> Tensor:
    return policy.q_values(agent, parts, memory=rows)
