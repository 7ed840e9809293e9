"""Normalises observations and returns by the running statistics of the training batches."""

import math

import numpy as np

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.rows import along
from rl_toolkit.autodiff.functions import maximum, minimum
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.nn import Module
from rl_toolkit.program.ir import FLOAT32, FLOAT64, Shape

_MAX_DEVIATIONS = 5
_MAX_FLOAT32_OFFSET = 1000  # Up to this many deviations from 0, float32 resolves 1e-4 of one.


class Standardizer(Module):
    """Standardises each element by its running mean and variance.

    With `present`, one boolean for each row of the batch, the other rows are not counted.
    """

    def __init__(self, shape: Shape) -> None:
        self.count = Variable(0, FLOAT64)
        self.mean = Variable(np.zeros(shape))
        self.var = Variable(np.ones(shape))

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        x = x.astype(FLOAT64)
        if self.training:
            self._accumulate(x, (0,), present)
        return ((x - self.mean) / (self.var + 1e-8).sqrt()).clip(-10, 10)

    def needs_float64(self) -> bool:
        """Return whether rounding the inputs to float32 would blur them, as it does timestamps."""
        mean, spread = self.mean.numpy(), np.sqrt(self.var.numpy())
        return bool(((spread > 0) & (abs(mean) > _MAX_FLOAT32_OFFSET * spread)).any())

    def _accumulate(self, x: Tensor, axes: tuple[int, ...], present: Tensor | None) -> None:
        count: Tensor | int = len(x)
        if present is None:
            mean, var = x.mean(axes, keepdims=True)[0], x.var(axes, keepdims=True)[0]
        else:
            count, weights = present.sum(), along(present, x).astype(FLOAT64).broadcast_to(x.shape)
            weights = weights / weights.sum(axes, keepdims=True).clip(min=1)
            mean = (weights * x).sum(axes, keepdims=True)[0]
            var = (weights * (x - mean) ** 2).sum(axes, keepdims=True)[0]
        share, shift = count / (self.count + count).clip(min=1), mean - self.mean
        self.var.assign((1 - share) * (self.var + share * shift**2) + share * var)
        self.mean.assign(self.mean + share * shift)
        self.count.assign(self.count + count)


class UnitFreeStandardizer(Standardizer):
    """A standardiser that works at any scale. Axes of length 1 in `shape` share statistics.

    An input that has never changed gives 0. One that seldom changes is divided by a fifth of its
    largest deviation, since its tiny standard deviation would push every change to the clip.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.low = Variable(np.full(shape, math.inf))
        self.high = Variable(np.full(shape, -math.inf))

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        x = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
        if self.training:
            self._observe(x.astype(FLOAT64), present)
        farthest = maximum(self.high - self.mean, self.mean - self.low)
        spread = maximum(self.var.sqrt(), farthest / _MAX_DEVIATIONS)
        factor = where(self.high > self.low, 1 / spread, where(self.count > 0, 0, 1))
        return ((x - self.mean.astype(x.dtype)) * factor.astype(x.dtype)).clip(-10, 10)

    def _observe(self, x: Tensor, present: Tensor | None) -> None:
        axes = (0, *(i for i, n in enumerate(self.mean.shape, 1) if n == 1))
        self._accumulate(x, axes, present)
        low, high = (
            x if present is None else where(along(present, x), x, absent)
            for absent in (math.inf, -math.inf)
        )
        self.low.assign(minimum(self.low, low.min(axes, keepdims=True)[0]))
        self.high.assign(maximum(self.high, high.max(axes, keepdims=True)[0]))


_WINDOW = 1000  # The statistics of the returns average over about this many updates.
_FOREVER = 1e12  # The horizon that stands for that of an undiscounted task.
_MAX_TARGET_DEVIATIONS = 5  # No recent target is larger than this once it is normalised.
_MIN_RELATIVE_SCALE = 0.01  # The least scale relative to the mean, for when all targets are equal.
# The scale of `RewardNormalizer` over the rewards' size, and its least over the targets' spread.
_SHARE_OF_REWARD, _MIN_SHARE_OF_SPREAD = 0.25, 0.01


class IdentityNormalizer(Module):
    """Leaves returns as they are, and defines the interface of return normalisers."""

    def update(self, targets: Tensor) -> None:
        """Update the statistics with a batch of unnormalised targets."""

    def observe_rewards(self, reward: Tensor, discount: Tensor) -> None:
        """Take note of a batch's rewards, and of the discount that follows each of them."""

    def normalize(self, returns: Tensor) -> Tensor:
        return returns

    def denormalize(self, values: Tensor) -> Tensor:
        return values

    def denormalize_difference(self, difference: Tensor) -> Tensor:
        """Convert a difference of normalised values to a difference of returns."""
        return difference

    def denormalize_target(self, values: Tensor) -> Tensor:
        """Convert the target network's values to returns that can be bootstrapped from."""
        return values

    def bound(self, returns: Tensor) -> Tensor:
        """Limit the unnormalised returns that are bootstrapped from."""
        return returns


