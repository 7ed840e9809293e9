"""Finds the state that a compiled call depends on, and sums up everything else in a key.

Two calls with equal keys can share a trace, with their variables bound by position. That is why a
clone never compiles again.
"""

from __future__ import annotations

import dis
import functools
import weakref
from collections.abc import Callable, Iterator
from enum import Enum
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices import Device

_PLAIN = (type(None), bool, int, float, str, bytes, Device, Enum)
_UNBOUND = object()
_OBJECT_DEPTH = 2


class Identity:
    """Compares by identity, and keeps its object alive only where Python has no weak reference."""

    __slots__ = ("_id", "get")

    def __init__(self, value: object) -> None:
        self._id = id(value)
        try:
            self.get: Callable[[], object] = weakref.ref(value)
        except TypeError:
            self.get = lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._id == other._id and self.get() is other.get()


class Dependencies:
    """The variables that `visit` has reached, in order, and a key for all else that it met."""

    def __init__(self) -> None:
        self.key: list[object] = []
        self.variables: list[Variable] = []
        self.seen: dict[int, int] = {}
        self.guards: list[Callable[[], bool]] = []
        """Each tells whether something that changes unannounced, such as a list, is as it was."""

    def visit(self, value: object, owned: bool = True, depth: int = 0) -> None:
        """`owned` values belong to a module or are arguments, and count whatever their type.

        In other objects only state counts: a log that a function appends to must not retrace it.
        """
        if isinstance(value, _PLAIN):
            self.key.append((type(value), repr(value) if isinstance(value, float) else value))
        elif isinstance(value, tuple) or _is_frozen(value):
            items = value if isinstance(value, tuple) else tuple(vars(value).values())
            self.key.append((type(value), len(items)))
            for item in items:
                self.visit(item, owned, depth)
        elif isinstance(value, MethodType | functools.partial):
            self.visit(_parts(value), False, depth)
        elif id(value) in self.seen:
            self.key.append(self.seen[id(value)])
        else:
            self.seen[id(value)] = len(self.seen)
            self._visit_object(value, owned, depth)

    def _visit_object(self, value: object, owned: bool, depth: int) -> None:
        if isinstance(value, Variable):
            self.key.append((type(value), value._type, value.device, value.requires_grad))
            self.variables.append(value)
        elif isinstance(value, Stateful):
            members = value._members()
            self.key.append((type(value), *(name for name, _ in members)))
            for _, member in members:
                self.visit(member)
        elif isinstance(value, list | dict):
            self._visit_container(value, owned, depth)
        elif isinstance(value, FunctionType):
            self.key.append(Identity(value))
            if not (value.__module__ or "").startswith(("rl_toolkit.", "numpy")):
                self._visit_names(value, depth)
        else:
            self.key.append(Identity(value))
            opaque = isinstance(value, type | ModuleType | Tensor) or depth >= _OBJECT_DEPTH
            if not opaque and hasattr(value, "__dict__"):
                self._visit_container(vars(value), False, depth + 1)

    def _visit_container(self, container: Any, owned: bool, depth: int) -> None:
        pairs = list(container.items() if isinstance(container, dict) else enumerate(container))
        if owned or (pairs and all(isinstance(item, Stateful | Variable) for _, item in pairs)):
            self.key.append((type(container), *(name for name, _ in pairs)))
            self.guards.append(functools.partial(_holds, container, len(pairs), pairs))
        else:
            pairs = [(name, item) for name, item in pairs if _leads_to_state(item)]
            if pairs:
                self.guards.append(functools.partial(_holds, container, None, pairs))
        for _, item in pairs:
            self.visit(item, owned, depth)

    def _visit_names(self, function: FunctionType, depth: int) -> None:
        """Follow the globals and closure cells that a function reads and does not assign."""
        code, names = function.__code__, function.__globals__
        loaded, stored = _names(code)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        readers: list[Callable[[], object]] = [
            *(functools.partial(_contents, cell) for name, cell in cells if name not in stored),
            *(
                functools.partial(names.get, n, _UNBOUND)
                for n in loaded
                if n in names and n not in stored
            ),
        ]
        for read in readers:
            value = read()
            self.guards.append(functools.partial(_reads, read, value))
            called = value if isinstance(value, FunctionType) else None
            if called and called.__globals__ is not names and not called.__closure__:
                self.key.append(Identity(value))
            else:
                self.visit(value, False, depth)


def _is_frozen(value: object) -> bool:
    frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return frozen and hasattr(value, "__dict__")


def _parts(value: MethodType | functools.partial[object]) -> tuple[object, ...]:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    return value.func, value.args, tuple(value.keywords.items())


def _leads_to_state(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(next(iter(items), None), Stateful | Variable)
    return isinstance(value, Stateful | Variable)


def _holds(container: Any, length: int | None, pairs: list[tuple[object, object]]) -> bool:
    try:
        return length in (None, len(container)) and all(container[k] is v for k, v in pairs)
    except LookupError:
        return False


def _reads(read: Callable[[], object], value: object) -> bool:
    return read() is value


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[list[str], set[str]]:
    """The globals that code reads, and the outer names that it assigns, nested code included."""
    instructions = list(_instructions(code))
    loaded = [x.argval for x in instructions if x.opname == "LOAD_GLOBAL"]
    stored = {x.argval for x in instructions if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    return list(dict.fromkeys(loaded)), stored


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
