"""Chooses the actions of training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents import policy
from rl_toolkit.agents.acting import greedy_call
from rl_toolkit.agents.branches import branches_of
from rl_toolkit.agents.parts import AgentParts, actions_for
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.envs.stepping import Single, Stepper
from rl_toolkit.errors import InputError, brief
from rl_toolkit.nn.modes import Mode
from rl_toolkit.program.ir import Array, Shape
from rl_toolkit.replay.transition import PerLane
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.plan import Horizon
from rl_toolkit.training.sources.base import Episode

Rule = Callable[[Array, Array, int, np.random.Generator], ArrayLike]
"""(Q-values, legal actions, step, generator) to action numbers, with one row per environment."""

_BLOCK = 4096
_GREEDY = 1.0
_FEW = 20


class Lull:
    """Until when episodes have had nearly all one return, and so little to teach."""

    def __init__(self) -> None:
        # In whole thousands of steps, so that draws are seldom made anew.
        self.blank = 0
        """Until then, no return had differed from the first."""
        self.scant = 0
        """Until then, only a few had."""
        self._first: float | None = None
        self._others = 0

    def hear(self, episodes: Sequence[Episode], step: int) -> None:
        for episode in episodes:
            if self._first is None:
                self._first = episode.total_reward
            elif episode.total_reward != self._first:
                self._others += 1
            elif self._others < _FEW:
                self.scant = math.ceil(step / 1000) * 1000
                self.blank = self.blank if self._others else self.scant

    def state(self) -> Document:
        return {"steps": [self.blank, self.scant], "first": self._first, "others": self._others}

    def load(self, state: Document | None) -> None:
        if state:
            self.blank, self.scant = state["steps"]
            self._first, self._others = state["first"], state["others"]


@dataclass(frozen=True)
class Strategy:
    """Random for `warm_up` steps, then epsilon-greedy or by the user's rule."""

    config: TrainConfig
    horizon: Horizon
    warm_up: int
    rule: Rule | None
    lull: Lull = field(default_factory=Lull)

    def epsilon(self, step: int | Array) -> Array:
        start, end = self.config.exploration_initial_eps, self.config.exploration_final_eps
        decay = self.config.exploration_fraction * self.horizon.steps
        waited = 0.0
        if self.config.exploration_waits:  # After a first find, it goes halfway and waits again.
            waited = max(self.lull.blank, self.lull.scant - decay / 2)
        progress = np.clip((step - waited) / decay, 0, 1) if decay else np.ones_like(step)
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
    """Draws come in blocks that depend on the seed and the step alone, so they need no saving."""

    def __init__(self, agent: AgentParts, now: Stepper, strategy: Strategy, seed: int) -> None:
        self.strategy = strategy
        self._agent, self._seed, self._lanes, self._rule = agent, seed, now.lanes, strategy.rule
        self._greedy = greedy_call(agent, now.lanes, now.mask is not None, Mode.NOISY)
        self.explored: PerLane = False
        """Whether the latest action was other than the greedy choice."""
        self._actions, self._block = now.actions, -1
        self._block_size = max(1, _BLOCK // now.lanes)

    @abstractmethod
    def act(self, now: Stepper) -> PerLane:
        """The numbers of the actions to take."""

    def hear(self, episodes: Sequence[Episode], step: int) -> None:
        lull, before = self.strategy.lull, self.strategy.lull.scant
        lull.hear(episodes, step)
        if lull.scant != before:
            self._block = -1

    def _draws(self, block: int) -> Array:
        """For each step and lane, how far along the legal actions to act at random, or _GREEDY."""
        size, strategy = self._block_size, self.strategy
        shape = size, self._lanes * len(self._actions.branches)  # Each branch explores by itself.
        steps = (block * size + np.arange(size))[:, None] * self._lanes
        generator = np.random.default_rng([self._seed, block])
        chance, place = generator.random((2, *shape))
        if (longest := strategy.config.exploration_hold) > 1:
            # Long holds gather momentum, but in a maze they are spent against walls.
            longest = math.ceil(longest / 8) if block % 2 else longest
            first = _starts_of_holds(generator, shape, longest)
            chance, place = (np.take_along_axis(x, first, 0) for x in (chance, place))
        explores = steps < strategy.warm_up
        if strategy.rule is None:
            explores = explores | (chance < strategy.epsilon(steps))
        return np.where(explores, place, _GREEDY).reshape(size, self._lanes, *self._actions.shape)

    def _by_rule(self, rule: Rule, now: Stepper) -> tuple[Array, Array]:
        """Each lane's numbers, and whether they are other than the best."""
        parts = [x[None] for x in now.obs] if isinstance(now, Single) else now.obs
        mask = now.choices()
        q, best = (x.numpy() for x in call(_values, self._agent, parts, mask))
        legal = np.ones(q.shape, bool) if mask is None else mask
        generator = np.random.default_rng([self._seed, now.count, 1])
        chosen = np.asarray(rule(q, legal.copy(), now.count, generator))
        ends = np.cumsum(self._actions.branches)
        if not (
            chosen.shape == best.shape
            and chosen.dtype.kind in "iu"
            and ((chosen >= ends - self._actions.branches) & (chosen < ends)).all()
            and np.take_along_axis(legal, chosen.reshape(len(q), -1), 1).all()
        ):
            each = "per component " if self._actions.shape else ""
            raise InputError(
                f"`exploration` must give one legal action number {each}for each of {len(q)} rows, "
                f"but at step {now.count} it gave {brief(chosen)}."
            )
        return chosen, (chosen != best).reshape(len(q), -1).any(1)


def _values(agent: AgentParts, parts: list[Tensor], mask: Tensor | None) -> tuple[Tensor, Tensor]:
    q = policy.q_values(agent, parts, Mode.NOISY)
    return q, branches_of(actions_for(agent)).best(q, mask)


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
            numbers, explored = self._by_rule(self._rule, now)
            self.explored = explored.item()
            return int(numbers[0])
        number: int = self._greedy.run(now.obs if mask is None else [*now.obs, mask])[0].item()
        return number


class VectorExplorer(Explorer):
    _places: Array

    def act(self, now: Stepper) -> Array:
        block, at = divmod(now.count // now.lanes, self._block_size)
        if block != self._block:
            self._block, self._places = block, self._draws(block)
        place, mask = self._places[at], now.choices()
        random, at_random = place < _GREEDY, now.actions.at(place, mask)
        self.explored = random.any(1) if now.actions.shape else random
        if now.count < self.strategy.warm_up:
            return at_random
        if self._rule:
            numbers, self.explored = self._by_rule(self._rule, now)
            return numbers
        (best,) = self._greedy.run(now.obs if mask is None else [*now.obs, mask])
        return np.where(random, at_random, best)


class BranchedExplorer(VectorExplorer):
    """For one lane whose action has several numbers."""

    def act(self, now: Stepper) -> Array:
        numbers: Array = super().act(now)[0]
        self.explored = self.explored.item()
        return numbers
