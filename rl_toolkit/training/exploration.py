"""Chooses the actions of training."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents import policy
from rl_toolkit.agents.branches import branches_of
from rl_toolkit.agents.parts import AgentParts, actions_for
from rl_toolkit.autodiff.functions import flatten
from rl_toolkit.autodiff.prepared import Execution, PreparedCall, call, execution_on
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.trees import Tree, map_leaves
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.nn.module import Mode
from rl_toolkit.program.ir import BOOL, Array
from rl_toolkit.training.draws import Draws
from rl_toolkit.training.epsilon import Epsilon
from rl_toolkit.training.present import Present

Rule = Callable[[Array, Array, int, np.random.Generator], ArrayLike]
"""(Q-values, legal actions, step, generator) to action numbers, with one row per environment."""


class Explorer(Stateful):
    """Random for `warm_up` steps, then epsilon-greedy or by the user's rule."""

    _unlisted = frozenset({"rule"})

    def __init__(
        self,
        agent: AgentParts,
        now: Present,
        epsilon: Epsilon,
        draws: Draws,
        *,
        warm_up: int,
        rule: Rule | None,
    ) -> None:
        self.epsilon, self.draws, self.rule = epsilon, draws, rule
        self._agent, self._now, self._warm_up = agent, now, warm_up
        self._settled = Variable(np.zeros(now.numbers.shape), BOOL)
        """Which of the present numbers the agent has no say in."""

    def __execution__(self) -> Execution:
        return execution_on(self._agent, self._now.device)

    def acting(self) -> LoopSteps:
        """They put the numbers of the actions to take into the present."""
        chance = None if self.rule else self.epsilon
        drawing = PreparedCall(_draw, self._now, self.draws, self._warm_up, chance, self._settled)
        choosing, remembers = PreparedCall(Explorer._choose, self), self._now.memory is not None
        if self.rule:
            return [If(drawing, [self._follow_rule]), *([choosing] if remembers else [])]
        # A memory must also see the steps on which it has no say.
        return [drawing, choosing] if remembers else [If(drawing, [choosing])]

    def hearing(self) -> LoopSteps:
        """For when some episodes have just ended."""
        lull = self.epsilon.lull
        return [PreparedCall(_hear, self._now, self.epsilon)] if lull.matters else []

    def _for_agent(self, *more: Tensor) -> tuple[Tree, ...]:
        """The observations' parts, the mask and the memory, and any more."""
        now, device = self._now, self._agent.device
        given = now.obs, now.choices(), now.memory, *more
        return map_leaves(lambda x: x if x is None else x.detach().to(device), given)

    def _choose(self) -> None:
        now = self._now
        inputs = self._for_agent(where(self._settled, now.numbers, -1))
        numbers, memory = call(policy.act, self._agent, *inputs, Mode.NOISY)
        now.numbers.assign(numbers.to(now.device))
        if now.next_memory is not None:
            now.next_memory.assign(memory.to(now.device))

    def _follow_rule(self) -> None:
        assert self.rule
        now, (parts, mask, memory) = self._now, self._for_agent()
        q, best = (x.numpy() for x in call(_values, self._agent, parts, mask, memory))
        legal = np.ones(q.shape, bool) if mask is None else mask.numpy()
        generator = np.random.default_rng([self.draws.seed, now.step, 1])
        chosen = np.asarray(self.rule(q, legal.copy(), now.step, generator))
        ends = np.cumsum(now.actions.branches)
        if not (
            chosen.shape == best.shape
            and chosen.dtype.kind in "iu"
            and ((chosen >= ends - now.actions.branches) & (chosen < ends)).all()
            and np.take_along_axis(legal, chosen.reshape(len(q), -1), 1).all()
        ):
            each = "per component " if now.actions.shape else ""
            raise InputError(
                f"`exploration` must give one legal action number {each}for each of {len(q)} rows, "
                f"but at step {now.step} it gave {short_repr(chosen)}."
            )
        now.numbers.assign(chosen)
        self._settled.assign(np.ones(chosen.shape))
        now.explored.assign((chosen != best).reshape(len(q), -1).any(1))


def _draw(
    now: Present, draws: Draws, warm_up: int, epsilon: Epsilon | None, settled: Variable
) -> Tensor:
    """Choose random actions, and where to take them. Gives whether the agent has a say."""
    chance, place = draws.at(now.count)
    warming = now.count < warm_up
    explores = warming | (chance < (epsilon.at(now.count) if epsilon else 0))
    now.numbers.assign(branches_of(now.actions).at(place, now.choices(), now.actions.n))
    now.explored.assign(flatten(explores).any(1))
    settled.assign(explores)
    return ~explores[0] if explores.shape == (1,) else ~warming


def _hear(now: Present, epsilon: Epsilon) -> None:
    epsilon.lull.hear(now.returns, now.ended(), now.count)


def _values(
    agent: AgentParts, parts: list[Tensor], mask: Tensor | None, memory: Tensor | None
) -> tuple[Tensor, Tensor]:
    q = policy.q_values(agent, parts, Mode.NOISY, memory)
    return q, branches_of(actions_for(agent)).best(q, mask)
