"""Weight initialisers, which return float32 arrays and follow `rl.manual_seed`.

A weight's first axis is its outputs, and its second axis is its inputs.
"""

import math

import numpy as np

from rl_toolkit.autodiff.random import seeds
from rl_toolkit.program.ir import Array, Shape

__all__ = [
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]


def zeros(shape: Shape) -> Array:
    """Return float32 zeros of the given `shape`."""
    return np.zeros(shape, np.float32)


def ones(shape: Shape) -> Array:
    """Return float32 ones of the given `shape`."""
    return np.ones(shape, np.float32)


def uniform(shape: Shape, low: float = 0.0, high: float = 1.0) -> Array:
    """Return an array of the given `shape`, drawn uniformly between `low` and `high`."""
    return seeds.generator.uniform(low, high, shape).astype(np.float32)


def normal(shape: Shape, mean: float = 0.0, std: float = 1.0) -> Array:
    """Return an array of the given `shape`, drawn from a normal with this `mean` and `std`."""
    return seeds.generator.normal(mean, std, shape).astype(np.float32)


def _fans(shape: Shape) -> tuple[int, int]:
    if len(shape) < 2:
        raise ValueError(f"This initialiser needs a shape with at least two axes, not {shape}.")
    return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])


def xavier_uniform(shape: Shape, gain: float = 1.0) -> Array:
    """Return a uniform weight of this `shape`, with variance 2 `gain`² / (fan-in + fan-out)."""
    bound = gain * math.sqrt(6 / sum(_fans(shape)))
    return uniform(shape, -bound, bound)


def xavier_normal(shape: Shape, gain: float = 1.0) -> Array:
    """Return a normal weight of this `shape`, with variance 2 `gain`² / (fan-in + fan-out)."""
    return normal(shape, std=gain * math.sqrt(2 / sum(_fans(shape))))


def kaiming_uniform(shape: Shape, gain: float = math.sqrt(2)) -> Array:
    """Return a uniform weight of the given `shape`, with variance `gain`² / fan-in."""
    bound = gain * math.sqrt(3 / _fans(shape)[0])
    return uniform(shape, -bound, bound)


def kaiming_normal(shape: Shape, gain: float = math.sqrt(2)) -> Array:
    """Return a normal weight of the given `shape`, with variance `gain`² / fan-in."""
    return normal(shape, std=gain / math.sqrt(_fans(shape)[0]))


def orthogonal(shape: Shape, gain: float = 1.0) -> Array:
    """Return a weight of the given `shape` with orthogonal rows or columns of length `gain`."""
    rows, columns = shape[0], _fans(shape)[0]
    q, r = np.linalg.qr(seeds.generator.normal(size=(max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r)) * gain
    return np.asarray(q.T if rows < columns else q, np.float32).reshape(shape)
