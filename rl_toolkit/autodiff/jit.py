"""`jit`: trace a function once per structure, and run it as native code."""

from __future__ import annotations

import copy
import functools
import logging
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
from rl_toolkit.errors import TraceError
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
_log = logging.getLogger("rl_toolkit")


class Jit:
    """See `jit`."""

    def __init__(self, function: Callable[..., Tree], threads: int = 1) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._threads = threads
        self._traces: Cache[Traced] = Cache(64)
        self._calls: Cache[Cache[list[Call]]] = Cache(_MAX_OWNERS)
        """By the modules among the arguments, then by all else."""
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
            _log.warning(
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
        """This thread's call for arguments like these, compiled but not run."""
        return self._find(args, kwargs)[0]

    def _find(self, args: Tree, kwargs: Tree) -> tuple[Call, list[object], tuple[Hashable, ...]]:
        leaves: list[object] = []
        treedef = trees.flatten((args, kwargs), leaves)
        described = tuple([describe_argument(leaf) for leaf in leaves])
        objects = [x for x, kind in zip(leaves, described, strict=True) if type(kind) is int]
        owners = tuple([id(x) for x in objects if isinstance(x, Stateful | Variable)])
        key = treedef, described, context.grad_enabled, context.mode, threading.get_ident()
        calls = self._calls.get(owners, _few_calls)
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
        fixed = [
            x for x, kind in zip(leaves, described, strict=True) if type(kind) is not DataArgument
        ]
        unreached = list(old.traced.unreached) if old else []

        code = getattr(self._function, "__code__", None)
        this = leaves[0] if leaves and code and code.co_varnames[:1] == ("self",) else None

        def search(*more: object) -> Dependencies:
            return Dependencies([*fixed, self._function, *unreached, *more], self._mutated, this)

        def key_of(found: Dependencies) -> Hashable:
            data = tuple(kind if type(kind) is DataArgument else None for kind in described)
            return treedef, data, tuple(found.key), context.grad_enabled, context.mode

        found = search()
        if old and old.fits(found):
            old.dependencies = found
            return old
        if shared := self._traces.find(key_of(found)):
            return Call(shared, found, self._threads)

        try:
            traced = trace_call(self._function, treedef, leaves, found)
        except Retrace:
            return self._bind(old, treedef, leaves, described)
        settled = self._settle(found, search)
        if settled is None:  # It is right for this call, after which one of its guards fails.
            call = Call(traced._replace(unreached=unreached), found, self._threads)
            call.unstable_traces = old.unstable_traces + 1 if old else 1
            if call.unstable_traces >= _MAX_UNSTABLE_TRACES:
                raise TraceError(_KEEPS_CHANGING)
            return call

        traced = traced.rebased(found, settled)
        unlisted = any(isinstance(x, Variable) for x in traced.cells) or traced.reach.constants
        # A trace that refers to particular objects cannot serve their clones.
        if not (unlisted or unreached or traced.unreached or trees.has_gradients(traced.treedef)):
            self._traces.get(key_of(settled), lambda: traced)
        if traced.unreached:
            traced = traced.rebased(settled, settled := search(*traced.unreached))
        call = Call(traced._replace(unreached=unreached + traced.unreached), settled, self._threads)
        call.retraces = old.retraces + 1 if old else 0
        if call.retraces == _MANY_RETRACES:
            _log.warning(
                "`%s` has been compiled %d times, as a value that it reads keeps changing. Keep "
                "that value in a Variable, and `assign` it.",
                self._name(),
                _MANY_RETRACES,
            )
        return call

    def _settle(
        self, before: Dependencies, search: Callable[[], Dependencies]
    ) -> Dependencies | None:
        """What a new trace rests on. None if the function itself has just changed some of that."""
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
        """As a decorator, it has taken its function's name, and is pickled by that."""
        name: str = self._name()
        with suppress(LookupError, AttributeError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return Jit, (self._function, self._threads)


def _few_calls() -> Cache[list[Call]]:
    return Cache(64)


def _watch(value: object, cache: Cache[Any], key: Hashable) -> object:
    try:
        return weakref.ref(value, functools.partial(_forget, weakref.ref(cache), key))
    except TypeError:
        return value


def _forget(calls: Callable[[], Cache[Any] | None], key: Hashable, _: object) -> None:
    if cache := calls():
        cache.discard(key)


def jit(function: Callable[..., Tree], *, threads: int = 1) -> Callable[..., Tree]:
    """Compile `function`, which may run forward passes, `backward` and `optimizer.step`.

    Tensors, arrays and floats among the arguments are data. Modules, optimizers and variables are
    read live, whether they are arguments or names that the function uses. A change in any other
    value that it reads traces it again. `threads` may share the largest products; the results do
    not depend on it.
    """
    if not isinstance(threads, int) or not 1 <= threads <= 256:
        raise ValueError(f"`threads` must be a whole number from 1 to 256, not {threads!r}.")
    return Jit(function, threads)
