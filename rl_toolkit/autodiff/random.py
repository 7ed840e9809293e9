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
    """Set the `seed` for the initial weights and noise of layers that this thread builds next."""
    seeds.generator = np.random.default_rng(seed)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the layers built inside the block, without disturbing `manual_seed`'s sequence."""
    before = seeds.generator
    seeds.generator = before if seed is None else np.random.default_rng(as_seed(seed))
    try:
        yield
    finally:
        seeds.generator = before


class RandomStream(Variable):
    """A counter-based random number generator that compiled code can draw from.

    Draws are the same in eager and compiled code, on every device.

    Args:
        seed: The seed of the stream. Without one, the stream follows `rl.manual_seed`.
    """

    __slots__ = ()

    def __init__(self, seed: int | None = None) -> None:
        super().__init__([0, 0], INT64)
        self._restart(seeds.generator if seed is None else np.random.default_rng(seed))

    def _restart(self, generator: np.random.Generator) -> None:
        self.assign([int(generator.integers(2**63)), 0])

    def _places(self, shape: Shape) -> tuple[Tensor, Tensor]:
        """Return the key and the counter for each element of a draw, and advance the stream."""
        count = math.prod(shape)
        key, counters = self[0], self[1] + arange(count, self._device).reshape(shape)
        self.assign(self + arange(2, self._device) * count)
        return key, counters

    def uniform(self, shape: int | Shape, dtype: DTypeLike = FLOAT32) -> Tensor:
        """Return uniform random numbers in [0, 1), with the given `shape` and float `dtype`."""
        if isinstance(dtype, int | float) or np.dtype(dtype).kind != "f":
            raise InputError(
                f"A draw takes a shape and a float dtype, not {dtype!r}. For another range, scale "
                "and shift it, as in `low + (high - low) * random.uniform(shape)`."
            )
        return bind(elementwise.uniform, self._places(as_shape(shape)), (as_dtype(dtype),))

    def normal(self, shape: int | Shape, dtype: DTypeLike = FLOAT32) -> Tensor:
        """Return standard normal random numbers with the given `shape` and float `dtype`."""
        radius, angle = self.uniform(shape, dtype), self.uniform(shape, dtype)
        return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * angle).cos()

    def integers(
        self, low: ArrayLike, high: ArrayLike | None = None, shape: int | Shape | None = None
    ) -> Tensor:
        """Return uniform random int64 values. The bounds may be tensors, at most 2**53 apart.

        Args:
            low: The smallest value. If it is the only bound given, it is `high`, and `low` is 0.
            high: The upper bound, which is not included.
            shape: The shape of the result, by default that of the bounds.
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
        """Return indices that are sampled along the last axis of `weights` or `logits`.

        Args:
            weights: Non-negative, unnormalised probabilities, shape (..., n).
            shape: The shape of the result, by default one index per row.
            logits: Unnormalised log-probabilities, to give instead of `weights`.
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
    """A random stream with one key per sub-environment.

    In a draw with one row per sub-environment, a row does not depend on how many rows there are.
    """

    __slots__ = ()

    def __init__(self, n_envs: int) -> None:
        Variable.__init__(self, np.zeros(n_envs + 1), INT64)

    def _places(self, shape: Shape) -> tuple[Tensor, Tensor]:
        n_envs, key = len(self) - 1, self[0]
        if shape[:1] == (n_envs,):
            key, shape = self[:n_envs].reshape(n_envs, *[1] * len(shape[1:])), shape[1:]
        count = math.prod(shape)
        counters = self[n_envs] + arange(count, self._device).reshape(shape)
        self.assign(self + (arange(n_envs + 1, self._device) == n_envs) * count)
        return key, counters
