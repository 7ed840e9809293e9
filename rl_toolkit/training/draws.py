"""The random numbers of exploration, which are drawn ahead while the loop pauses."""

import math

import numpy as np

from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import Array, Shape

_BLOCK = 4096
_FEWEST_AHEAD = 64


def reach_of(lanes: int) -> int:
    """How many steps of each lane are drawn for at once. The loop takes no more without a pause."""
    size = max(1, _BLOCK // lanes)
    return math.ceil(_FEWEST_AHEAD / size) * size


class Draws(Stateful):
    """They come in blocks that depend on the seed and the step alone, so they need no saving."""

    _unlisted = frozenset({"seed", "_window"})

    def __init__(self, shape: Shape, longest_hold: int, seed: int) -> None:
        """`shape` is that of all lanes' action numbers. Each branch explores by itself."""
        self.seed, self._shape, self._longest = seed, shape, longest_hold
        self._lanes, self._reach, self._window = shape[0], reach_of(shape[0]), -1
        self._numbers = Variable(np.zeros((self._reach, 2, *shape)))

    def at(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """What to compare epsilon with, and how far along the legal actions a random one lies."""
        chance, place = take_rows(self._numbers, step // self._lanes % self._reach)
        return chance, place

    def reach_from(self, step: int) -> int:
        """Draw for this step and some more. Gives the first step that is not drawn for."""
        window, size = step // self._lanes // self._reach, max(1, _BLOCK // self._lanes)
        if window != self._window:
            count = self._reach // size
            blocks = [self._block(window * count + i, size) for i in range(count)]
            self._numbers.assign(np.concatenate(blocks).reshape(self._numbers.shape))
            self._window = window
        return (window + 1) * self._reach * self._lanes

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
