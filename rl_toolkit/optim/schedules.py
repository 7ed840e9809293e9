"""Schedules give a learning rate for a number of updates, which may be a tensor."""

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
    """The updates before it sets out from `start`."""

    def __post_init__(self) -> None:
        if not (0 <= self.start < math.inf and 0 <= self.end < math.inf and self.steps > 0):
            raise InputError(f"{self} needs rates from 0 up, and a positive number of steps.")

    def __call__(self, step: Any) -> Any:
        if not isinstance(step, Tensor):
            return self(tensor(step, "float64")).item()
        return self._at(((step - self.delay) / self.steps).clip(0, 1))

    @abstractmethod
    def _at(self, progress: Tensor) -> Tensor: ...


class LinearSchedule(_Schedule):
    """A straight line from `start` to `end` over `steps` updates, and `end` from then on.

    It sets out after `delay` updates. Call it with a count of updates, or set it as an optimizer's
    `lr`.
    """

    def _at(self, progress: Tensor) -> Tensor:
        return self.start * (1 - progress) + self.end * progress


class CosineSchedule(_Schedule):
    """Half a cosine from `start` to `end` over `steps` updates, and `end` from then on.

    It sets out after `delay` updates. Call it with a count of updates, or set it as an optimizer's
    `lr`.
    """

    def _at(self, progress: Tensor) -> Tensor:
        return self.end + (self.start - self.end) * (1 + (math.pi * progress).cos()) / 2


class ExponentialSchedule(_Schedule):
    """A constant ratio from `start` to `end` over `steps` updates, and `end` from then on.

    It sets out after `delay` updates. Call it with a count of updates, or set it as an optimizer's
    `lr`.
    """

    def _at(self, progress: Tensor) -> Tensor:
        return self.start ** (1 - progress) * self.end**progress
