"""Chooses the actions of training."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents.action_selection import Exploration, epsilon_greedy, q_values, select_actions
from rl_toolkit.agents.base import BaseAgent, indexer_of
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import Execution, PreparedCall, call, execution_on
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.trees import Tree, map_leaves
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.nn.module import Mode
from rl_toolkit.program.ir import BOOL, Array, Shape
from rl_toolkit.training.schedules import EpsilonSchedule
from rl_toolkit.training.step_state import StepState

ExplorationRule = Callable[[Array, Array, int, np.random.Generator], ArrayLike]
"""(Q-values, legal actions, step, generator) to action numbers, with one row per environment."""


class Explorer(Stateful):
    """Random for `warm_up` steps, then epsilon-greedy or by the user's rule."""

    _unlisted = frozenset({"rule"})

    def __init__(
        self,
        agent: BaseAgent,
        current: StepState,
        epsilon: EpsilonSchedule,
        draws: ExplorationNoise,
        *,
        warm_up: int,
        rule: ExplorationRule | None,
    ) -> None:
        self.epsilon, self.draws, self.rule = epsilon, draws, rule
        self._agent, self._current, self._warm_up = agent, current, warm_up
        self._applies = Variable(np.zeros(current.numbers.shape), BOOL)
        """Which of the present numbers the agent has no say in."""

    def __execution__(self) -> Execution:
        return execution_on(self._agent, self._current.device)

    def build_act_steps(self) -> LoopSteps:
        """Return the loop steps that write the next actions into the step state."""
        schedule = None if self.rule else self.epsilon
        draw = PreparedCall(
            _draw, self._current, self.draws, self._warm_up, schedule, self._applies
        )
        act, recurrent = PreparedCall(Explorer._act, self), self._current.memory is not None
        if self.rule:
            return [If(draw, [self._follow_rule]), *([act] if recurrent else [])]
        # A recurrent network must also see the steps whose action is random.
        return [draw, act] if recurrent else [If(draw, [act])]

    def hearing(self) -> LoopSteps:
        """For when some episodes have just ended."""
        lull = self.epsilon.lull
        return [PreparedCall(_hear, self._current, self.epsilon)] if lull.matters else []

    def _for_agent(self, *more: Exploration) -> tuple[Tree, ...]:
        """The observations' parts, the mask and the memory, and any more."""
        current, device = self._current, self._agent.device
        given = current.obs, current.choices(), current.memory, *more
        return map_leaves(lambda x: x if x is None else x.detach().to(device), given)

    def _act(self) -> None:
        current = self._current
        inputs = self._for_agent(Exploration(current.numbers, self._applies, current.explored))
        index, rnn_state, _ = call(select_actions, self._agent, *inputs, Mode.NOISY)
        current.numbers.assign(index.to(current.device))
        if current.next_memory is not None:
            current.next_memory.assign(rnn_state.to(current.device))

    def _follow_rule(self) -> None:
        assert self.rule
        current, (parts, mask, memory) = self._current, self._for_agent()
        q, best = (x.numpy() for x in call(_q_and_best, self._agent, parts, mask, memory))
        legal = np.ones(q.shape, bool) if mask is None else mask.numpy()
        generator = np.random.default_rng([self.draws.seed, current.step, 1])
        chosen = np.asarray(self.rule(q, legal.copy(), current.step, generator))
        ends = np.cumsum(current.actions.branches)
        if not (
            chosen.shape == best.shape
            and chosen.dtype.kind in "iu"
            and ((chosen >= ends - current.actions.branches) & (chosen < ends)).all()
            and np.take_along_axis(legal, chosen.reshape(len(q), -1), 1).all()
        ):
            each = "per component " if current.actions.shape else ""
            raise InputError(
                f"`exploration` must give one legal action number {each}for each of {len(q)} rows, "
                f"but at step {current.step} it gave {short_repr(chosen)}."
            )
        current.numbers.assign(chosen)
        self._applies.assign(np.ones(chosen.shape))
        current.explored.assign((chosen != best).reshape(len(q), -1).any(1))


