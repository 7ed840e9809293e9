"""The random numbers of exploration, which are drawn ahead of the compiled loop."""

import math

import numpy as np

from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import Array, Shape

_BLOCK = 4096
_MIN_STEPS_AHEAD = 64


def steps_drawn_ahead(n_envs: int) -> int:
    """Return how many steps of each sub-environment the loop can take between two pauses."""
    size = max(1, _BLOCK // n_envs)
    return math.ceil(_MIN_STEPS_AHEAD / size) * size


class ExplorationNoise(Stateful):
    """The random numbers of epsilon-greedy, which NumPy draws ahead while the loop is paused.

    They depend on the seed and the step alone, so a checkpoint need not store them.

    Args:
        shape: The shape of all sub-environments' encoded actions. Each component explores alone.
        max_hold: The most steps for which a random action is repeated.
        seed: The seed of all draws.
    """

    _unlisted = frozenset({"seed", "_window"})

    def __init__(self, shape: Shape, max_hold: int, seed: int) -> None:
        self.seed, self._shape, self._max_hold = seed, shape, max_hold
        self._n_envs, self._ahead, self._window = shape[0], steps_drawn_ahead(shape[0]), -1
        self._uniform = Variable(np.zeros((self._ahead, 2, *shape)))

    def at(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return the numbers to compare with epsilon, and those that choose a random action."""
        for_epsilon, for_action = take_rows(self._uniform, step // self._n_envs % self._ahead)
        return for_epsilon, for_action

    def draw_from(self, step: int) -> int:
        """Draw for this step and the next ones. Return the first step that is not covered."""
        window, size = step // self._n_envs // self._ahead, max(1, _BLOCK // self._n_envs)
        if window != self._window:
            count = self._ahead // size
            blocks = [self._block(window * count + i, size) for i in range(count)]
            self._uniform.assign(np.concatenate(blocks).reshape(self._uniform.shape))
            self._window = window
        return (window + 1) * self._ahead * self._n_envs

    def _block(self, block: int, size: int) -> Array:
        generator = np.random.default_rng([self.seed, block])
        uniform = generator.random((2, size, math.prod(self._shape)))
        if self._max_hold > 1:
            # Long holds build up momentum, but in a maze they are wasted against walls.
            max_hold = math.ceil(self._max_hold / 8) if block % 2 else self._max_hold
            first = _hold_starts(generator, uniform.shape[1:], max_hold)
            uniform = np.take_along_axis(uniform, first[None], 1)
        return uniform.swapaxes(0, 1)


def _hold_starts(generator: np.random.Generator, shape: Shape, max_hold: int) -> Array:
    """Cut each column into runs, and return for each row the first row of its run.

    A run has length n with probability proportional to 1/n². This is εz-greedy: Dabney, Ostrovski
    and Barreto, "Temporally-extended ε-greedy exploration", 2021.
    """
    lengths = np.arange(1, max_hold + 1)
    odds = 1 / lengths**2
    ends = generator.choice(lengths, shape, p=odds / odds.sum()).cumsum(0)
    starts = np.zeros((shape[0] + 1, shape[1]), int)
    np.put_along_axis(starts, ends.clip(max=shape[0]), ends, 0)
    return np.maximum.accumulate(starts[:-1], 0)
