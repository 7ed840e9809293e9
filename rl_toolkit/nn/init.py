"""Initial weights, as float32 arrays of a shape. `rl.manual_seed` seeds them.

A weight's first axis is its outputs, and the second its inputs.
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
    """Zeros of that `shape`."""
    return np.zeros(shape, np.float32)


def ones(shape: Shape) -> Array:
    """Ones of that `shape`."""
    return np.ones(shape, np.float32)


def uniform(shape: Shape, low: float = 0.0, high: float = 1.0) -> Array:
    """An array of that `shape`, uniform from `low` to `high`."""
    return seeds.generator.uniform(low, high, shape).astype(np.float32)


def normal(shape: Shape, mean: float = 0.0, std: float = 1.0) -> Array:
    """An array of that `shape`, normal with that `mean` and `std`."""
    return seeds.generator.normal(mean, std, shape).astype(np.float32)


def _fans(shape: Shape) -> tuple[int, int]:
    if len(shape) < 2:
        raise ValueError(f"This initialiser needs a shape with at least two axes, not {shape}.")
    return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])


def xavier_uniform(shape: Shape, gain: float = 1.0) -> Array:
    """A uniform weight of that `shape`, with variance 2 `gain`² / (inputs + outputs)."""
    bound = gain * math.sqrt(6 / sum(_fans(shape)))
    return uniform(shape, -bound, bound)


def xavier_normal(shape: Shape, gain: float = 1.0) -> Array:
    """A normal weight of that `shape`, with variance 2 `gain`² / (inputs + outputs)."""
    return normal(shape, std=gain * math.sqrt(2 / sum(_fans(shape))))


def kaiming_uniform(shape: Shape, gain: float = math.sqrt(2)) -> Array:
    """A uniform weight of that `shape`, with variance `gain`² / inputs."""
    bound = gain * math.sqrt(3 / _fans(shape)[0])
    return uniform(shape, -bound, bound)


def kaiming_normal(shape: Shape, gain: float = math.sqrt(2)) -> Array:
    """A normal weight of that `shape`, with variance `gain`² / inputs."""
    return normal(shape, std=gain / math.sqrt(_fans(shape)[0]))


def orthogonal(shape: Shape, gain: float = 1.0) -> Array:
    """A weight of that `shape`, whose rows or columns are orthogonal with length `gain`."""
    rows, columns = shape[0], _fans(shape)[0]
    q, r = np.linalg.qr(seeds.generator.normal(size=(max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r)) * gain
    return np.asarray(q.T if rows < columns else q, np.float32).reshape(shape)
