"""The base class of optimizers, which keep their state by parameter path."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.autodiff.context import context, no_grad, scope
from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.stateful import Stateful, match_state
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, mixed_devices
from rl_toolkit.autodiff.tracing import Retrace
from rl_toolkit.autodiff.variable import Structure, Variable
from rl_toolkit.errors import GradientNotFoundError, InputError, short_repr
from rl_toolkit.nn.module import Module, Parameter
from rl_toolkit.program.ir import FLOAT64, INT64

Rate = float | Callable[[Tensor], Tensor | float]
Slots = dict[str, Variable]


def _refusing_parameters(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def checked(self: Optimizer, *args: object, **kwargs: object) -> None:
        given = args[0] if args else kwargs.get("params")
        if isinstance(given, list) and given and isinstance(given[0], Parameter):
            raise InputError(
                f"An optimizer holds no parameters. Write `{type(self).__name__}(lr=...)`, and "
                "then `optimizer.step(model, loss.backward())`."
            )
        construct(self, *args, **kwargs)

    return checked


class Optimizer(Stateful, ABC):
    """The base class of optimizers. It holds no parameters, so it fits a model and any clone.

    A subclass names the arrays that it keeps per parameter in `slots`, and defines `change`.

    Args:
        lr: The learning rate, as a number or a function of the number of updates.
        weight_decay: A coefficient that the subclass's rule may use.
    """

    def __init__(self, lr: Rate, weight_decay: float = 0.0) -> None:
        self.weight_decay = in_range("weight_decay", weight_decay)
        self._schedule: Callable[[Tensor], Tensor | float] | None = None
        self._rate = Variable(0, FLOAT64)
        self._count = Variable(0, INT64)
        self._state: dict[str, Slots] = {}
        self.lr = lr

    def __init_subclass__(cls) -> None:
        if construct := vars(cls).get("__init__"):
            cls.__init__ = _refusing_parameters(construct)  # type: ignore[method-assign]

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the arrays in each parameter's `state`, which start as zeros."""
        return ()

    @abstractmethod
    def change(
        self, parameter: Tensor, gradient: Tensor, state: Slots, lr: Tensor, step: Tensor
    ) -> Tensor:
        """Update the state of one parameter, and return the amount to subtract from it.

        Args:
            parameter: The parameter's current value.
            gradient: The gradient, of the same shape.
            state: The variables that `slots` names, which this method assigns.
            lr: The learning rate, as a float64 scalar.
            step: The number of this parameter's update, counted from 1, as a float64 scalar.
        """

    @property
    def lr(self) -> Any:
        """The learning rate of the next update. Set it to a number or to a schedule."""
        rate = self._current_rate()
        return rate if context.trace else rate.item()

    @lr.setter
    def lr(self, rate: Rate) -> None:
        if not callable(rate):
            self._rate.assign(rate if isinstance(rate, Tensor) else in_range("lr", rate))
        self._schedule = rate if callable(rate) else None

    def _current_rate(self) -> Tensor:
        if self._schedule is None:
            return self._rate
        rate = self._schedule(self._count.astype(FLOAT64))
        return as_tensor(
            rate if isinstance(rate, Tensor) else np.float64(rate), self._rate.device
        ).astype(FLOAT64)

    def step(self, model: Module, grads: Gradients, allow_missing: bool = False) -> None:
        """Update the trainable parameters of a model. After an error, none has changed.

        Args:
            model: The module whose parameters are updated in place.
            grads: The gradients, as `loss.backward()` returns them.
            allow_missing: Whether a parameter without a gradient is skipped instead of raising.
        """
        if not isinstance(model, Module) or not isinstance(grads, Gradients):
            raise TypeError("`step` takes a model and its gradients: step(model, loss.backward()).")
        trainable = {path: x for path, x in model.named_parameters() if x.requires_grad}
        _check_complete(trainable, grads, allow_missing)
        updates = [(path, x, grads[x]) for path, x in trainable.items() if x in grads]
        self._init_state(model)
        if trace := context.trace:
            trace.touched |= {id(self): self, id(model): model}
        with no_grad():
            lr = self._current_rate()
            steps = {path: self._count + 1 - self._state[path]["skipped"] for path in trainable}
            changes = [
                (x, self.change(x, g, self._state[path], lr, steps[path].astype(FLOAT64)))
                for path, x, g in updates
            ]
            for parameter, change in changes:
                parameter.assign(parameter - change)
            stepped = {path for path, _, _ in updates}
            for path, state in self._state.items():
                if path not in stepped:
                    state["skipped"].assign(state["skipped"] + 1)
            self._count.assign(self._count + 1)

    def _init_state(self, model: Module) -> None:
        """Check that the state fits the model, and create whatever is missing."""
        parameters = dict(model.named_parameters())
        for path, x in parameters.items():
            if self._state and x.device is not self._rate.device:
                raise mixed_devices(x.device, self._rate.device)
            for name, held in self._state.get(path, {}).items():
                if name != "skipped" and held._type != x._type:
                    raise InputError(
                        f"The optimizer's state for '{path}' is {held._type}, but the parameter is "
                        f"{x._type}. It was made for another model; use a new optimizer."
                    )
        new = {
            path: x
            for path, x in parameters.items()
            if {"skipped", *self.slots} - set(self._state.get(path, ()))
        }
        if not new:
            return
        with scope(trace=None):
            self.to(model.device)
            for path, x in new.items():
                state = {"skipped": Variable(self._count)}
                state |= {
                    name: Variable(np.zeros(x.shape, x.dtype), device=x.device)
                    for name in self.slots
                }
                self._state[path] = state | self._state.get(path, {})
        Structure.changed()
        if context.trace:
            raise Retrace

    def _members(self) -> list[tuple[str, object]]:
        # Listed flat, the state needs no guard in a compiled call: `_init_state` announces changes.
        members = [member for member in super()._members() if member[0] != "_state"]
        return members + [
            (f"state.{path}.{name}", held)
            for path, state in self._state.items()
            for name, held in state.items()
        ]

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Load `state`, as `state_dict` returns it. This also works before the first step."""
        loaded = self._for_state(state)
        pairs = match_state(loaded._variables(), state, type(self).__name__)
        for variable, array in pairs:
            variable.assign(array)
        vars(self).update(vars(loaded))
        Structure.changed()

    def _for_state(self, state: Mapping[str, ArrayLike]) -> Optimizer:
        """Return this optimizer or, before its first step, a copy with room for `state`."""
        if self._state:
            return self
        roomy = self.clone()
        for key, value in state.items():
            path, _, name = key.removeprefix("state.").rpartition(".")
            if key.startswith("state.") and name in ("skipped", *self.slots):
                held = roomy._state.setdefault(
                    path, dict.fromkeys(("skipped", *self.slots), roomy._count)
                )
                held[name] = Variable(value, device=self._rate.device)
        for path, held in roomy._state.items():
            if missing := [name for name, x in held.items() if x is roomy._count]:
                raise InputError(
                    f"This state is not {type(self).__name__}'s: '{path}' lacks {missing}."
                )
        return roomy

    def _settings(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        settings = {"lr": self._schedule or self.lr, **self._settings()}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"

    def _decayed(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return gradient + self.weight_decay * parameter if self.weight_decay else gradient


def _check_complete(trainable: dict[str, Parameter], grads: Gradients, allow_missing: bool) -> None:
    missing = {path: x for path, x in trainable.items() if x not in grads}
    if not missing:
        return
    twins = {(x._name, x._type) for x in grads if isinstance(x, Parameter)}
    if len(missing) == len(trainable) and twins & {(x._name, x._type) for x in missing.values()}:
        raise GradientNotFoundError(
            "These gradients belong to a clone of this model, or to another like it: a clone has "
            "parameters of its own. Compute the loss with the model that you step."
        )
    if not allow_missing:
        raise GradientNotFoundError(
            f"These trainable parameters have no gradient: {', '.join(missing)}. The loss does "
            "not depend on them. Freeze them, or pass allow_missing=True."
        )


def in_range(name: str, value: object, below: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | np.number)
        or not 0 <= value < below
    ):
        limit = "" if below == math.inf else f" and below {below}"
        raise InputError(f"`{name}` must be a number from 0 up{limit}, not {short_repr(value)}.")
    return float(value)
