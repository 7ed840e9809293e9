"""Calls for hot loops: bound to their arguments once, and compiled or eager as their owner says."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.autodiff.calls import Call
from rl_toolkit.autodiff.jit import Jit
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.autodiff.trees import Tree, TreeDef, leaves_of, map_leaves
from rl_toolkit.autodiff.variable import Structure
from rl_toolkit.devices import CPU, Device
from rl_toolkit.program.ir import Array


class Execution(NamedTuple):
    """How functions of an owner are run."""

    jit: bool = True
    threads: int = 1
    device: Device = CPU


class Owner(Protocol):
    def __execution__(self) -> Execution: ...


def execution_on(owner: Owner, device: Device) -> Execution:
    """For functions that use the owner through `call`, and also state on `device`.

    No program spans two devices, so there they run eagerly, and only their calls are compiled.
    """
    jit, threads, home = owner.__execution__()
    return Execution(jit and home is device, threads, device)


_compiled = functools.cache(Jit)


def as_tensors(tree: Tree, device: Device) -> Tree:
    return map_leaves(lambda x: tensor(x, device=device) if isinstance(x, np.ndarray) else x, tree)


def call(function: Callable[..., Tree], owner: Owner, *arguments: object) -> Tree:
    """`function(owner, *arguments)`, with tensors in place of arrays."""
    jit, threads, device = owner.__execution__()
    if jit:
        return _compiled(function, threads)(owner, *arguments)
    return function(owner, *as_tensors(arguments, device))


class PreparedCall:
    """The same call, to be run many times by one thread with the least Python in between.

    The arrays among `arguments` give the first values, and fix the shapes and dtypes. The owner and
    any other holders of state are held weakly, so they can keep calls and still be freed at once.
    """

    def __init__(self, function: Callable[..., Tree], owner: Owner, *arguments: object) -> None:
        self._function, self._owner = function, weakref.ref(owner)
        self._kept = map_leaves(_kept, arguments)
        self._staged = _arrays(self._kept)
        self._call: Call | None = None
        self._guarded: Call | None = None  # The call, if it rests on more than the epoch.
        self._epoch: object = None
        self._eager_results: list[Array] = []

    def run(self, values: Sequence[ArrayLike] = ()) -> Sequence[Array]:
        """Replace the first arrays by `values`, and give the tensors among the results.

        The next run may overwrite those.
        """
        compiled = self._call
        if self._epoch is not Structure.epoch or (self._guarded and not self._guarded.current()):
            compiled = self._bind()
        if len(values) == 1:  # The usual case, for which a loop would cost a tenth of `act`.
            self._staged[0][...] = values[0]
        elif values:
            for i, value in enumerate(values):
                self._staged[i][...] = value
        if compiled is None:
            return self._run_eagerly()
        compiled.run()
        return compiled.runner.results

    def bound(self) -> Call | None:
        """The compiled call that `run` would make now."""
        stale = self._epoch is not Structure.epoch or (
            self._guarded and not self._guarded.current()
        )
        return self._bind() if stale else self._call

    def compiles_for(self) -> Device | None:
        jit, _, device = self._living_owner().__execution__()
        return device if jit else None

    def result_treedef(self) -> TreeDef:
        """Return how the results of `run` nest. The call must be a compiled one."""
        return cast(Call, self.bound()).traced.treedef

    @property
    def results(self) -> Sequence[Array]:
        """Those of the last run, which a routine may have made."""
        return self._call.runner.results if self._call else self._eager_results

    def _bind(self) -> Call | None:
        """Follow whatever has changed. The staged values move to where the new call reads them."""
        owner, epoch = self._living_owner(), Structure.epoch
        jit, threads, _ = owner.__execution__()
        if jit:
            self._call = _compiled(self._function, threads).call_for(owner, *self._arguments())
            places = self._call.runner.arguments
        else:
            self._call, places = None, _arrays(self._kept)
        for place, value in zip(places, self._staged, strict=True):
            place[...] = value
        self._staged, self._epoch = places, epoch
        self._guarded = self._call if self._call and self._call.dependencies.guards else None
        return self._call

    def _run_eagerly(self) -> list[Array]:
        results = call(self._function, self._living_owner(), *self._arguments())
        self._eager_results = [x.numpy() for x in leaves_of(results) if isinstance(x, Tensor)]
        return self._eager_results

    def _arguments(self) -> tuple[object, ...]:
        return map_leaves(lambda x: x() if isinstance(x, weakref.ref) else x, self._kept)

    def _living_owner(self) -> Owner:
        owner = self._owner()
        assert owner is not None
        return owner


def _kept(leaf: object) -> object:
    if isinstance(leaf, Stateful):
        return weakref.ref(leaf)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _arrays(tree: Tree) -> list[Array]:
    return [x for x in leaves_of(tree) if isinstance(x, np.ndarray)]
