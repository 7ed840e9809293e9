"""`Variable`, the one kind of mutable state."""

from __future__ import annotations

from numpy.typing import ArrayLike, DTypeLike

from rl_toolkit.aliases import released_names
from rl_toolkit.autodiff.context import context
from rl_toolkit.autodiff.dtypes import as_array
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, mixed_devices, to_default_device
from rl_toolkit.devices import CPU, Device, find_device
from rl_toolkit.devices.base import aligned_zeros
from rl_toolkit.errors import TraceError
from rl_toolkit.program.ir import Array, DType, Shape, Type


class Structure:
    """A global token that is replaced whenever a module's attributes or devices change.

    While `epoch` is the same object, a compiled call need not search its arguments again.
    """

    epoch = object()

    @staticmethod
    def changed() -> None:
        Structure.epoch = object()


class Variable(Tensor):
    """A tensor whose values can be replaced. As an attribute of a module, it is a buffer.

    Args:
        data: The initial values, which are copied.
        dtype: The dtype. By default Python floats become float32, and arrays keep theirs.
        device: The device, by default the CPU or the device of `data`.
    """

    __slots__ = ("_name", "_version")
    _mutable = True
    _versioned = False

    def __init__(
        self, data: ArrayLike, dtype: DTypeLike | None = None, device: str | None = None
    ) -> None:
        if context.trace:
            raise TraceError(
                "State cannot be created inside a `jit` function, which is traced only once. "
                "Create it before the call, or run with jit=False."
            )
        array = as_array(data, dtype)
        home = data.device if isinstance(data, Tensor) else CPU
        super().__init__(None, Type(array.shape, array.dtype), home)
        self._name: str | None = None
        self._version = 0
        self._place(array, home if device is None else find_device(device))

    def _place(self, array: Array, device: Device) -> None:
        if device is CPU:
            self._data = aligned_zeros(array.shape, array.dtype)
            self._data[...] = array
        else:
            self._data = device.put(array)
        self._device, self._type = device, Type(array.shape, array.dtype)

    def _move(self, device: Device, dtype: DType | None = None) -> None:
        dtype = self.dtype if dtype is None else dtype
        if device is not self._device or dtype != self.dtype:
            self._place(self.numpy().astype(dtype), device)
            self._version += 1
            Structure.changed()

    def assign(self, value: ArrayLike) -> None:
        """Replace the values with `value`, which must have the same shape.

        The dtype and device stay.
        """
        if not isinstance(value, Tensor):
            value = as_tensor(as_array(value, self.dtype), self._device)
        if (value := to_default_device(value)).device is not self._device:
            raise mixed_devices(self._device, value.device)
        if value.shape != self.shape:
            raise ValueError(f"{self._label()} has shape {self.shape}, but got {value.shape}.")
        value = value.detach().astype(self.dtype)
        if trace := context.trace:
            trace.write(self, value)
        elif self._device is CPU:
            self._data[...] = value._data
        else:
            self._data = self._device.put(value._data)
        self._version += 1

    def _snapshot(self) -> object:
        if trace := context.trace:
            return trace.snapshot(self)
        return self._data.copy() if self._device is CPU else self._data

    def _label(self) -> str:
        kind = type(self).__name__.lower()
        return f"{kind} '{self._name}'" if self._name else f"the {self._type} {kind}"

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuilt, (type(self), self.numpy(), self._device, self._tracked, self._name)


def version_of(variable: Variable) -> int:
    """Return a counter that increases with every `assign`."""
    return variable._version


def lazy_zeros(shape: Shape, dtype: DType) -> Variable:
    """Return a CPU variable of zeros, which takes up memory only as it is written."""
    variable = Variable(0, dtype)
    variable._data, variable._type = aligned_zeros(shape, dtype), Type(shape, dtype)
    return variable


def _rebuilt(kind: type[Variable], array: Array, device: str, tracked: bool, name: str) -> Variable:
    variable = kind.__new__(kind)
    Variable.__init__(variable, array, device=device)
    variable._tracked, variable._name = tracked, name
    return variable


__getattr__ = released_names(__name__)
