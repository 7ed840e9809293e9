"""Seeds, and streams of random numbers that compiled code can draw from."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_toolkit.autodiff.dtypes import as_dtype, as_shape
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor, arange, as_tensor, bind
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.errors import InputError
from rl_toolkit.program import elementwise
from rl_toolkit.program.ir import FLOAT32, FLOAT64, INT64, Shape
from rl_toolkit.settings import as_seed


class _Seeds(threading.local):
    def __init__(self) -> None:
        self.generator = np.random.default_rng()


seeds = _Seeds()


def manual_seed(seed: int) -> None:
    """Let `seed` fix the first weights, and the noise, of the layers that this thread builds."""
    seeds.generator = np.random.default_rng(seed)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the layers built inside, and leave `manual_seed`'s sequence as it was."""
    before = seeds.generator
    seeds.generator = before if seed is None else np.random.default_rng(as_seed(seed))
    try:
        yield
    finally:
        seeds.generator = before


class RandomStream(Variable):
    """A key and a counter. Draws advance it the same way eager and compiled, on any device.

    Without a `seed`, it follows `rl.manual_seed`.
    """

    __slots__ = ()

    def __init__(self, seed: int | None = None) -> None:
        super().__init__([0, 0], INT64)
        self._restart(seeds.generator if seed is None else np.random.default_rng(seed))

    def _restart(self, generator: np.random.Generator) -> None:
        self.assign([int(generator.integers(2**63)), 0])

    def _places(self, shape: Shape) -> tuple[Tensor, Tensor]:
        """The key and the counter of each number of a draw."""
        count = math.prod(shape)
        key, counters = self[0], self[1] + arange(count, self._device).reshape(shape)
        self.assign(self + arange(2, self._device) * count)
        return key, counters

    def uniform(self, shape: int | Shape, dtype: DTypeLike = FLOAT32) -> Tensor:
        """Numbers in [0, 1), of that `shape` and `dtype`."""
        if isinstance(dtype, int | float) or np.dtype(dtype).kind != "f":
            raise InputError(
                f"A draw takes a shape and a float dtype, not {dtype!r}. For another range, scale "
                "and shift it, as in `low + (high - low) * random.uniform(shape)`."
            )
        return bind(elementwise.uniform, self._places(as_shape(shape)), (as_dtype(dtype),))

    def normal(self, shape: int | Shape, dtype: DTypeLike = FLOAT32) -> Tensor:
        """Standard normal numbers of that `shape` and `dtype`, by the Box-Muller transform."""
        radius, angle = self.uniform(shape, dtype), self.uniform(shape, dtype)
        return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * angle).cos()

    def integers(
        self, low: ArrayLike, high: ArrayLike | None = None, shape: int | Shape | None = None
    ) -> Tensor:
        """Whole numbers from `low` to below `high`, or from 0 to below the one bound given.

        Bounds may be tensors, whose `shape` is then the default. They are at most 2**53 apart.
        """
        if shape is None and isinstance(high, tuple):  # As in `integers(5, (n,))`.
            high, shape = None, high
        bounds = (0, low) if high is None else (low, high)
        first, stop = (as_tensor(x, self._device) for x in bounds)
        if "f" in (first.dtype.kind, stop.dtype.kind):
            raise InputError("The bounds of `integers` must be integers. Use `astype(int)`.")
        span = stop.astype(INT64) - first.astype(INT64)
        message = "`integers` needs `high` above `low`, by at most 2**53."
        ensure((span > 0) & (span <= 2**53), InputError, message)
        fractions = self.uniform(span.shape if shape is None else shape, FLOAT64)
        return first.astype(INT64) + (fractions * span.broadcast_to(fractions.shape)).astype(INT64)

    def categorical(
        self,
        weights: ArrayLike | None = None,
        shape: int | Shape | None = None,
        *,
        logits: ArrayLike | None = None,
    ) -> Tensor:
        """Positions along the last axis, with odds of `weights`, or of the softmax of `logits`.

        There is one for each row, unless `shape` asks for more.
        """
        if weights is None and logits is not None:
            odds = as_tensor(logits, self._device).detach().softmax()
        elif logits is None and weights is not None:
            odds = as_tensor(weights, self._device).detach()
        else:
            raise InputError("`categorical` takes either `weights` or `logits`.")
        if not (odds.ndim and odds.shape[-1]):
            raise InputError(f"`categorical` needs a last axis to choose along, not {odds.shape}.")
        running = odds.astype(FLOAT64).cumsum(-1)
        total = running[..., -1:]
        message = (
            "The `weights` of `categorical` must be finite, not negative, and not all 0. Give "
            "logarithms as `logits=`."
        )
        ensure((odds >= 0) & (total > 0) & total.isfinite(), InputError, message)
        fractions = self.uniform(odds.shape[:-1] if shape is None else shape, FLOAT64)[..., None]
        passed = (running <= fractions * total.broadcast_to(fractions.shape)) & (running < total)
        return passed.sum(-1)


class PerEnvStreams(RandomStream):
    """A key for each lane, then one counter.

    In a draw with a row for each lane, a row does not depend on how many other lanes there are.
    """

    __slots__ = ()

    def __init__(self, lanes: int) -> None:
        Variable.__init__(self, np.zeros(lanes + 1), INT64)

    def _places(self, shape: Shape) -> tuple[Tensor, Tensor]:
        lanes, key = len(self) - 1, self[0]
        if shape[:1] == (lanes,):
            key, shape = self[:lanes].reshape(lanes, *[1] * len(shape[1:])), shape[1:]
        count = math.prod(shape)
        counters = self[lanes] + arange(count, self._device).reshape(shape)
        self.assign(self + (arange(lanes + 1, self._device) == lanes) * count)
        return key, counters
