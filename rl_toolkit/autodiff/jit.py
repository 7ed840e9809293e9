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
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tracing import Retrace
from rl_toolkit.autodiff.trees import Tree, TreeDef
from rl_toolkit.autodiff.variable import Structure, Variable
from rl_toolkit.devices import Device
from rl_toolkit.errors import TraceError, logger
from rl_toolkit.program.cache import Cache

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
        self._mutated: Cache[object] = Cache(256)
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
        search = self._dependency_search(old, leaves, described)
        found = search()
        if old and old.fits(found):
            old.dependencies = found
            return old
        data = tuple(kind if type(kind) is DataArgument else None for kind in described)
        signature = treedef, data, context.grad_enabled, context.mode
        if shared := self._traces.find((signature, *found.key)):
            return Call(shared, found, self._threads)
        try:
            traced = trace_call(self._function, treedef, leaves, found)
        except Retrace:
            return self._bind(old, treedef, leaves, described)
        settled = self._settle(found, search)
        if settled is None:
            return self._single_use_call(old, traced, found)
        traced = traced.rebased(found, settled)
        if traced.serves_clones() and not _unreached(old):
            self._traces.get((signature, *settled.key), lambda: traced)
        if traced.unreached:
            traced = traced.rebased(settled, settled := search(*traced.unreached))
        return self._lasting_call(old, traced, settled)

    def _dependency_search(
        self, old: Call | None, leaves: Sequence[object], described: Sequence[object]
    ) -> Callable[..., Dependencies]:
        """Return a function that searches the call's dependencies, from further roots if given."""
        static = [
            x for x, kind in zip(leaves, described, strict=True) if type(kind) is not DataArgument
        ]
        roots = [*static, self._function, *_unreached(old)]
        code = getattr(self._function, "__code__", None)
        this = leaves[0] if leaves and code and code.co_varnames[:1] == ("self",) else None
        return lambda *more: Dependencies([*roots, *more], self._mutated, this)

    def _single_use_call(self, old: Call | None, traced: Traced, found: Dependencies) -> Call:
        """Bind a trace that changed a value that it reads, so that it is valid only once."""
        call = Call(traced._replace(unreached=_unreached(old)), found, self._threads)
        call.unstable_traces = old.unstable_traces + 1 if old else 1
        if call.unstable_traces >= _MAX_UNSTABLE_TRACES:
            raise TraceError(_KEEPS_CHANGING)
        return call

    def _lasting_call(self, old: Call | None, traced: Traced, found: Dependencies) -> Call:
        """Bind a stable trace, and warn if the function keeps being traced again."""
        traced = traced._replace(unreached=_unreached(old) + traced.unreached)
        call = Call(traced, found, self._threads)
        call.retraces = old.retraces + 1 if old else 0
        if call.retraces == _MANY_RETRACES:
            logger.warning(_MANY_COMPILES, self._name(), _MANY_RETRACES)
        return call

    def _settle(
        self, before: Dependencies, search: Callable[[], Dependencies]
    ) -> Dependencies | None:
        """Search again after a trace. Return None if the function changed a value that it reads."""
        mutated = [container for container, unchanged in before.containers if not unchanged()]
        for container in mutated:
            self._mutated.get(id(container), lambda kept=container: kept)  # type: ignore[misc]
        after = search()
        if any(after.structure.get(key, was) != was for key, was in before.structure.items()):
            raise TraceError(_ATTRIBUTE_SET)
        of_mutated = [
            guard for container, guard in before.containers if id(container) in self._mutated
        ]
        holds = all(guard() for guard in before.guards if guard not in of_mutated)
        return after if holds else None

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
