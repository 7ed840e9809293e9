"""The places where a `jit` function's Python values live, and a probe for whether they matter.

A function may change a value that it names, as in `self.calls += 1`. That is harmless if the value
has no effect on the program. To find out, the function is traced again with a probe in its place.
"""

import copy
import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType
from typing import Any, NamedTuple, NoReturn

import numpy as np

UNBOUND = object()
ITEMS = object()  # Stands for the name in the address of a container's items.
Address = tuple[int, object]  # The id of a holder, and a name in it.
# The addresses that need no guard. For a container's items, the keys, or None for all of them.
Exemptions = Mapping[Address, frozenset[Hashable] | None]


class Place(NamedTuple):
    """A global, a closure cell or an attribute. `UNBOUND` is the value of a missing one."""

    address: Address
    read: Callable[[], object]
    write: Callable[[object], None]


def entry(names: MutableMapping[str, object], name: str, holder: object = None) -> Place:
    """Return the place of a global, or of an attribute if `names` is its holder's `__dict__`."""

    def write(value: object) -> None:
        if value is UNBOUND:
            del names[name]
        else:
            names[name] = value

    address = id(names if holder is None else holder), name
    return Place(address, partial(names.get, name, UNBOUND), write)


def attribute(holder: object, name: str) -> Place:
    """Return the place of an attribute that is set with `setattr`, as a slot or a class's is."""

    def write(value: object) -> None:
        if value is UNBOUND:
            delattr(holder, name)
        else:
            setattr(holder, name, value)

    if isinstance(holder, type):
        return Place((id(holder), name), partial(vars(holder).get, name, UNBOUND), write)
    return Place((id(holder), name), partial(getattr, holder, name, UNBOUND), write)


def closure_cell(cell: CellType) -> Place:
    def read() -> object:
        try:
            return cell.cell_contents
        except ValueError:
            return UNBOUND

    return Place((id(cell), None), read, attribute(cell, "cell_contents").write)


def same_value(now: object, before: object) -> bool:
    return now is before or (
        type(now) is type(before) and type(now) in (int, float) and now == before
    )


def items_of(container: Any) -> list[tuple[Any, object]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


class Snapshot:
    """The items of a list, deque, set, dict or array at one moment."""

    def __init__(self, container: Any) -> None:
        self.container = container
        is_array = isinstance(container, np.ndarray)
        self._saved: Any = copy.copy(container) if is_array else items_of(container)

    def changed(self) -> frozenset[Hashable] | None:
        """Return the keys whose items have changed, or None if the items have moved."""
        now, saved = self.container, self._saved
        if isinstance(now, np.ndarray):
            return frozenset(np.flatnonzero((now != saved) & (now == now)).tolist())
        before, after = dict(saved), dict(items_of(now))
        keys = frozenset(
            key
            for key in before.keys() | after.keys()
            if not same_value(after.get(key, UNBOUND), before.get(key, UNBOUND))
        )
        moved = isinstance(now, set) or (len(now) != len(saved) and not isinstance(now, dict))
        return None if keys and moved else keys

    def restore(self) -> None:
        if self.changed() == frozenset():
            return
        if isinstance(self.container, np.ndarray):
            self.container[...] = self._saved
            return
        self.container.clear()
        if isinstance(self.container, dict):
            for key, item in self._saved:
                self.container[key] = item
        else:
            add = (
                self.container.update if isinstance(self.container, set) else self.container.extend
            )
            add(item for _, item in self._saved)


class ProbeWasRead(BaseException):
    """Code depended on a probe's value. The user's `except Exception` must not hide that."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise ProbeWasRead


def _pass_on(probe: object, *_: object) -> object:
    return probe


class Probe:
    """An unknown value. Arithmetic on it gives an unknown value, and any other use raises."""

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _pass_on
    __truediv__ = __floordiv__ = __mod__ = __pow__ = __neg__ = _pass_on
    __bool__ = __eq__ = __hash__ = __repr__ = __getattr__ = _refuse


@contextmanager
def probing(
    places: Iterable[Place], containers: Iterable[Any], suspects: Exemptions
) -> Iterator[None]:
    """Put probes at the suspects, and restore all the places and containers afterwards."""
    values, snapshots = [(x, x.read()) for x in places], list(map(Snapshot, containers))
    try:
        for place, _ in values:
            if place.address in suspects:
                place.write(Probe())
        for container in map(operator.attrgetter("container"), snapshots):
            keys = suspects.get((id(container), ITEMS), frozenset())
            if isinstance(container, list | deque | dict):
                for key, _ in items_of(container):
                    if keys is None or key in keys:
                        container[key] = Probe()
        yield
    finally:
        for place, value in values:
            if not same_value(place.read(), value):
                with suppress(AttributeError):  # A read-only property follows what it shows.
                    place.write(value)
        for snapshot in snapshots:
            snapshot.restore()
