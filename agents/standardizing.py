"""Brings inputs to a size near 1, by the statistics of every batch seen in train mode."""

import math

import numpy as np

from rl_toolkit.autodiff.functions import maximum, minimum
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.nn import Module
from rl_toolkit.program.ir import FLOAT32, FLOAT64, Shape

_FARTHEST = 5


class Standardizer(Module):
    """By the mean and variance of each number."""

    def __init__(self, shape: Shape) -> None:
        self.count = Variable(0, FLOAT64)
        self.mean = Variable(np.zeros(shape))
        self.var = Variable(np.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        x = x.astype(FLOAT64)
        if self.training:
            self._take_in(len(x), x.mean(0), x.var(0))
        return ((x - self.mean) / (self.var + 1e-8).sqrt()).clip(-10, 10)

    def _take_in(self, count: int, mean: Tensor, var: Tensor) -> None:
        share, shift = count / (self.count + count), mean - self.mean
        self.var.assign((1 - share) * (self.var + share * shift**2) + share * var)
        self.mean.assign(self.mean + share * shift)
        self.count.assign(self.count + count)


class UnitFreeStandardizer(Standardizer):
    """Has no constant with a unit. Numbers along an axis of length 1 in `shape` share statistics.

    An input that has never moved gives 0. One that seldom moves is divided by a fifth of its
    farthest move, where its tiny deviation would push every move to the clip.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.low = Variable(np.full(shape, math.inf))
        self.high = Variable(np.full(shape, -math.inf))

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
        if self.training:
            self._observe(x)
        farthest = maximum(self.high - self.mean, self.mean - self.low)
        spread = maximum(self.var.sqrt(), farthest / _FARTHEST)
        factor = where(self.high > self.low, 1 / spread, where(self.count > 0, 0, 1))
        return ((x - self.mean.astype(x.dtype)) * factor.astype(x.dtype)).clip(-10, 10)

    def _observe(self, x: Tensor) -> None:
        axes = (0, *(i for i, n in enumerate(self.mean.shape, 1) if n == 1))
        mean, var, low, high = (
            figure(x.astype(FLOAT64), axes, keepdims=True)[0]
            for figure in (Tensor.mean, Tensor.var, Tensor.min, Tensor.max)
        )
        self._take_in(len(x), mean, var)
        self.low.assign(minimum(self.low, low))
        self.high.assign(maximum(self.high, high))
