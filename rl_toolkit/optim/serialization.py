"""Reads an optimizer's private state for the layers above, and saves its settings as plain data."""

from collections.abc import Callable

from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.nn.module import Module
from rl_toolkit.optim.adam import Adam, AdamW, RAdam
from rl_toolkit.optim.optimizer import Optimizer
from rl_toolkit.optim.rules import SGD, Adagrad, RMSprop
from rl_toolkit.optim.schedules import CosineSchedule, ExponentialSchedule, LinearSchedule
from rl_toolkit.storage.archive import Document

_OPTIMIZERS = {x.__name__: x for x in (SGD, Adagrad, Adam, AdamW, RAdam, RMSprop)}
_SCHEDULES = {x.__name__: x for x in (CosineSchedule, ExponentialSchedule, LinearSchedule)}


def init_state(optimizer: Optimizer, model: Module) -> None:
    """Create the optimizer's state for a model now, instead of at its first step."""
    optimizer._init_state(model)


def update_count(optimizer: Optimizer) -> int:
    return int(optimizer._count.item())


def schedule_of(optimizer: Optimizer) -> Callable[[Tensor], Tensor | float] | None:
    return optimizer._schedule


def constant_rate(optimizer: Optimizer) -> float:
    """Return the last number that `lr` was set to, even if a schedule has since replaced it."""
    return float(optimizer._rate.item())


def starting_rate(optimizer: Optimizer) -> float:
    """Return the learning rate before any decay."""
    schedule = optimizer._schedule
    return constant_rate(optimizer) if schedule is None else float(schedule(tensor(0, "float64")))


def _described_schedule(schedule: object) -> Document:
    if type(schedule) in _SCHEDULES.values():
        return {"kind": type(schedule).__name__, "settings": dict(vars(schedule))}
    return {"kind": None, "settings": {}}


def describe_optimizer(optimizer: Optimizer) -> Document:
    """Return an optimizer's settings as plain data. A user's own class has the kind None."""
    ours = type(optimizer) in _OPTIMIZERS.values()
    return {
        "kind": type(optimizer).__name__ if ours else None,
        "settings": optimizer._settings() if ours else {},
        "schedule": optimizer._schedule and _described_schedule(optimizer._schedule),
        "lr": optimizer.lr,
    }


def rebuild_optimizer(described: Document) -> Optimizer:
    """Return a new built-in optimizer. `restore_optimizer` brings back its schedule."""
    return _OPTIMIZERS[described["kind"]](**described["settings"])


def restore_optimizer(optimizer: Optimizer, described: Document) -> None:
    """Restore the schedule and the plain settings, which a callback may have changed."""
    schedule = described["schedule"]
    if schedule is None:
        optimizer._schedule = None
    elif schedule["kind"]:
        optimizer._schedule = _SCHEDULES[schedule["kind"]](**schedule["settings"])
    for name in optimizer._settings().keys() & described["settings"].keys():
        value = described["settings"][name]
        setattr(optimizer, name, tuple(value) if isinstance(value, list) else value)