def _draw(
    current: StepState,
    noise: ExplorationNoise,
    warm_up: int,
    schedule: EpsilonSchedule | None,
    applies: Variable,
) -> Tensor:
    """Draw random actions and decide where they apply. Return whether the network must run."""
    uniform, for_action = noise.at(current.count)
    warming_up = current.count < warm_up
    epsilon = where(warming_up, 1, schedule.at(current.count) if schedule else 0.0)
    exploration = epsilon_greedy(
        current.actions.sample(for_action, current.choices()), uniform, epsilon
    )
    current.numbers.assign(exploration.index)
    current.explored.assign(exploration.explored)
    applies.assign(exploration.applies)
    return ~exploration.applies[0] if applies.shape == (1,) else ~warming_up


def _hear(current: StepState, epsilon: EpsilonSchedule) -> None:
    epsilon.lull.hear(current.returns, current.ended(), current.count)


def _q_and_best(
    agent: BaseAgent, obs: list[Tensor], mask: Tensor | None, rnn_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    q = q_values(agent, obs, rnn_state, Mode.NOISY)
    return q, indexer_of(agent).argmax(q, mask)


_BLOCK = 4096
_FEWEST_AHEAD = 64


def steps_drawn_ahead(n_envs: int) -> int:
    """How many steps of each lane are drawn for at once. The loop takes no more without a pause."""
    size = max(1, _BLOCK // n_envs)
    return math.ceil(_FEWEST_AHEAD / size) * size


class ExplorationNoise(Stateful):
    """They come in blocks that depend on the seed and the step alone, so they need no saving."""

    _unlisted = frozenset({"seed", "_window"})

    def __init__(self, shape: Shape, longest_hold: int, seed: int) -> None:
        """`shape` is that of all lanes' action numbers. Each branch explores by itself."""
        self.seed, self._shape, self._longest = seed, shape, longest_hold
        self._envs, self._reach, self._window = shape[0], steps_drawn_ahead(shape[0]), -1
        self._numbers = Variable(np.zeros((self._reach, 2, *shape)))

    def at(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """What to compare epsilon with, and how far along the legal actions a random one lies."""
        chance, place = take_rows(self._numbers, step // self._envs % self._reach)
        return chance, place

    def reach_from(self, step: int) -> int:
        """Draw for this step and some more. Gives the first step that is not drawn for."""
        window, size = step // self._envs // self._reach, max(1, _BLOCK // self._envs)
        if window != self._window:
            count = self._reach // size
            blocks = [self._block(window * count + i, size) for i in range(count)]
            self._numbers.assign(np.concatenate(blocks).reshape(self._numbers.shape))
            self._window = window
        return (window + 1) * self._reach * self._envs

    def _block(self, block: int, size: int) -> Array:
        generator = np.random.default_rng([self.seed, block])
        numbers = generator.random((2, size, math.prod(self._shape)))
        if self._longest > 1:
            # Long holds gather momentum, but in a maze they are spent against walls.
            longest = math.ceil(self._longest / 8) if block % 2 else self._longest
            first = _starts_of_holds(generator, numbers.shape[1:], longest)
            numbers = np.take_along_axis(numbers, first[None], 1)
        return numbers.swapaxes(0, 1)


def _starts_of_holds(generator: np.random.Generator, shape: Shape, longest: int) -> Array:
    """Cuts each column into stretches, of length n with odds 1/n². Gives each row's first row.

    Dabney, Ostrovski and Barreto, "Temporally-extended epsilon-greedy exploration", 2021.
    """
    lengths = np.arange(1, longest + 1)
    odds = 1 / lengths**2
    ends = generator.choice(lengths, shape, p=odds / odds.sum()).cumsum(0)
    starts = np.zeros((shape[0] + 1, shape[1]), int)
    np.put_along_axis(starts, ends.clip(max=shape[0]), ends, 0)
    return np.maximum.accumulate(starts[:-1], 0)
