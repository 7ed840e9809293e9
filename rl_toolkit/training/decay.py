"""The learning rate's decay over a run."""

import logging

from rl_toolkit.optim import LinearSchedule, Optimizer
from rl_toolkit.optim.serialization import constant_rate, schedule_of, starting_rate, update_count

_log = logging.getLogger("rl_toolkit")


def start(optimizer: Optimizer, final_rate: float | None, updates: int) -> None:
    """Each run decays from the full rate, wherever an earlier run's decay has got to."""
    full_rate = starting_rate(optimizer)
    if final_rate is not None:
        optimizer.lr = full_rate
        done = update_count(optimizer)
        optimizer.lr = LinearSchedule(full_rate, final_rate, max(1, updates), delay=done)
    elif of_a_run(optimizer) and optimizer.lr == 0 < full_rate:
        optimizer.lr = full_rate
        _log.warning("An earlier run decayed the learning rate to 0. It is %g again.", full_rate)


def of_a_run(optimizer: Optimizer) -> LinearSchedule | None:
    """The optimizer's schedule, if it is such as `start` sets."""
    schedule = schedule_of(optimizer)
    if type(schedule) is LinearSchedule and schedule.start == constant_rate(optimizer):
        return schedule
    return None


def warn_if_over(optimizer: Optimizer) -> bool:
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