class ReturnNormalizer(IdentityNormalizer):
    """Standardises returns by the mean and spread of recent targets, at any reward scale.

    This is the adaptive rescaling of PopArt: van Hasselt et al., "Learning values across many
    orders of magnitude", 2016. Unlike there, the output layer is not rewritten when the statistics
    change, so any model works. A target network keeps the statistics that it was copied with.
    Following targets rather than rewards suits any horizon, and gives a categorical head its range.
    """

    def __init__(self) -> None:
        self.count, self.mean, self.var, self.farthest = (Variable(0, FLOAT64) for _ in range(4))

    def update(self, targets: Tensor) -> None:
        if not self.training:
            return
        targets = targets.astype(FLOAT64)
        share, shift = 1 / (self.count + 1).clip(max=_WINDOW), targets.mean() - self.mean
        self.var.assign((1 - share) * (self.var + share * shift**2) + share * targets.var())
        self.mean.assign(self.mean + share * shift)
        self.farthest.assign(maximum((1 - share) * self.farthest, abs(targets - self.mean).max()))
        self.count.assign(self.count + 1)

    def _scale(self) -> Tensor:
        """Return the scale, which is 0 until there has been a reward."""
        spread = maximum(self.var.sqrt(), self.farthest / _MAX_TARGET_DEVIATIONS)
        return maximum(spread, _MIN_RELATIVE_SCALE * abs(self.mean))

    def _offset(self, like: Tensor) -> Tensor | float:
        return self.mean.astype(like.dtype)

    def _safe_scale(self) -> Tensor:
        size = self._scale()
        return where(size > 0, size, 1)

    def normalize(self, returns: Tensor) -> Tensor:
        return (returns - self._offset(returns)) / self._safe_scale().astype(returns.dtype)

    def denormalize(self, values: Tensor) -> Tensor:
        return self._offset(values) + self._safe_scale().astype(values.dtype) * values

    def denormalize_difference(self, difference: Tensor) -> Tensor:
        return self._scale().astype(difference.dtype) * difference

    def denormalize_target(self, values: Tensor) -> Tensor:
        """Count values as 0 before any reward, so that the initial weights do not set the scale."""
        return self._offset(values) + self.denormalize_difference(values)


class BoundedReturnNormalizer(ReturnNormalizer):
    """A return normaliser that bootstraps only from returns that the rewards could add up to.

    The maximum over actions picks the errors of actions that are seldom taken. Those errors grow
    with the scale, and the scale grows with the targets, so Q-values can diverge. No return exceeds
    that of repeating the best transition forever, and clipping to it breaks the feedback. TD7 also
    clips its targets: Fujimoto et al., "For SALE", 2023.
    """

    def __init__(self) -> None:
        super().__init__()
        self.low, self.high = Variable(0, FLOAT64), Variable(0, FLOAT64)

    def observe_rewards(self, reward: Tensor, discount: Tensor) -> None:
        if not self.training:
            return
        repeated = reward.astype(FLOAT64) / (1 - discount.astype(FLOAT64)).clip(min=1 / _FOREVER)
        self.low.assign(minimum(self.low, repeated.min()))
        self.high.assign(maximum(self.high, repeated.max()))

    def bound(self, returns: Tensor) -> Tensor:
        return returns.clip(self.low.astype(returns.dtype), self.high.astype(returns.dtype))


class RewardNormalizer(BoundedReturnNormalizer):
    """A bounded normaliser that divides by the size of the rewards, and subtracts no mean.

    An optimizer's steps move the outputs by a share of the scale. With dense rewards and a long
    horizon, that share of the returns' spread drowns the differences between actions. MR.Q also
    scales by the rewards: Fujimoto et al., "Towards general-purpose model-free RL", 2025.
    """

    def __init__(self) -> None:
        super().__init__()
        self.batches, self.mean_square, self.paid_share = (Variable(0, FLOAT64) for _ in range(3))

    def observe_rewards(self, reward: Tensor, discount: Tensor) -> None:
        super().observe_rewards(reward, discount)
        if self.training:
            self.batches.assign(self.batches + 1)
            squares, window = reward.astype(FLOAT64) ** 2, self.batches.clip(max=_WINDOW)
            for average, values in (self.mean_square, squares), (self.paid_share, squares > 0):
                average.assign(average + (values.astype(FLOAT64).mean() - average) / window)

    def _offset(self, like: Tensor) -> Tensor | float:
        return 0.0

    def _scale(self) -> Tensor:
        # Leaving out the rewards of 0 keeps the values of a rare reward near 1.
        size = (self.mean_square / self.paid_share.clip(min=1e-300)).sqrt()
        return maximum(_SHARE_OF_REWARD * size, _MIN_SHARE_OF_SPREAD * super()._scale())


_RETURN_NORMALIZERS = {
    "classic": ReturnNormalizer,
    "bounded": BoundedReturnNormalizer,
    "reward": RewardNormalizer,
}


def return_normalizer_for(config: DQNConfig) -> IdentityNormalizer:
    """Return the agent's normaliser. Atoms in a range that the user gave are not normalised."""
    fixed = config.head == "categorical" and config.v_min is not None
    if fixed or not config.normalize_returns:
        return IdentityNormalizer()
    return _RETURN_NORMALIZERS[config.return_normalizer]()
