"""`jit`: trace a function once per structure, and run it as native code."""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import MethodType

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.calls import Call, Data, Traced, describe, trace_call
from rl_toolkit.autodiff.context import context
from rl_toolkit.autodiff.dependencies import Dependencies
from rl_toolkit.autodiff.tracing import Retrace
from rl_toolkit.autodiff.trees import Outline, Tree
from rl_toolkit.autodiff.variable import Structure, Variable
from rl_toolkit.errors import TraceError
from rl_toolkit.program.cache import Cache


class Jit:
    """See `jit`."""

    def __init__(self, function: Callable[..., Tree], threads: int = 1) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._threads = threads
        self._traces: Cache[Traced] = Cache(64)
        self._calls: Cache[list[Call]] = Cache(64)

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        if context.trace:
            return self._function(*args, **kwargs)
        call, leaves, described = self._find(args, kwargs)
        pairs = zip(leaves, described, strict=True)
        return call([getattr(x, "_data", x) for x, kind in pairs if type(kind) is Data])

    def call_for(self, *args: Tree, **kwargs: Tree) -> Call:
        """This thread's call for arguments like these, compiled but not run."""
        return self._find(args, kwargs)[0]

    def _find(self, args: Tree, kwargs: Tree) -> tuple[Call, list[object], tuple[Hashable, ...]]:
        leaves: list[object] = []
        outline = trees.flatten((args, kwargs), leaves)
        described = tuple([describe(leaf) for leaf in leaves])
        key = outline, described, context.grad_enabled, context.mode, threading.get_ident()
        slot = self._calls.get(key, list)
        if not slot or not slot[0].current():
            epoch = Structure.epoch
            call = self._bind(slot[0] if slot else None, outline, leaves, described)
            # Forget the call with its objects: it holds their state, and its key holds their ids.
            forget = functools.partial(_forget, weakref.ref(self._calls), key)
            objects = [x for x, kind in zip(leaves, described, strict=True) if type(kind) is int]
            call.watchers = [_watch(x, forget) for x in objects]
            call.epoch = epoch
            slot[:] = [call]
        return slot[0], leaves, described

    def _dependencies(
        self,
        leaves: Sequence[object],
        described: Sequence[object],
        unreached: Sequence[object] = (),
    ) -> Dependencies:
        found = Dependencies()
        for leaf, kind in zip(leaves, described, strict=True):
            if type(kind) is Data:
                found.key.append(kind)
            else:
                found.visit(leaf)
        for root in (self._function, *unreached):
            found.visit(root)
        return found

    def _bind(
        self,
        old: Call | None,
        outline: Outline,
        leaves: Sequence[object],
        described: Sequence[object],
    ) -> Call:
        unreached = list(old.traced.unreached) if old else []
        found = self._dependencies(leaves, described, unreached)
        if old and old.fits(found):
            old.dependencies = found
            return old

        def trace() -> Traced:
            traced = trace_call(self._function, outline, leaves, found)
            if self._dependencies(leaves, described, unreached).key != found.key:
                raise TraceError(
                    "A module or optimizer had an attribute set inside a `jit` function, which "
                    "would happen on the first call only. Keep changing values in a Variable and "
                    "`assign` them, set modes before the call, or run with jit=False."
                )
            return traced

        key = outline, tuple(found.key), context.grad_enabled, context.mode
        try:
            traced = self._traces.get(key, trace)
        except Retrace:
            return self._bind(old, outline, leaves, described)
        unlisted = any(isinstance(x, Variable) for x in traced.cells)
        if unlisted or traced.unreached or trees.has_gradients(traced.outline):
            # It refers to particular objects, so it cannot serve their clones.
            self._traces.discard(key)
            traced = traced._replace(unreached=unreached + traced.unreached)
            found = self._dependencies(leaves, described, traced.unreached)
        elif unreached:
            traced = traced._replace(unreached=unreached)
        return Call(traced, found, self._threads)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Tree]:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, object]) -> Jit:
        function = copy.deepcopy(self._function, memo)
        return self if function is self._function else Jit(function, self._threads)

    def __reduce__(self) -> tuple[object, ...]:
        return Jit, (self._function, self._threads)


def _watch(value: object, forget: Callable[[object], None]) -> object:
    try:
        return weakref.ref(value, forget)
    except TypeError:
        return value


def _forget(calls: Callable[[], Cache[list[Call]] | None], key: Hashable, _: object) -> None:
    if cache := calls():
        cache.discard(key)


def jit(function: Callable[..., Tree], *, threads: int = 1) -> Callable[..., Tree]:
    """Compile `function`, which may run forward passes, `backward` and `optimizer.step`.

    Tensors, arrays and floats among the arguments are data. Modules, optimizers and variables are
    read live, whether they are arguments or names that the function uses. Any other value is fixed
    when it is traced. `threads` may share the largest products; the results do not depend on it.
    """
    if not isinstance(threads, int) or not 1 <= threads <= 256:
        raise ValueError(f"`threads` must be a whole number from 1 to 256, not {threads!r}.")
    return Jit(function, threads)
