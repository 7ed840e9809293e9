"""The units that an agent learns returns in, and converting between those and the environment's."""

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.autodiff.functions import maximum
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.nn import Module
from rl_toolkit.program.ir import FLOAT64

_MEMORY = 1000  # Updates.
_FARTHEST = 5  # No recent target is more units than this from the origin.
_FINEST = 0.01  # The least unit, as a share of the origin, for when all targets are alike.


class Units(Module):
    """The environment's own."""

    def follow(self, targets: Tensor) -> None:
        """Hear a batch's targets, in the environment's units."""

    def to_learned(self, returns: Tensor) -> Tensor:
        return returns

    def to_environment(self, values: Tensor) -> Tensor:
        return values

    def scaled(self, difference: Tensor) -> Tensor:
        """A difference of learned values, as one of returns."""
        return difference

    def to_bootstrap(self, values: Tensor) -> Tensor:
        """Learned values as returns that a target may rest on."""
        return values


class FollowingUnits(Units):
    """The origin is the mean of recent targets, and the unit their spread.

    After van Hasselt et al., "Learning values across many orders of magnitude", 2016. No layer is
    rewritten when the units move, so any model will do; a target network keeps the units that it
    learned in. No constant here has a unit.
    """

    def __init__(self) -> None:
        self.count, self.mean, self.var, self.farthest = (Variable(0, FLOAT64) for _ in range(4))

    def follow(self, targets: Tensor) -> None:
        if not self.training:
            return
        targets = targets.astype(FLOAT64)
        share, shift = 1 / (self.count + 1).clip(max=_MEMORY), targets.mean() - self.mean
        self.var.assign((1 - share) * (self.var + share * shift**2) + share * targets.var())
        self.mean.assign(self.mean + share * shift)
        self.farthest.assign(maximum((1 - share) * self.farthest, abs(targets - self.mean).max()))
        self.count.assign(self.count + 1)

    def _size(self) -> Tensor:
        """0 until there has been a reward."""
        spread = maximum(self.var.sqrt(), self.farthest / _FARTHEST)
        return maximum(spread, _FINEST * abs(self.mean))

    def _unit(self) -> Tensor:
        size = self._size()
        return where(size > 0, size, 1)

    def to_learned(self, returns: Tensor) -> Tensor:
        return (returns - self.mean.astype(returns.dtype)) / self._unit().astype(returns.dtype)

    def to_environment(self, values: Tensor) -> Tensor:
        return self.mean.astype(values.dtype) + self._unit().astype(values.dtype) * values

    def scaled(self, difference: Tensor) -> Tensor:
        return self._size().astype(difference.dtype) * difference

    def to_bootstrap(self, values: Tensor) -> Tensor:
        """Before any reward, outputs have no unit and count as 0, lest they set the first one."""
        return self.mean.astype(values.dtype) + self.scaled(values)


def units_for(config: DQNConfig) -> Units:
    """Atoms in a range that the user gave are in the environment's units."""
    fixed = config.head == "categorical" and config.v_min is not None
    return FollowingUnits() if config.normalize_returns and not fixed else Units()
