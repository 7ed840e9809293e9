"""`jit`: trace a function once per structure, and run it as native code."""

from __future__ import annotations

import copy
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.calls import (
    Call,
    DataArgument,
    Traced,
    as_eager,
    describe_argument,
    trace_call,
)
from rl_toolkit.autodiff.context import context, scope
from rl_toolkit.autodiff.dependencies import Dependencies
from rl_toolkit.autodiff.places import (
    ITEMS,
    UNBOUND,
    Address,
    Exemptions,
    ProbeWasRead,
    Snapshot,
    probing,
    same_value,
)
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.tracing import Retrace
from rl_toolkit.autodiff.trees import Tree, TreeDef
from rl_toolkit.autodiff.variable import Structure, Variable
from rl_toolkit.devices import Device
from rl_toolkit.errors import TraceError, logger
from rl_toolkit.program.cache import Cache

_DATA = (int, float, np.generic, np.ndarray, Tensor, list, dict)
_MAX_OWNERS = 4096
_MANY_RETRACES = 30
_MAX_UNSTABLE_TRACES = 3
_ATTRIBUTE_SET = (
    "A module or optimizer had an attribute set inside a `jit` function, which would happen on the "
    "first call only. Keep changing values in a Variable and `assign` them, set modes before the "
    "call, or run with jit=False."
)
_KEEPS_CHANGING = (
    "This `jit` function changes a Python value that it also reads, which compiled code cannot do. "
    "Keep that value in a Variable and `assign` it, or run with jit=False."
)
_MANY_COMPILES = (
    "`%s` has been compiled %d times, because a value that it reads keeps changing. Keep that "
    "value in a Variable, and `assign` it."
)


