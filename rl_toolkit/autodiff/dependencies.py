"""Finds what a `jit` function depends on, and builds guards that notice when it changes."""

from __future__ import annotations

import functools
import operator
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from rl_toolkit.autodiff.bytecode import AttributeRead, is_library, is_ours, package_of, reads_of
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices import Device
from rl_toolkit.program.ir import Array

Guard = Callable[[], bool]
UNBOUND = object()


def contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def same_reading(read: Callable[[], object], value: object) -> Guard:
    return lambda: (now := read()) is value or (_is_number(now, value) and now == value)


def _is_number(now: object, value: object) -> bool:
    return type(now) is type(value) and type(now) in (int, float)


def entry(names: Mapping[str, object], name: str) -> Callable[[], object]:
    return partial(names.get, name, UNBOUND)


def _flat(container: Collection[object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def same_items(container: Collection[object]) -> Guard:
    size, items = len(container), _flat(container)
    return lambda: len(container) == size and all(map(operator.is_, _flat(container), items))


def same_places(container: Any, pairs: list[tuple[object, object]]) -> Guard:
    def holds() -> bool:
        try:
            return all(container[place] is value for place, value in pairs)
        except LookupError:
            return False

    return holds


def array_digest(array: Array) -> tuple[object, ...]:
    """Return an array's shape, dtype and two checksums, since one might miss a change."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return array.shape, array.dtype, zlib.crc32(data), zlib.adler32(data)


_PLAIN = (type(None), bool, int, float, str, bytes, Device, Enum, np.generic)
_CONTAINERS = (list, dict, set, deque)
_MAX_ITEMS = 1000
_HOOKS = ("forward", "change", "slots")  # Methods that the toolkit calls by itself.
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


class IdentityKey:
    """A key that compares by identity, and holds its object weakly where Python allows that."""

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
        # Two objects may have had one id in turn, and keys must not become equal once both die.
        held = self.get()
        return self is other or (isinstance(other, IdentityKey) and held is other.get() is not None)


class Dependencies:
    """Everything that a call of a `jit` function can reach.

    For a plain object, class or Python module, only two kinds of attribute count: those whose names
    appear in the user's code, and those that hold state.

    Args:
        roots: The function and its arguments, where the search starts.
        mutated: The ids of containers that the function changes, and so must not depend on.
        this: The root that a method receives as `self`, or None.

    Attributes:
        key: A description of all else that the call reads. Equal keys can share a trace.
        variables: The variables that were found, in a reproducible order.
        structure: The attributes of each module and optimizer, to notice if a trace sets one.
        guards: Functions that return False once something that was read has changed.
        containers: The containers that the function may turn out to append to, with their guards.
    """

    def __init__(self, roots: Iterable[object], mutated: Container[int], this: object) -> None:
        self.key: list[object] = []
        self.variables: list[Variable] = []
        self.structure: dict[int, list[tuple[str, object]]] = {}
        self.seen: dict[int, int] = {}
        self.guards: list[Guard] = []
        self.containers: list[tuple[object, Guard]] = []
        search = _Search(self, mutated, this)
        for root in roots:
            search.visit(root, owned=True)
        search.follow_attributes()


class _Search:
    def __init__(self, found: Dependencies, mutated: Container[int], this: object) -> None:
        self._found, self._key, self._mutated = found, found.key, mutated
        self._met: list[object] = []  # Kept alive, so that no id is used twice.
        self._holders: list[object] = []
        self._names = dict.fromkeys(map(AttributeRead, _HOOKS))
        self._passes_self = False
        self._selves = {id(this)}  # Objects that code has so far known only as `self`.
        self._classes: set[tuple[type, bool]] = set()
        self._homes: set[str] = set()  # Installed packages that arguments come from.

    def visit(self, value: object, owned: bool = False) -> None:
        """Record `value`. It is `owned` if it is an argument or belongs to a module."""
        if isinstance(value, _PLAIN):
            exact = repr(value) if isinstance(value, float | np.generic) else value
            self._key.append((type(value), exact))
        elif isinstance(value, tuple) or _is_frozen(value):
            items = value if isinstance(value, tuple) else tuple(vars(value).values())
            self._key.append((type(value), len(items)))
            for item in items:
                self.visit(item, owned)
            self._visit_class(type(value), owned)
        elif parts := _parts(value):
            self.visit(parts[0], owned)
            self.visit(parts[1:])
        elif id(value) in self._found.seen:
            self._key.append(self._found.seen[id(value)])
        else:
            self._meet(value)
            self._visit_object(value, owned)

    def _meet(self, value: object) -> None:
        self._found.seen[id(value)] = len(self._met)
        self._met.append(value)

    def _visit_object(self, value: object, owned: bool) -> None:
        if isinstance(value, Variable):
            self._key.append((type(value), value._type, value.device, value.requires_grad))
            self._found.variables.append(value)
        elif isinstance(value, Stateful):
            members = value._members()
            self._key.append((type(value), *(name for name, _ in members)))
            self._found.structure[id(value)] = [(name, _mark(x)) for name, x in members]
            for _, member in members:
                self.visit(member, owned=True)
            self._visit_class(type(value), owned=True)
        elif isinstance(value, _CONTAINERS):
            self._visit_container(value, owned)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            if id(value) not in self._mutated:
                self._key.append(digest := array_digest(value))
                self._guard_contents(value, lambda: array_digest(value) == digest, owned)
        else:
            self._key.append(IdentityKey(value))
            self._visit_insides(value, owned)

    def _visit_insides(self, value: object, owned: bool) -> None:
        if isinstance(value, FunctionType):
            self._visit_function(value, owned)
        elif isinstance(value, type):
            self._visit_class(value, owned, named=True)
        elif isinstance(value, ModuleType):
            if self._is_user_code(value.__name__, owned=False):
                self._holders.append(value)
        elif not isinstance(value, Tensor):
            self._holders.append(value)
            self._visit_class(type(value), owned)
            members = getattr(value, "__dict__", {})
            self._visit_state_in(members, members.items())
            if "__wrapped__" in members:  # As by `jit`, or by a cache.
                self.visit(members["__wrapped__"], owned)

    def _is_user_code(self, module: object, owned: bool) -> bool:
        """Return whether a module's code is searched. Libraries are assumed not to change."""
        if is_ours(package := package_of(module)) or package in ("builtins", "numpy"):
            return hasattr(sys.modules.get(str(module)), "__followed__")
        if owned:
            self._homes.add(package)
        return package in self._homes or not is_library(package)

    def _visit_class(self, kind: type, owned: bool, named: bool = False) -> None:
        """Search a class's special methods, which run without appearing by name in any code."""
        if (kind, named) in self._classes:
            return
        self._classes.add((kind, named))
        for base in (x for x in kind.__mro__ if self._is_user_code(x.__module__, owned)):
            self._holders.append(base)
            for name, member in list(vars(base).items()):
                special = name.startswith("__") and (named or name not in _CONSTRUCTORS)
                if special and isinstance(member, FunctionType):
                    self._follow(entry(vars(base), name), owned=False)

    def _visit_function(self, function: FunctionType, owned: bool) -> None:
        code, names = function.__code__, function.__globals__
        reads, cells = reads_of(code), function.__closure__ or ()
        # A decorator's wrapper may be anyone's, and holds the user's function in a cell.
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if name in reads.cells:
                self._follow(functools.partial(contents, cell), owned=False)
        if "__wrapped__" in vars(function):
            self.visit(vars(function)["__wrapped__"], owned)
        if not self._is_user_code(names.get("__name__"), owned):
            return
        self._names |= dict.fromkeys(reads.attributes)
        self._passes_self |= reads.passes_self
        self._holders.append(function)
        self.visit((function.__defaults__, *(function.__kwdefaults__ or {}).values()))
        for name in reads.globals:
            if name in names and not self._is_library_module(names[name]):
                self._follow(entry(names, name), owned=False)

    def _is_library_module(self, value: object) -> bool:
        return isinstance(value, ModuleType) and not self._is_user_code(value.__name__, owned=False)

    def _follow(self, read: Callable[[], object], owned: bool) -> None:
        value = read()
        self._selves.discard(id(value))
        self._found.guards.append(same_reading(read, value))
        self.visit(value, owned)

    def _visit_container(self, container: Any, owned: bool) -> None:
        pairs = list(container.items() if isinstance(container, dict) else enumerate(container))
        if id(container) in self._mutated or (len(pairs) > _MAX_ITEMS and not owned):
            self._visit_state_in(container, pairs[:_MAX_ITEMS])
            return
        self._key.append((type(container), *(name for name, _ in pairs)))
        self._guard_contents(container, same_items(container), owned)
        for _, item in pairs:
            self.visit(item, owned)

    def _guard_contents(self, container: object, guard: Guard, owned: bool) -> None:
        self._found.guards.append(guard)
        if not owned:
            self._found.containers.append((container, guard))

    def _visit_state_in(self, container: object, pairs: Iterable[tuple[object, object]]) -> None:
        held = [(place, item) for place, item in pairs if _leads_to_state(item)]
        if held and not isinstance(container, set):
            self._found.guards.append(same_places(container, held))
            self.visit(tuple(item for _, item in held))

    def follow_attributes(self) -> None:
        """Follow the attributes that the code names, repeating until no new code is found."""
        followed: set[tuple[int, str]] = set()
        extent = None
        while extent != (extent := (len(followed), len(self._holders), len(self._names))):
            for i, holder in enumerate(list(self._holders)):
                only_self = id(holder) in self._selves and not self._passes_self
                for name, called, of_self in list(self._names):
                    if (i, name) in followed or (only_self and not of_self):
                        continue
                    read = _reader(holder, name)
                    if read and not (called and isinstance(read(), _PLAIN)):
                        followed.add((i, name))
                        self._key.append((i, name))
                        self._follow(read, owned=False)


def _reader(holder: object, name: str) -> Callable[[], object] | None:
    """Return a function that reads an attribute of `holder` without running user code, or None."""
    own: Mapping[str, object] = getattr(holder, "__dict__", {})
    if name in own:
        return entry(own, name)
    if isinstance(holder, type | ModuleType | FunctionType) or name.startswith("__"):
        return None
    kind = next((x for x in type(holder).__mro__ if name in vars(x)), None)
    if kind is None:
        return None
    member = vars(kind)[name]
    ours = isinstance(member, property) and is_ours(package_of(kind.__module__))
    if ours or isinstance(member, MemberDescriptorType):  # As `trainer.step`, or a slot.
        read = functools.partial(getattr, holder, name, UNBOUND)
        return read if same_reading(read, read())() else None
    return None if callable(member) else entry(own, name)  # An instance may shadow it later.


def _mark(member: object) -> object:
    return repr(member) if isinstance(member, _PLAIN) else id(member)


def _is_frozen(value: object) -> bool:
    frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return frozen and hasattr(value, "__dict__")


def _parts(value: object) -> tuple[object, ...]:
    """Return what a bound method, partial or property wraps.

    Such wrappers have no fixed identity.
    """
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    return (value.fget,) if isinstance(value, property) else ()


def _leads_to_state(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(next(iter(items), None), Stateful | Variable)
    return isinstance(value, Stateful | Variable)
