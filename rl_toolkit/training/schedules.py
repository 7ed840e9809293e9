"""What a run was asked to do."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl_toolkit.autodiff.functions import maximum
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.optim import LinearSchedule, Optimizer
from rl_toolkit.optim.serialization import constant_rate, schedule_of, starting_rate, update_count
from rl_toolkit.program.ir import BOOL, FLOAT64, INT64
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.storage.archive import Document


@dataclass
class Plan:
    steps: int
    seed: int
    config: TrainConfig


class Horizon(Stateful):
    """The steps that schedules span. It stays as the run began, however that is extended."""

    def __init__(self, steps: int) -> None:
        self.steps = Variable(steps, FLOAT64)

    def state_dict(self) -> Any:
        return int(self.steps)

    def load_state_dict(self, state: Any) -> None:
        self.steps.assign(state)


_FEW = 20


class PlateauDetector(Stateful):
    """Until when episodes have had nearly all one return, and so little to teach."""

    def __init__(self, matters: bool) -> None:
        self.matters = matters
        self.blank, self.scant = Variable(0, INT64), Variable(0, INT64)
        """In whole thousands of steps: until no return had differed from the first, or few had."""
        self._begun, self._first = Variable(False, BOOL), Variable(0, FLOAT64)
        self._others = Variable(0, INT64)

    def hear(self, returns: Tensor, ended: Tensor, step: Tensor) -> None:
        """Of the episodes that have ended, lane by lane."""
        leads = ended & (ended.cumsum(0) == 1) & ~self._begun
        first = where(self._begun, self._first, where(leads, returns, 0).sum())
        differs = ended & (returns != first)
        others = self._others + differs.cumsum(0)
        repeats, thousands = ended & ~differs & ~leads, (step + 999) // 1000 * 1000
        self.scant.assign(where((repeats & (others < _FEW)).any(), thousands, self.scant))
        self.blank.assign(where((repeats & (others == 0)).any(), thousands, self.blank))
        self._begun.assign(self._begun | ended.any())
        self._first.assign(first)
        self._others.assign(others[-1])

    def state_dict(self) -> Document:
        return {
            "steps": [self.blank.item(), self.scant.item()],
            "first": self._first.item() if self._begun else None,
            "others": self._others.item(),
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if state:
            self.blank.assign(state["steps"][0])
            self.scant.assign(state["steps"][1])
            self._begun.assign(state["first"] is not None)
            self._first.assign(state["first"] or 0)
            self._others.assign(state["others"])


class EpsilonSchedule(Stateful):
    def __init__(self, config: TrainConfig, horizon: Horizon) -> None:
        self._start, self._end = config.exploration_initial_eps, config.exploration_final_eps
        self._fraction, self._horizon = config.exploration_fraction, horizon
        self.lull = PlateauDetector(config.exploration_waits)

    def at(self, step: Tensor) -> Tensor:
        decay, passed = self._fraction * self._horizon.steps, step.astype(FLOAT64)
        if self.lull.matters:  # After a first find, it goes halfway and waits again.
            passed = passed - maximum(self.lull.blank, self.lull.scant - decay / 2)
        progress = where(decay > 0, passed / decay, 1).clip(0, 1)
        return self._start * (1 - progress) + self._end * progress


_log = logging.getLogger("rl_toolkit")


def start_lr_decay(optimizer: Optimizer, final_rate: float | None, updates: int) -> None:
    """Each run decays from the full rate, wherever an earlier run's decay has got to."""
    full_rate = starting_rate(optimizer)
    if final_rate is not None:
        optimizer.lr = full_rate
        done = update_count(optimizer)
        optimizer.lr = LinearSchedule(full_rate, final_rate, max(1, updates), delay=done)
    elif run_lr_schedule(optimizer) and optimizer.lr == 0 < full_rate:
        optimizer.lr = full_rate
        _log.warning("An earlier run decayed the learning rate to 0. It is %g again.", full_rate)


def run_lr_schedule(optimizer: Optimizer) -> LinearSchedule | None:
    """The optimizer's schedule, if it is such as `start` sets."""
    schedule = schedule_of(optimizer)
    if type(schedule) is LinearSchedule and schedule.start == constant_rate(optimizer):
        return schedule
    return None


def warn_if_lr_decayed(optimizer: Optimizer) -> bool:
    """A run that was extended, or that trains a loaded agent, may hardly learn."""
    schedule = schedule_of(optimizer)
    if isinstance(schedule, LinearSchedule) and optimizer.lr == schedule.end < schedule.start:
        _log.warning(
            "The learning rate has already decayed to %g, and stays there. For a new schedule, "
            "start a run with --init-from, or set `agent.optimizer.lr`.",
            schedule.end,
        )
        return True
    return False
