"""`Tensor`, and `bind`, the one function through which every operation goes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_toolkit.autodiff.context import context
from rl_toolkit.autodiff.dtypes import as_array, promote
from rl_toolkit.autodiff.methods.axes import AlongAxes, Shapes
from rl_toolkit.autodiff.methods.elementwise import Elementwise
from rl_toolkit.autodiff.methods.operators import Operators
from rl_toolkit.autodiff.tape import MultiOutputNode, Node, Pullback, type_and_pullback
from rl_toolkit.autodiff.torch_compat import attribute_error
from rl_toolkit.devices import CPU, Device, find_device
from rl_toolkit.errors import AutodiffError, DeviceError, traced_value_error
from rl_toolkit.program import elementwise as ew
from rl_toolkit.program import shaping
from rl_toolkit.program.ir import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    Params,
    Primitive,
    Shape,
    Symbol,
    Type,
)

if TYPE_CHECKING:
    from rl_toolkit.autodiff.gradients import Gradients

_NUMBERS = {bool: BOOL, int: INT64, float: FLOAT64}


def bind(
    op: Primitive, operands: Sequence[Tensor], params: Params = (), device: Device = CPU
) -> Tensor:
    """Compute or trace one primitive, and record it on the tape."""
    # Every eager operation passes here, and one loop costs less than a comprehension per list.
    types, values, tracked = [], [], []
    if operands:
        device = operands[0]._device
    for x in operands:
        if x._device is not device:
            return bind(op, _on_one_device(operands), params)
        types.append(x._type)
        values.append(x._data)
        tracked.append(x._tracked)
    type_, pullback = type_and_pullback(
        op, params, tuple(types), tuple(tracked) if context.grad_enabled else ()
    )
    if trace := context.trace:
        result = Tensor(trace.apply(op, operands, params, device), type_, device)
        result._weak = bool(operands) and all(x._weak for x in operands)
    else:
        for value in values:
            if type(value) is Symbol:
                raise traced_value_error(escaped=True)
        data = device.apply(op, values, params)
        # A view of a variable would change with it.
        changing = operands and operands[0]._mutable and device is CPU
        if changing and np.may_share_memory(data, values[0]):
            data = data.copy()
        result = Tensor(data, type_, device)
    if pullback:
        record(result, pullback, operands)
    return result


def record(result: Tensor, pullback: Pullback, operands: Sequence[Tensor]) -> None:
    """Record `result` on the tape. A tracked variable is saved by version, any other by copy."""
    parents, saved, versions = [], [], []
    for x in operands:
        parents.append((x._node or x) if x._tracked else None)
        if x._mutable and x._tracked:
            versions.append((x, x._version))  # type: ignore[attr-defined]
    for position in pullback.saves:
        x = operands[position] if position < len(operands) else result
        saved.append(x._data if x._tracked else x._snapshot())
    result._node = Node(pullback, parents, saved, versions)
    result._tracked = True
    if trace := context.trace:
        trace.note(result)


def saved_tensors(nodes: Sequence[Node], device: Device) -> list[Tensor]:
    """Return the nodes' saved values as tensors on the tape, for higher-order derivatives."""
    tensors = []
    for node in nodes:
        if isinstance(node, MultiOutputNode):
            tensors += node.kept
        elif node.pullback:
            origins, (program, saves) = [*node.parents, node], node.pullback
            for position, data, type_ in zip(saves, node.saved, program.inputs[1:], strict=True):
                origin = origins[position]
                tensors.append(
                    origin if isinstance(origin, Tensor) else Tensor(data, type_, device, origin)
                )
    return tensors


def _on_one_device(operands: Sequence[Tensor]) -> list[Tensor]:
    placed = list(map(to_default_device, operands))
    for x in placed:
        if x._device is not placed[0]._device:
            raise mixed_devices(placed[0]._device, x._device)
    return placed