class Jit:
    """A function that is traced and compiled on its first call. `jit` describes the rules."""

    def __init__(self, function: Callable[..., Tree], threads: int = 1) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._threads = threads
        self._traces: Cache[Traced] = Cache(64)
        self._calls: Cache[Cache[list[Call]]] = Cache(_MAX_OWNERS)
        self._exempt: Exemptions = {}  # Those of the latest trace, for other calls to try.
        self._said_eager = False

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        if context.trace or context.uncompiled:
            return self._function(*args, **kwargs)
        call, leaves, described = self._find(args, kwargs)
        if call.traced.reach.needs_eager(leaves, call.dependencies.variables):
            return self._eagerly(call.traced.device, args, kwargs)
        return call(
            [x for x, kind in zip(leaves, described, strict=True) if type(kind) is DataArgument]
        )

    def _eagerly(self, device: Device, args: Tree, kwargs: Tree) -> Tree:
        if not self._said_eager:
            self._said_eager = True
            logger.warning(
                "`%s` runs uncompiled, since it differentiates through a tensor that it gets "
                "twice, or that was computed outside it. Compute that inside, or pass it detached.",
                self._name(),
            )
        args, kwargs = trees.map_leaves(lambda x: as_eager(x, device), (args, kwargs))
        with scope(uncompiled=True):
            return self._function(*args, **kwargs)

    def _name(self) -> str:
        return str(getattr(self, "__qualname__", type(self._function).__name__))

    def call_for(self, *args: Tree, **kwargs: Tree) -> Call:
        """Return this thread's compiled call for arguments like these, without running it."""
        return self._find(args, kwargs)[0]

    def _find(self, args: Tree, kwargs: Tree) -> tuple[Call, list[object], tuple[Hashable, ...]]:
        leaves: list[object] = []
        treedef = trees.flatten((args, kwargs), leaves)
        described = tuple([describe_argument(leaf) for leaf in leaves])
        objects = [x for x, kind in zip(leaves, described, strict=True) if type(kind) is int]
        owners = tuple([id(x) for x in objects if isinstance(x, Stateful | Variable)])
        key = treedef, described, context.grad_enabled, context.mode, threading.get_ident()
        calls = self._calls.get(owners, lambda: Cache(64))
        slot = calls.get(key, list)
        if not slot or not slot[0].current():
            epoch = Structure.epoch
            call = self._bind(slot[0] if slot else None, treedef, leaves, described)
            # Forget the call with its objects: it holds their state, and its keys hold their ids.
            call.watchers = [
                _watch(x, self._calls, owners) if id(x) in owners else _watch(x, calls, key)
                for x in objects
            ]
            call.epoch = epoch
            slot[:] = [call]
        return slot[0], leaves, described

    def _bind(
        self,
        old: Call | None,
        treedef: TreeDef,
        leaves: Sequence[object],
        described: Sequence[object],
    ) -> Call:
        """Return `old` if it is still valid, else a call from a cached trace or a new one."""
        static = [
            x for x, kind in zip(leaves, described, strict=True) if type(kind) is not DataArgument
        ]
        roots = [*static, self._function, *_unreached(old)]
        data = tuple(kind if type(kind) is DataArgument else None for kind in described)
        signature = treedef, data, context.grad_enabled, context.mode
        # A key records what was exempt, so it finds only a trace that was shown to allow that.
        earlier = old.dependencies.exempt if old else {}
        for exempt in [*filter(None, (earlier, self._exempt)), {}]:
            found = Dependencies(roots, exempt)
            if old and old.fits(found):
                old.dependencies = found
                return old
            if shared := self._traces.find((signature, *found.key)):
                return Call(shared, found, self._threads)
        trace = functools.partial(trace_call, self._function, treedef, leaves)
        snapshots = [Snapshot(container) for container, _ in found.containers.values()]
        try:
            traced = trace(found)
        except Retrace:
            return self._bind(old, treedef, leaves, described)
        after = Dependencies(roots, {})
        if any(after.structure.get(key, was) != was for key, was in found.structure.items()):
            raise TraceError(_ATTRIBUTE_SET)
        if not all(guard() for guard in found.strict):
            return self._single_use_call(old, traced, found)

        def unused(suspects: Exemptions) -> bool:
            return _has_no_effect(suspects, after, trace, traced.rebased(found, after))

        changed = _changed_by_trace(found, after, snapshots)
        if changed and not unused(changed):
            return self._single_use_call(old, traced, found)
        # The trace was needless, as when `self.step` moves and the code has `optimizer.step`.
        if old and old.traced.equals(old.dependencies, traced, found):
            wider = _changed_between(old.dependencies, found) | changed
            changed = wider if wider != changed and unused(wider) else changed
        self._exempt = changed
        settled = Dependencies(roots, changed) if changed else after
        traced = traced.rebased(found, settled)
        if traced.serves_clones() and not _unreached(old):
            self._traces.get((signature, *settled.key), lambda: traced)
        return self._lasting_call(old, traced, settled, roots)

    def _single_use_call(self, old: Call | None, traced: Traced, found: Dependencies) -> Call:
        """Bind a trace that changed a value that it reads, so that it is valid only once."""
        call = Call(traced._replace(unreached=_unreached(old)), found, self._threads)
        call.unstable_traces = old.unstable_traces + 1 if old else 1
        if call.unstable_traces >= _MAX_UNSTABLE_TRACES:
            raise TraceError(_KEEPS_CHANGING)
        return call

    def _lasting_call(
        self, old: Call | None, traced: Traced, found: Dependencies, roots: list[object]
    ) -> Call:
        """Bind a stable trace, and warn if the function keeps being traced again."""
        if traced.unreached:
            extended = Dependencies([*roots, *traced.unreached], found.exempt)
            traced, found = traced.rebased(found, extended), extended
        traced = traced._replace(unreached=_unreached(old) + traced.unreached)
        call = Call(traced, found, self._threads)
        call.retraces = old.retraces + 1 if old else 0
        if call.retraces == _MANY_RETRACES:
            logger.warning(_MANY_COMPILES, self._name(), _MANY_RETRACES)
        return call

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Tree]:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, object]) -> Jit:
        function = copy.deepcopy(self._function, memo)
        return self if function is self._function else Jit(function, self._threads)

    def __reduce__(self) -> str | tuple[object, ...]:
        """Pickle a decorated function by its name, as Python pickles plain functions."""
        name: str = self._name()
        with suppress(LookupError, AttributeError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return Jit, (self._function, self._threads)


def _changed_by_trace(
    before: Dependencies, after: Dependencies, snapshots: list[Snapshot]
) -> dict[Address, frozenset[Hashable] | None]:
    places = [x for x, (place, was) in before.places.items() if not same_value(place.read(), was)]
    places += [x for x in after.places if x not in before.places and x[0] in before.seen]
    items = {(id(x.container), ITEMS): x.changed() for x in snapshots}
    return dict.fromkeys(places) | {x: keys for x, keys in items.items() if keys != frozenset()}


def _changed_between(
    old: Dependencies, new: Dependencies
) -> dict[Address, frozenset[Hashable] | None]:
    """Return the places whose data has changed since the last call, or was exempt in it."""

    def changed(address: Address, value: object) -> bool:
        _, was = old.places.get(address, (None, UNBOUND))
        rewritten = id(value) in old.containers and not old.containers[id(value)][1]()
        return address in old.exempt or rewritten or not same_value(value, was)

    return {
        x: None
        for x, (_, now) in new.places.items()
        if type(now) is not bool and isinstance(now, _DATA) and changed(x, now)
    }


def _has_no_effect(
    suspects: Exemptions,
    found: Dependencies,
    trace: Callable[[Dependencies], Traced],
    traced: Traced,
) -> bool:
    """Return whether the function gives the same trace with probes in place of the suspects."""
    places = [place for place, _ in found.places.values()]
    containers = [container for container, _ in found.containers.values()]
    try:
        with probing(places, containers, suspects):
            return traced.equals(found, trace(found), found)
    except (ProbeWasRead, Exception):  # The function ran well without the probes.
        return False


def _unreached(call: Call | None) -> list[object]:
    return call.traced.unreached if call else []


def _watch(value: object, cache: Cache[Any], key: Hashable) -> object:
    try:
        return weakref.ref(value, functools.partial(_forget, weakref.ref(cache), key))
    except TypeError:
        return value


def _forget(calls: Callable[[], Cache[Any] | None], key: Hashable, _: object) -> None:
    if cache := calls():
        cache.discard(key)


def jit(function: Callable[..., Tree], *, threads: int = 1) -> Callable[..., Tree]:
    """Return a compiled version of a tensor function.

    Tensors, arrays and floats among the arguments are data. Modules, optimizers and variables are
    read at each call, whether they are arguments or names that the function uses. If any other
    value that the function reads changes, it is traced again.

    Args:
        function: The function to compile. It may run forward passes, `backward` and
            `optimizer.step`.
        threads: How many threads share the largest matrix products. Results do not depend on it.
    """
    if not isinstance(threads, int) or not 1 <= threads <= 256:
        raise ValueError(f"`threads` must be a whole number from 1 to 256, not {threads!r}.")
    return Jit(function, threads)
