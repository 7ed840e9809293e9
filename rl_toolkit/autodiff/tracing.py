"""Records tensor code as a pure program from (arguments, state) to (new state, results)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rl_toolkit.autodiff import tape
from rl_toolkit.autodiff.tensor import Tensor, mixed_devices
from rl_toolkit.devices import CPU, Device
from rl_toolkit.devices.base import Task
from rl_toolkit.errors import TraceError, traced_value_error
from rl_toolkit.program import shaping
from rl_toolkit.program.ir import Array, Builder, Params, Primitive, Symbol, Type

if TYPE_CHECKING:
    from rl_toolkit.autodiff.variable import Variable


class Retrace(BaseException):
    """Raised to restart a trace, because an optimizer has just created its state."""


class Trace:
    def __init__(self, parent: Trace | None = None) -> None:
        self.builder = Builder()
        self.arguments: list[Symbol] = []
        self.held: dict[Tensor, Symbol] = {}  # Variables and constants, as the call finds them.
        self.written: dict[Tensor, Symbol] = {}
        self.versions: dict[Variable, int] = {}  # The written variables' earlier versions.
        self.touched: dict[int, object] = {}  # The modules and optimizers that ran.
        self.reached: set[Tensor] = set()  # The leaves that derivatives went back to.
        self.whole = False  # Whether a derivative was for all leaves, as in `backward`.
        self.outside = False  # Whether a derivative passed through an earlier tape.
        self._parent, self._first_serial = parent, tape.next_serial()

    def differentiates(
        self, nodes: Sequence[tape.Node], leaves: Sequence[Tensor], whole: bool
    ) -> None:
        self.reached.update(leaves)
        self.whole |= whole
        self.outside |= any(node.serial < self._first_serial for node in nodes)

    def argument(self, type_: Type, device: Device) -> Tensor:
        self.arguments.append(self.builder.input(type_))
        return Tensor(self.arguments[-1], type_, device)

    def read(self, x: Tensor) -> Symbol:
        data = x._data
        if isinstance(data, Symbol):
            if data.builder is self.builder:
                return data
            if self._parent is None:
                raise traced_value_error(escaped=True)
        elif not x._mutable and not x.shape:
            return self.builder.constant(np.asarray(data), x.dtype)
        if x not in self.held:
            self.held[x] = self.builder.input(x._type)
        return self.written.get(x) or self.held[x]

    def owns(self, x: Tensor) -> bool:
        return isinstance(x._data, Symbol) and x._data.builder is self.builder

    def snapshot(self, variable: Variable) -> Symbol:
        return self.read(variable)

    def note(self, result: Tensor) -> None:
        """Observe a result that was just recorded on the tape. Loop bodies override this."""

    def write(self, variable: Variable, value: Tensor) -> None:
        if self._parent is not None:
            raise TraceError("The `backward` function of a `custom_vjp` cannot change state.")
        self._write(variable, value)

    def _write(self, variable: Variable, value: Tensor) -> None:
        self.read(variable)
        self.versions.setdefault(variable, variable._version)
        self.written[variable] = self.read(value)

    def undo_versions(self) -> None:
        """Restore the variables' versions. Tracing changes no value, so outer tapes stay valid."""
        for variable, version in self.versions.items():
            variable._version = version

    def apply(
        self, op: Primitive, operands: Sequence[Tensor], params: Params, device: Device
    ) -> Array | Symbol:
        """Record a primitive, or compute it now if all its operands are constants."""
        known = all(not x._mutable and not isinstance(x._data, Symbol) for x in operands)
        if known and operands and op is not shaping.broadcast:
            return np.asarray(CPU.apply(op, [np.asarray(x._data) for x in operands], params))
        return self.builder.record(op, [self.read(x) for x in operands], params)

    def finish(self, results: Sequence[Tensor]) -> tuple[Task, list[Tensor]]:
        """Return the traced task, and the variables and constants that it reads and writes."""
        outputs = [*self.written.values(), *(self.read(x) for x in results)]
        others = [x for x in self.held if x not in self.written]
        required = [*self.arguments, *(self.held[x] for x in self.written)]
        program, used = self.builder.finish(outputs, required, [self.held[x] for x in others])
        cells = [*self.written, *(others[i] for i in used)]
        return Task(program, len(self.arguments), len(self.written)), cells


def common_device(tensors: Sequence[Tensor]) -> Device:
    for x in tensors:
        if x.device is not tensors[0].device:
            raise mixed_devices(tensors[0].device, x.device)
    return tensors[0].device if tensors else CPU
