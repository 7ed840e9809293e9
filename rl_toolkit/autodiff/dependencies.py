"""Finds what a `jit` function depends on, and builds guards that notice when it changes."""

from __future__ import annotations

import argparse
import functools
import operator
import random
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from rl_toolkit.autodiff.bytecode import is_library, is_ours, names_in, package_of
from rl_toolkit.autodiff.places import (
    ITEMS,
    Address,
    Exemptions,
    Place,
    attribute,
    closure_cell,
    entry,
    items_of,
    same_value,
)
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices import Device
from rl_toolkit.program.ir import Array

Guard = Callable[[], bool]


def same_reading(read: Callable[[], object], value: object) -> Guard:
    return lambda: (now := read()) is value or same_value(now, value)


def same_size(container: Collection[object]) -> Guard:
    size = len(container)
    return lambda: len(container) == size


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
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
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
        exempt: What the result was shown not to depend on, and so gets no guard.

    Attributes:
        key: A description of all else that the call reads. Equal keys can share a trace.
        variables: The variables that were found, in a reproducible order.
        structure: The attributes of each module and optimizer, to notice if a trace sets one.
        guards: Functions that return False once something that was read has changed.
        generators: The random generators of NumPy and Python that were found.
        places: Each global, closure cell and attribute that was found, with its value.
        containers: The containers outside modules, with the guards of their items, by id.
        strict: The guards of modules and of what they own, which a trace may never break.
    """

    def __init__(self, roots: Iterable[object], exempt: Exemptions) -> None:
        self.exempt = exempt
        self.key: list[object] = []
        self.variables: list[Variable] = []
        self.structure: dict[int, list[tuple[str, object]]] = {}
        self.seen: dict[int, int] = {}
        self.guards: list[Guard] = []
        self.places: dict[Address, tuple[Place, object]] = {}
        self.containers: dict[int, tuple[object, Guard]] = {}
        self.strict: list[Guard] = []
        self.generators: list[object] = []
        search = _Search(self)
        for root in roots:
            search.visit(root, owned=True)
        search.follow_attributes()


class _Search:
    def __init__(self, found: Dependencies) -> None:
        self._found, self._key = found, found.key
        self._met: list[object] = []  # Kept alive, so that no id is used twice.
        self._holders: list[object] = []
        self._names = dict.fromkeys(_HOOKS)
        self._reflects = False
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
            if hasattr(value, "__dict__"):  # A subclass has attributes and methods too.
                self._holders.append(value)
                self._visit_class(type(value), owned)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._visit_array(value, owned)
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
        elif isinstance(value, _GENERATORS):
            self._found.generators.append(value)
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
                    self._follow(attribute(base, name))

    def _visit_function(self, function: FunctionType, owned: bool) -> None:
        code, names = function.__code__, function.__globals__
        # A decorator's wrapper may be anyone's, and holds the user's function in a cell.
        for cell in function.__closure__ or ():
            self._follow(closure_cell(cell))
        if "__wrapped__" in vars(function):
            self.visit(vars(function)["__wrapped__"], owned)
        if not self._is_user_code(names.get("__name__"), owned):
            return
        used = names_in(code)
        self._names |= dict.fromkeys(used.attributes)
        self._reflects |= used.reflects
        self._holders.append(function)
        self.visit((function.__defaults__, *(function.__kwdefaults__ or {}).values()))
        for name in used.globals:
            if name in names and not self._is_library_module(names[name]):
                self._follow(entry(names, name))

    def _is_library_module(self, value: object) -> bool:
        return isinstance(value, ModuleType) and not self._is_user_code(value.__name__, owned=False)

    def _follow(self, place: Place) -> None:
        read, value = place.read, place.read()
        self._found.places[place.address] = place, value
        if place.address in self._found.exempt:
            self._key.append((ITEMS, kind := _kind(value)))
            self._found.guards.append(lambda: _kind(read()) is kind)
        else:
            self._found.guards.append(same_reading(read, value))
            self.visit(value)

    def _visit_array(self, array: Array, owned: bool) -> None:
        skipped = self._found.exempt.get((id(array), ITEMS))
        positions = [x for x in range(array.size) if x in skipped] if skipped else []

        def digest() -> object:
            return array_digest(np.delete(array, positions) if positions else array)

        self._key.append((before := digest(), skipped))
        self._guard_contents(array, lambda: digest() == before, owned)

    def _visit_container(self, container: Any, owned: bool) -> None:
        pairs = items_of(container)
        skipped = self._found.exempt.get((id(container), ITEMS), frozenset())
        if skipped is None or (len(pairs) > _MAX_ITEMS and not owned):
            self._key.append(ITEMS)
            self._visit_state_in(container, pairs[:_MAX_ITEMS])
            return
        self._key.append((type(container), skipped, *(name for name, _ in pairs)))
        if skipped:
            pairs = [(name, item) for name, item in pairs if name not in skipped]
            self._found.guards.append(same_size(container))
        guard = same_places(container, pairs) if skipped else same_items(container)
        self._guard_contents(container, guard, owned)
        for _, item in pairs:
            self.visit(item, owned)

    def _guard_contents(self, container: object, guard: Guard, owned: bool) -> None:
        self._found.guards.append(guard)
        if owned:
            self._found.strict.append(guard)
        else:
            self._found.containers[id(container)] = container, guard

    def _visit_state_in(self, container: object, pairs: Iterable[tuple[object, object]]) -> None:
        held = [(place, item) for place, item in pairs if _leads_to_state(item)]
        if held and not isinstance(container, set):
            self._guard_contents(container, same_places(container, held), owned=True)
            self.visit(tuple(item for _, item in held))

    def follow_attributes(self) -> None:
        """Follow the attributes that the code names, repeating until no new code is found."""
        followed: set[tuple[int, str]] = set()
        extent = None
        while extent != (extent := (len(followed), len(self._holders), len(self._names))):
            for i, holder in enumerate(list(self._holders)):
                unnamed = vars(holder) if self._reflects and self._is_users_object(holder) else ()
                for name in [*self._names, *unnamed]:
                    if (i, name) not in followed and (place := _place_of(holder, name)):
                        followed.add((i, name))
                        self._key.append((i, name))
                        self._follow(place)
        if len(self._names) > len(_HOOKS):  # The user's code may ask for a missing attribute.
            holders = filter(self._is_users_object, self._holders)
            self._found.guards += [same_size(vars(x)) for x in holders]

    def _is_users_object(self, holder: object) -> bool:
        if isinstance(holder, type | ModuleType | FunctionType) or not hasattr(holder, "__dict__"):
            return False
        namespace = isinstance(holder, SimpleNamespace | argparse.Namespace)
        return namespace or self._is_user_code(type(holder).__module__, owned=False)


def _place_of(holder: object, name: str) -> Place | None:
    """Return the place of an attribute that can be read without running user code, or None."""
    own = getattr(holder, "__dict__", {})
    if name in own:
        return attribute(holder, name) if isinstance(holder, type) else entry(own, name, holder)
    if isinstance(holder, type | ModuleType | FunctionType) or name.startswith("__"):
        return None
    kind = next((x for x in type(holder).__mro__ if name in vars(x)), None)
    if kind is None:
        return None
    member = vars(kind)[name]
    ours = isinstance(member, property) and is_ours(package_of(kind.__module__))
    if ours or isinstance(member, MemberDescriptorType):  # As `trainer.step`, or a slot.
        place = attribute(holder, name)
        return place if same_value(place.read(), place.read()) else None
    # An instance may shadow its class's value later.
    return None if callable(member) else entry(own, name, holder)


def _kind(value: object) -> object:
    """Return what `is` and `type` can tell of a value, which a probe cannot notice."""
    return value if isinstance(value, bool | Enum) else type(value)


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
