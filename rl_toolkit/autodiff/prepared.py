"""Calls for hot loops, which are bound to their arguments once and then run many times."""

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
    """Whether an owner's functions are compiled, with how many threads, and on which device."""

    jit: bool = True
    threads: int = 1
    device: Device = CPU


class Owner(Protocol):
    def __execution__(self) -> Execution: ...


def execution_on(owner: Owner, device: Device) -> Execution:
    """Return the `Execution` for a function that uses both `owner` and state on `device`.

    A program cannot span two devices. If they differ, the function runs eagerly, and only its calls
    of the owner are compiled.
    """
    jit, threads, home = owner.__execution__()
    return Execution(jit and home is device, threads, device)


_compiled = functools.cache(Jit)


def as_tensors(tree: Tree, device: Device) -> Tree:
    return map_leaves(lambda x: tensor(x, device=device) if isinstance(x, np.ndarray) else x, tree)


def call(function: Callable[..., Tree], owner: Owner, *arguments: object) -> Tree:
    """Return `function(owner, *arguments)`, compiled if the owner asks for that."""
    jit, threads, device = owner.__execution__()
    if jit:
        return _compiled(function, threads)(owner, *arguments)
    return function(owner, *as_tensors(arguments, device))


class PreparedCall:
    """A `call` that one thread runs many times, with as little Python overhead as possible.

    The arrays among `arguments` fix the shapes and dtypes, and give the first values. The owner and
    other stateful arguments are held weakly, so that they can keep calls without a reference cycle.
    """

    def __init__(self, function: Callable[..., Tree], owner: Owner, *arguments: object) -> None:
        self._function, self._owner = function, weakref.ref(owner)
        self._kept = map_leaves(_kept, arguments)
        self._staged = _arrays(self._kept)
        self._call: Call | None = None
        self._guarded: Call | None = None  # The call, if it has guards to check.
        self._epoch: object = None
        self._eager_results: list[Array] = []

    def run(self, values: Sequence[ArrayLike] = ()) -> Sequence[Array]:
        """Run with `values` as the first array arguments.

        The next run may overwrite the results.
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
        """Return the compiled call that `run` would make now, or None if it would run eagerly."""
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
        """The results of the last run, whether `run` or a `Routine` made it."""
        return self._call.runner.results if self._call else self._eager_results

    def _bind(self) -> Call | None:
        """Compile again if needed, and move the staged arguments into the new call."""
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