def to_default_device(x: Tensor) -> Tensor:
    """Move a constant on the CPU to `context.default_device`, if that is set."""
    home = context.default_device
    if home is None or x._device is not CPU or x._mutable or x._tracked:
        return x
    moved = Tensor(x._data if context.trace else home.put(x._data), x._type, home)
    moved._weak = x._weak
    return moved


def mixed_devices(first: Device, second: Device) -> DeviceError:
    return DeviceError(
        f"One value is on '{first}' and another on '{second}'. "
        f"Move one of them, for example with `.to('{first}')`."
    )


def tensor(
    data: ArrayLike,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """Return a new tensor that holds a copy of `data`.

    Args:
        data: A number, a nested list, an array or a tensor.
        dtype: The dtype. By default Python floats become float32, and arrays keep theirs.
        requires_grad: Whether the tensor is a leaf for which gradients are computed.
        device: The device, by default the CPU or the device of `data`.
    """
    home = data.device if isinstance(data, Tensor) else CPU
    place = home if device is None else find_device(device)
    if isinstance(data, Tensor) and place is home:
        result = data.detach().astype(data.dtype if dtype is None else dtype)
    else:
        array = as_array(data, dtype)
        result = Tensor(
            array if context.trace else place.put(array), Type(array.shape, array.dtype), place
        )
    if requires_grad and result.dtype.kind != "f":
        raise TypeError(f"Only floats have gradients, not {result.dtype}. Pass dtype='float32'.")
    result._tracked = requires_grad
    return result


def host_array(x: Tensor) -> Array:
    """Return a CPU tensor's own array, or a copy for other devices.

    Writes to it are not tracked.
    """
    array: Array = x._data if x._device is CPU else np.array(x._data)
    return array


def as_tensor(value: ArrayLike, device: Device = CPU) -> Tensor:
    """Return a tensor unchanged, and convert anything else to a tensor on `device`."""
    return value if isinstance(value, Tensor) else tensor(value, device=device)


def as_weak_scalar(x: Tensor) -> Tensor:
    """Return `x` as a scalar that adopts the other operand's dtype, as a Python number does."""
    number = x.detach()
    number._weak = True
    return number


def arange(n: int, device: Device = CPU) -> Tensor:
    return bind(shaping.iota, (), (n,), device)


def full(shape: Shape, value: float, dtype: DTypeLike, device: Device = CPU) -> Tensor:
    """Return one value broadcast to `shape`. On the CPU it takes no memory."""
    return tensor(value, dtype, device=device).broadcast_to(shape)


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Tensor:
    """Return `x` where `condition` is true and `y` elsewhere, with all three broadcast."""
    device = next((v._device for v in (x, y, condition) if isinstance(v, Tensor)), CPU)
    return bind(
        ew.where, (as_tensor(condition, device).astype(BOOL), *unify_strong(x, y, device=device))
    )


def unify(*values: Any, device: Device = CPU) -> Sequence[Tensor]:
    """Convert operands to tensors of one dtype. Arrays and numbers go to the tensors' device."""
    if len(values) == 2 and isinstance(first := values[0], Tensor):  # The two commonest cases.
        dtype, second = first._type.dtype, values[1]
        if isinstance(second, Tensor):
            if second._type.dtype == dtype:
                return values
        elif type(second) in _NUMBERS and dtype.kind == "f" and not first._weak:
            return first, _adapted(second, dtype, first._device)
    device = next((x._device for x in values if isinstance(x, Tensor)), device)
    values = tuple(float(x) if isinstance(x, np.floating) else x for x in values)
    items = [x if type(x) in _NUMBERS else as_tensor(x, device) for x in values]
    strong = [x.dtype for x in items if isinstance(x, Tensor) and not x._weak]
    weak = [
        x.dtype if isinstance(x, Tensor) else _NUMBERS[type(x)]
        for x in items
        if not isinstance(x, Tensor) or x._weak
    ]
    dtype = functools.reduce(promote, strong or weak)
    for other in weak if strong else ():
        dtype = promote(dtype, other, True)
    return [_adapted(x, dtype, device) for x in items]


def unify_strong(*values: ArrayLike, device: Device = CPU) -> Sequence[Tensor]:
    """Convert operands as `unify` does, but to float32 if all of them are Python floats."""
    operands = unify(*values, device=device)
    if all(x._weak for x in operands):
        return [x.astype(FLOAT32 if x.dtype.kind == "f" else x.dtype) for x in operands]
    return operands


def _adapted(x: ArrayLike, dtype: DType, device: Device) -> Tensor:
    if isinstance(x, Tensor):
        return x if x.dtype == dtype else bind(ew.cast, (x,), (dtype,))
    number = Tensor(np.array(x, dtype), Type((), dtype), device)
    number._weak = True
    return number


class Tensor(Operators, Elementwise, AlongAxes, Shapes):
    """An immutable array on a device, which records how it was computed.

    Create one with `rl.tensor`. Method names, operators, indexing and broadcasting follow NumPy.
    The `axis` of a reduction is a number, a tuple, or None for all axes.
    """

    __slots__ = ("__weakref__", "_data", "_device", "_node", "_tracked", "_type", "_weak")
    __array_ufunc__ = None  # Makes `array + tensor` call our operator.
    __hash__ = object.__hash__
    _mutable = False
    _bind, _unify, _where = staticmethod(bind), staticmethod(unify), staticmethod(where)

    def __init__(self, data: Any, type_: Type, device: Device, node: Node | None = None) -> None:
        self._data = data
        self._type = type_
        self._device = device
        self._node = node
        self._tracked = node is not None
        self._weak = False  # Whether it stands for a Python number.

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._type.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self._type.dtype

    @property
    def device(self) -> Device:
        """The device that holds the values. It compares equal to its name, such as "cpu"."""
        return self._device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._type.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._type.size

    @property
    def requires_grad(self) -> bool:
        """Whether gradients are computed for this tensor or flow through it."""
        return self._tracked

    # Leaving the tape

    def numpy(self) -> Array:
        """Return a copy of the values as a NumPy array."""
        if isinstance(self._data, Symbol) or (self._mutable and context.trace):
            raise traced_value_error()
        return np.array(self._data, order="C")

    def item(self) -> Any:
        """Return the only element as a Python number."""
        if self.size != 1:
            raise ValueError(f"Only one element can become a Python number, not {self.shape}.")
        return self.numpy().item()

    def tolist(self) -> Any:
        """Return the values as nested lists of Python numbers."""
        return self.numpy().tolist()

    def detach(self) -> Tensor:
        """Return the current values as a tensor through which no gradient flows."""
        return Tensor(self._snapshot(), self._type, self._device)

    def to(self, device: str) -> Tensor:
        """Return the values on `device`.

        Gradients do not cross devices, so the result is a new leaf.
        """
        target = find_device(device)
        if target is self._device:
            return self
        if self._node is not None and context.grad_enabled:
            raise AutodiffError("Derivatives do not cross devices. Call `detach()` before `to`.")
        return tensor(self.numpy(), device=target, requires_grad=self._tracked)

    def backward(self, into: Gradients | None = None) -> Gradients:
        """Return this scalar's `Gradients` for every leaf, added to `into` if that is given."""
        from rl_toolkit.autodiff.derivatives import backward

        return backward(self, into)

    def _snapshot(self) -> Any:
        return self._data

    def _label(self) -> str:
        return f"the {self._type} tensor"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise attribute_error(self, name)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        name = type(self).__name__
        if isinstance(self._data, Symbol):
            return f"{name}(traced {self._type})"
        values = np.array2string(np.asarray(self._data), separator=", ", prefix=name + "(")
        device = "" if self._device is CPU else f", device='{self._device}'"
        tracked = ", requires_grad=True" if self._tracked else ""
        return f"{name}({values}, dtype={self.dtype}{device}{tracked})"

    def __reduce__(self) -> tuple[object, ...]:
        return tensor, (self.numpy(), None, self._tracked and self._node is None, self._device)

    def __getitem__(self, index: object) -> Tensor:
        from rl_toolkit.autodiff.indexing import select

        return select(self, index)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))
