"""Learning-rate schedules. Call one with a number of updates, or set it as an optimizer's `lr`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.errors import InputError


@dataclass(frozen=True)
class _Schedule(ABC):
    start: float
    end: float
    steps: int
    delay: int = 0

    def __post_init__(self) -> None:
        if not (0 <= self.start < math.inf and 0 <= self.end < math.inf and self.steps > 0):
            raise InputError(
                f"{self} needs learning rates from 0 up, and a positive number of steps."
            )

    def __call__(self, step: Any) -> Any:
        if not isinstance(step, Tensor):
            return self(tensor(step, "float64")).item()
        return self._at(((step - self.delay) / self.steps).clip(0, 1))

    @abstractmethod
    def _at(self, progress: Tensor) -> Tensor: ...


class LinearSchedule(_Schedule):
    """A learning rate that changes linearly. Call it with an update count, or pass it as `lr`.

    Args:
        start: The first learning rate.
        end: The last learning rate, which then stays.
        steps: The number of updates from `start` to `end`.
        delay: The number of updates before the change begins.
    """

    def _at(self, progress: Tensor) -> Tensor:
        return self.start * (1 - progress) + self.end * progress


class CosineSchedule(_Schedule):
    """A learning rate that follows half a cosine. Call it with an update count, or pass it as `lr`.

    Args:
        start: The first learning rate.
        end: The last learning rate, which then stays.
        steps: The number of updates from `start` to `end`.
        delay: The number of updates before the change begins.
    """

    def _at(self, progress: Tensor) -> Tensor:
        return self.end + (self.start - self.end) * (1 + (math.pi * progress).cos()) / 2


class ExponentialSchedule(_Schedule):
    """A learning rate that changes by a constant ratio. Call it with a count, or pass it as `lr`.

    Args:
        start: The first learning rate.
        end: The last learning rate, which then stays.
        steps: The number of updates from `start` to `end`.
        delay: The number of updates before the change begins.
    """

    def _at(self, progress: Tensor) -> Tensor:
        return self.start ** (1 - progress) * self.end**progress
