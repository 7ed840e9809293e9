"""Chooses the actions of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents import policy
from rl_toolkit.agents.acting import greedy_call
from rl_toolkit.agents.actions import legal_action_at
from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.errors import InputError, brief
from rl_toolkit.nn.modes import Mode
from rl_toolkit.program.ir import Array, Shape
from rl_toolkit.replay.transition import PerLane
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.training.plan import Horizon

Rule = Callable[[Array, Array, int, np.random.Generator], ArrayLike]
"""(Q-values, legal actions, step, generator) to action numbers, with one row per environment."""

_BLOCK = 4096
_GREEDY = 1.0


@dataclass(frozen=True)
class Strategy:
    """Random for `warm_up` steps, then epsilon-greedy or by the user's rule."""

    config: TrainConfig
    horizon: Horizon
    warm_up: int
    rule: Rule | None

    def epsilon(self, step: int | Array) -> Array:
        start, end = self.config.exploration_initial_eps, self.config.exploration_final_eps
        decay = self.config.exploration_fraction * self.horizon.steps
        progress = np.minimum(step / decay, 1) if decay else np.ones_like(step)
        return np.asarray(start * (1 - progress) + end * progress)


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


class Explorer(ABC):
    """Draws come in blocks that depend on the seed and the step alone, so it has no state."""

    def __init__(self, agent: AgentParts, now: Stepper, strategy: Strategy, seed: int) -> None:
        self.strategy = strategy
        self._agent, self._seed, self._lanes, self._rule = agent, seed, now.lanes, strategy.rule
        self._greedy = greedy_call(agent, now.lanes, now.mask is not None, Mode.NOISY)
        self.explored: PerLane = False
        """Whether the latest action was other than the greedy choice."""
        self._block = -1
        self._block_size = max(1, _BLOCK // now.lanes)

    @abstractmethod
    def act(self, now: Stepper) -> PerLane:
        """The numbers of the actions to take."""

    def _draws(self, block: int) -> Array:
        """For each step and lane, how far along the legal actions to act at random, or _GREEDY."""
        size, strategy = self._block_size, self.strategy
        steps = (block * size + np.arange(size))[:, None] * self._lanes
        generator = np.random.default_rng([self._seed, block])
        chance, place = generator.random((2, size, self._lanes))
        if (longest := strategy.config.exploration_hold) > 1:
            first = _starts_of_holds(generator, chance.shape, longest)
            chance, place = (np.take_along_axis(x, first, 0) for x in (chance, place))
        explores = steps < strategy.warm_up
        if strategy.rule is None:
            explores = explores | (chance < strategy.epsilon(steps))
        return np.where(explores, place, _GREEDY)

    def _by_rule(self, rule: Rule, parts: list[Array], mask: Array | None, step: int) -> Array:
        q = call(policy.q_values, self._agent, parts, Mode.NOISY).numpy()
        legal = np.ones(q.shape, bool) if mask is None else mask
        generator = np.random.default_rng([self._seed, step, 1])
        chosen = np.asarray(rule(q, legal.copy(), step, generator))
        if not (
            chosen.shape == q.shape[:1]
            and chosen.dtype.kind in "iu"
            and ((chosen >= 0) & (chosen < q.shape[1])).all()
            and legal[np.arange(len(q)), chosen].all()
        ):
            raise InputError(
                f"`exploration` must give one legal action number for each of {len(q)} rows, but "
                f"at step {step} it gave {brief(chosen)}."
            )
        return chosen


class SingleExplorer(Explorer):
    """Works on Python numbers, which for one lane are several times quicker than arrays."""

    _places: list[float]

    def act(self, now: Stepper) -> int:
        count = now.count
        if count // _BLOCK != self._block:
            self._block = count // _BLOCK
            self._places = self._draws(self._block)[:, 0].tolist()
        place, mask = self._places[count % _BLOCK], now.mask
        self.explored = place < _GREEDY
        if self.explored:
            if mask is None:
                return int(place * now.actions.n)
            legal = np.flatnonzero(mask)
            return int(legal[int(place * len(legal))])
        if self._rule:
            parts, mask = [x[None] for x in now.obs], None if mask is None else mask[None]
            return int(self._by_rule(self._rule, parts, mask, now.count)[0])
        number: int = self._greedy.run(now.obs if mask is None else [*now.obs, mask])[0].item()
        return number


class VectorExplorer(Explorer):
    _places: Array

    def act(self, now: Stepper) -> Array:
        block, at = divmod(now.count // now.lanes, self._block_size)
        if block != self._block:
            self._block, self._places = block, self._draws(block)
        place, mask = self._places[at], now.mask
        self.explored = place < _GREEDY
        if mask is None:
            at_random: Array = (place * now.actions.n).astype(int)
        else:
            mask = now.choices()
            at_random = legal_action_at(place, mask)
        if now.count < self.strategy.warm_up:
            return at_random
        if self._rule:
            return self._by_rule(self._rule, now.obs, mask, now.count)
        (best,) = self._greedy.run(now.obs if mask is None else [*now.obs, mask])
        return np.where(place < _GREEDY, at_random, best)
