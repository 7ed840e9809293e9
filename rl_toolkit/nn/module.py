"""`Module` and `Parameter`."""

from __future__ import annotations

import textwrap
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_toolkit.autodiff.context import context, scope
from rl_toolkit.autodiff.dtypes import as_dtype
from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.autodiff.variable import Structure, Variable
from rl_toolkit.devices import CPU, Device, find_device


class Parameter(Variable):
    """A variable that an optimizer trains.

    Args:
        data: The initial float values, which are copied.
        dtype: The float dtype. By default Python floats become float32, and arrays keep theirs.
        requires_grad: Whether the parameter is trained. False freezes it.
    """

    __slots__ = ()
    _versioned = True

    def __init__(
        self, data: ArrayLike, dtype: DTypeLike | None = None, requires_grad: bool = True
    ) -> None:
        super().__init__(data, dtype)
        if self.dtype.kind != "f":
            raise TypeError(f"A Parameter holds floats, not {self.dtype}. Pass dtype='float32'.")
        self._tracked = requires_grad

    @property
    def requires_grad(self) -> bool:
        """Whether the parameter is trained. Set it to freeze or unfreeze the parameter."""
        return self._tracked

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._tracked = bool(value)
        Structure.changed()


class Module(Stateful):
    """The base class of networks and layers.

    A subclass defines `forward`, and holds its parameters, buffers (`Variable`s) and submodules as
    attributes.
    """

    _training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the module's output. Call the module itself instead, which also accepts arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define `forward` to be called.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace := context.trace:
            trace.touched[id(self)] = self
        if np.ndarray in map(type, args):
            args = tuple(
                tensor(x, device=self.device) if type(x) is np.ndarray else x for x in args
            )
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        # Error messages call a variable by its path in the outermost module that holds it.
        if isinstance(value, Variable):
            value._name = name
        elif isinstance(value, Module | list | tuple | dict):
            for path, variable in self._variables().items():
                variable._name = path

    @property
    def training(self) -> bool:
        """Whether the module is in train mode.

        It is False while an agent acts or computes targets.
        """
        return self._training and context.mode is None

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = bool(mode)

    @property
    def device(self) -> Device:
        """The device of the module's first variable, or the CPU if it has none."""
        return next((x.device for _, x in self._walk() if isinstance(x, Variable)), CPU)

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Return every parameter with its path, including frozen ones."""
        return [(path, x) for path, x in self._walk() if isinstance(x, Parameter)]

    def parameters(self) -> list[Parameter]:
        """Return every parameter, including frozen ones."""
        return [parameter for _, parameter in self.named_parameters()]

    def modules(self) -> list[Module]:
        """Return this module and every module nested in it, once each."""
        return [x for _, x in self._walk() if isinstance(x, Module)]

    def train(self, mode: bool = True) -> Self:
        """Switch to train mode, or to eval mode if `mode` is False. Return this module."""
        for module in Module.modules(self):  # A subclass may have an attribute of that name.
            if module._training != mode:
                module._training = bool(mode)
        return self

    def eval(self) -> Self:
        """Turn off dropout, weight noise and batch statistics. Return this module."""
        return self.train(False)

    def freeze(self, frozen: bool = True) -> Self:
        """Stop training the parameters, or resume if `frozen` is False. Return this module."""
        for parameter in self.parameters():
            parameter.requires_grad = not frozen
        return self

    def to(self, device: str | None = None, dtype: DTypeLike | None = None) -> Self:
        """Move all state to `device`, or convert its floats to `dtype`, in place.

        Return this module.
        """
        target = None if device is None else find_device(device)
        floats = None if dtype is None else as_dtype(dtype)
        if floats is not None and floats.kind != "f":
            raise TypeError(f"A module computes in float32 or float64, not {floats}.")
        for variable in self._variables().values():
            variable._move(
                target or variable.device, floats if variable.dtype.kind == "f" else None
            )
        return self

    def alloc_grads(self) -> Gradients:
        """Return zero `Gradients` that accumulate for this module's trainable parameters only."""
        return self.zero_grads(Gradients())

    def zero_grads(self, grads: Gradients) -> Gradients:
        """Reset `grads` to zeros for the trainable parameters, drop its other entries, and return
        it.
        """
        grads._reset(x for x in self.parameters() if x.requires_grad)
        return grads

    def __repr__(self) -> str:
        settings, children = [], []
        for name, value in self._members():
            if isinstance(value, Module):
                children.append(f"({name}): {value!r}")
            elif isinstance(value, list | tuple | dict) and value:
                pairs = value.items() if isinstance(value, dict) else enumerate(value)
                nested = [f"({name}.{key}): {x!r}" for key, x in pairs if isinstance(x, Module)]
                children += nested
                if isinstance(value, tuple) and not nested:
                    settings.append(f"{name}={value}")
            elif isinstance(value, int | float | str) and not name.startswith("_"):
                settings.append(f"{name}={value!r}")
        inside = "\n" + textwrap.indent("\n".join(children), "  ") + "\n" if children else ""
        return f"{type(self).__name__}({', '.join(settings)}{inside})"


def positive_size(name: str, value: object) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"`{name}` must be a positive whole number, not {value!r}.")
    return int(value)


class Mode(Enum):
    EVAL = "as if in eval mode"
    NOISY = "the same, but noisy layers keep their noise"


def inference(mode: Mode = Mode.EVAL) -> AbstractContextManager[None]:
    """Run modules in `mode` inside the block, and record no derivatives."""
    return scope(mode=mode, grad_enabled=False)


def differentiable_inference() -> AbstractContextManager[None]:
    """Run modules in eval mode inside the block, but record derivatives."""
    return scope(mode=Mode.EVAL, grad_enabled=True)
