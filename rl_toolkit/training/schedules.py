"""A run's length, and the schedules of epsilon and of the learning rate that span it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from rl_toolkit.autodiff.functions import maximum
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.errors import logger
from rl_toolkit.optim.optimizer import Optimizer
from rl_toolkit.optim.schedules import LinearSchedule
from rl_toolkit.optim.serialization import constant_rate, schedule_of, starting_rate, update_count
from rl_toolkit.program.ir import BOOL, FLOAT64, INT64
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.storage.archive import Document

_FEW_RETURNS = 20


@dataclass
class Plan:
    """What a run was asked to do. `steps` grows when the run is extended."""

    steps: int
    seed: int
    config: TrainConfig


class ScheduleLength(Stateful):
    """The number of steps that schedules span. It stays the same when the run is extended."""

    def __init__(self, steps: int) -> None:
        self.steps = Variable(steps, FLOAT64)

    def remaining(self, step: Tensor) -> Tensor:
        """Return the share of the schedules that is left, which falls from 1 to 0."""
        return (1 - step / self.steps).clip(min=0)

    def state_dict(self) -> Any:
        return int(self.steps)

    def load_state_dict(self, state: Any) -> None:
        self.steps.assign(state)


class PlateauDetector(Stateful):
    """Tracks for how long episodes have all had the same return, and so had nothing to teach.

    Attributes:
        all_same_until: The step, rounded up to a thousand, until which no return differed from the
            first.
        mostly_same_until: The same, until which fewer than 20 returns differed from the first.
    """

    def __init__(self) -> None:
        self.all_same_until, self.mostly_same_until = Variable(0, INT64), Variable(0, INT64)
        self._has_first, self._first = Variable(False, BOOL), Variable(0, FLOAT64)
        self._n_different = Variable(0, INT64)

    def update(self, returns: Tensor, ended: Tensor, step: Tensor) -> None:
        """Take in the `returns` of the sub-environments whose episodes have `ended`."""
        is_first = ended & (ended.cumsum(0) == 1) & ~self._has_first
        first = where(self._has_first, self._first, where(is_first, returns, 0).sum())
        differs = ended & (returns != first)
        n_different = self._n_different + differs.cumsum(0)
        repeats, rounded = ended & ~differs & ~is_first, (step + 999) // 1000 * 1000
        for until, limit in (self.mostly_same_until, _FEW_RETURNS), (self.all_same_until, 1):
            until.assign(where((repeats & (n_different < limit)).any(), rounded, until))
        self._has_first.assign(self._has_first | ended.any())
        self._first.assign(first)
        self._n_different.assign(n_different[-1])

    def state_dict(self) -> Document:
        return {
            "steps": [self.all_same_until.item(), self.mostly_same_until.item()],
            "first": self._first.item() if self._has_first else None,
            "others": self._n_different.item(),
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if state:
            self.all_same_until.assign(state["steps"][0])
            self.mostly_same_until.assign(state["steps"][1])
            self._has_first.assign(state["first"] is not None)
            self._first.assign(state["first"] or 0)
            self._n_different.assign(state["others"])


class EpsilonSchedule(Stateful):
    """Decays epsilon linearly. If it `waits`, the decay is delayed while returns do not vary.

    A `stochastic` policy scales its noise itself, so it gets standard normal noise.
    """

    def __init__(self, config: TrainConfig, length: ScheduleLength, stochastic: bool) -> None:
        final = (
            config.action_noise if config.final_action_noise is None else config.final_action_noise
        )
        self._noise = (1.0, 1.0) if stochastic else (config.action_noise, final)
        self._start, self._end = config.exploration_initial_eps, config.exploration_final_eps
        self._fraction, self._length = config.exploration_fraction, length
        self.waits, self.plateau = config.exploration_waits, PlateauDetector()

    def at(self, step: Tensor) -> Tensor:
        decay, passed = self._fraction * self._length.steps, step.astype(FLOAT64)
        if self.waits:  # After the first different return, epsilon decays halfway and waits again.
            plateau = self.plateau
            passed = passed - maximum(plateau.all_same_until, plateau.mostly_same_until - decay / 2)
        progress = where(decay > 0, passed / decay, 1).clip(0, 1)
        return self._start * (1 - progress) + self._end * progress

    def noise_at(self, step: Tensor) -> Tensor:
        """Return the standard deviation of the noise on continuous actions."""
        (first, final), progress = self._noise, (step / self._length.steps).clip(max=1)
        return first + (final - first) * progress


def start_lr_decay(optimizer: Optimizer, final_rate: float | None, updates: int) -> None:
    """Decay the learning rate over `updates`, from its full value even if it has decayed before."""
    full_rate = starting_rate(optimizer)
    if final_rate is not None:
        optimizer.lr = full_rate
        delay = update_count(optimizer)
        optimizer.lr = LinearSchedule(full_rate, final_rate, max(1, updates), delay)
    elif run_lr_schedule(optimizer) and optimizer.lr == 0 < full_rate:
        optimizer.lr = full_rate
        logger.warning("An earlier run decayed the learning rate to 0. It is %g again.", full_rate)


def run_lr_schedule(optimizer: Optimizer) -> LinearSchedule | None:
    """Return the optimizer's schedule if it looks like one from `start_lr_decay`."""
    schedule = schedule_of(optimizer)
    is_ours = type(schedule) is LinearSchedule and schedule.start == constant_rate(optimizer)
    return cast(LinearSchedule, schedule) if is_ours else None


def warn_if_lr_decayed(optimizer: Optimizer) -> bool:
    """Warn, and return True, if the schedule is over. An extended run may then hardly learn."""
    schedule = schedule_of(optimizer)
    if isinstance(schedule, LinearSchedule) and optimizer.lr == schedule.end < schedule.start:
        logger.warning(
            "The learning rate has already decayed to %g, and stays there. For a new schedule, "
            "start a run with --init-from, or set `agent.optimizer.lr`.",
            schedule.end,
        )
        return True
    return False
