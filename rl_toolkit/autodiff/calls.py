"""Traces one call of a `jit` function, and binds the compiled result to the state it uses."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rl_toolkit.autodiff import tape, trees
from rl_toolkit.autodiff.bytecode import is_ours, package_of
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.dependencies import Dependencies
from rl_toolkit.autodiff.dtypes import as_dtype
from rl_toolkit.autodiff.places import same_value
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, mixed_devices, tensor
from rl_toolkit.autodiff.tracing import Trace, common_device
from rl_toolkit.autodiff.trees import Tree, TreeDef
from rl_toolkit.autodiff.variable import Structure, Variable
from rl_toolkit.devices import CPU, Device
from rl_toolkit.devices.base import Runner, Task
from rl_toolkit.errors import TraceError, traced_value_error
from rl_toolkit.program.ir import FLOAT32, FLOAT64, DType, Shape, Symbol, Type


class GradientReach(NamedTuple):
    """The tensors that the derivatives inside a trace reach.

    A trace treats every argument as a separate leaf, which is wrong if two arguments share history.

    Attributes:
        arguments: The positions of the reached arguments among all leaves of the call.
        constants: The reached tensors, other than variables, that the function refers to by name.
        whole: Whether a derivative was taken for all leaves, as `backward` does.
        outside: Whether a derivative passed through a tape that was recorded before the trace.
    """

    arguments: tuple[int, ...]
    constants: tuple[Tensor, ...]
    whole: bool
    outside: bool

    @staticmethod
    def of(trace: Trace, stand_ins: Sequence[object]) -> GradientReach:
        ids = {id(x) for x in trace.reached}
        arguments = tuple(i for i, x in enumerate(stand_ins) if id(x) in ids)
        named = (x for x in trace.reached if not x._mutable and not isinstance(x._data, Symbol))
        return GradientReach(arguments, tuple(named), trace.whole, trace.outside)

    def needs_eager(self, leaves: Sequence[object], variables: Sequence[Tensor]) -> bool:
        """Return whether eager code would follow a gradient path that the trace lacks."""
        if not self.arguments:
            return self.outside
        taken: set[object] = {*self.constants, *variables}
        for x in (leaves[i] for i in self.arguments):
            assert isinstance(x, Tensor)
            behind = tape.sources(x._node or x)
            if not taken.isdisjoint(behind) or (self.whole and type(x._node) is tape.Node):
                return True
            taken |= behind
        return self.outside


class DataArgument(NamedTuple):
    """An argument whose values may change from call to call."""

    type: Type
    device: Device | None = None  # Arrays and floats go wherever the state is.
    tracked: bool = False
    weak: bool = False


_ARRAYS = (np.ndarray, np.generic)


@functools.lru_cache(maxsize=256)
def _array_data(shape: Shape, dtype: DType) -> DataArgument:
    return DataArgument(Type(shape, dtype))


def describe_argument(leaf: object) -> DataArgument | tuple[type, object] | int:
    if isinstance(leaf, np.floating):
        return DataArgument(Type((), FLOAT32 if leaf.itemsize <= 4 else FLOAT64), weak=True)
    if isinstance(leaf, _ARRAYS):
        return _array_data(leaf.shape, leaf.dtype)
    if isinstance(leaf, Tensor) and not leaf._mutable:
        if isinstance(leaf._data, Symbol):
            raise traced_value_error(escaped=True)
        return DataArgument(leaf._type, leaf.device, leaf.requires_grad)
    if isinstance(leaf, float):
        return DataArgument(Type((), FLOAT64), weak=True)
    return (type(leaf), leaf) if leaf is None or isinstance(leaf, int | str) else id(leaf)


def as_eager(leaf: object, device: Device) -> object:
    """Convert an argument to the tensor that a trace would see, but with real values."""
    if isinstance(leaf, Tensor) or not isinstance(data := describe_argument(leaf), DataArgument):
        return leaf
    x = tensor(np.asarray(leaf), data.type.dtype, device=device)
    x._weak = data.weak
    return x


class Traced(NamedTuple):
    """The result of tracing a function. It serves every call whose dependencies have the same key.

    Attributes:
        cells: For each input that is state, its position in `Dependencies.variables`, or the tensor
            itself if the search did not find it.
        results: For each leaf of the result, a `DataArgument` for a tensor or else `(value,)`.
        unreached: The modules and optimizers that ran but were not among the dependencies.
    """

    task: Task
    device: Device
    cells: list[int | Tensor]
    treedef: TreeDef
    results: list[DataArgument | tuple[object]]
    unreached: list[object]
    reach: GradientReach

    def rebased(self, old: Dependencies, new: Dependencies) -> Traced:
        """Return this trace with its variables numbered by `new` instead of `old`."""
        position: dict[Tensor, int] = {variable: i for i, variable in enumerate(new.variables)}
        return self._replace(cells=[position.get(x, x) for x in self.bound_cells(old)])

    def equals(self, found: Dependencies, other: Traced, theirs: Dependencies) -> bool:
        """Return whether two traces, each with its dependencies, compute the same thing."""
        cells = zip(self.bound_cells(found), other.bound_cells(theirs), strict=True)
        results = zip(self.results, other.results, strict=True)
        return (
            (self.task, self.treedef) == (other.task, other.treedef)
            and all(a is b or _equal_constants(a, b) for a, b in cells)
            and all(
                a == b if len(a) + len(b) > 2 else _equal_leaves(a[0], b[0]) for a, b in results
            )
        )

    def bound_cells(self, found: Dependencies) -> list[Tensor]:
        return [found.variables[x] if isinstance(x, int) else x for x in self.cells]

    def serves_clones(self) -> bool:
        """Return whether the trace refers to no particular object, so that clones can share it."""
        unlisted = any(isinstance(x, Variable) for x in self.cells) or self.reach.constants
        return not (unlisted or self.unreached or trees.has_gradients(self.treedef))


def _equal_leaves(a: object, b: object) -> bool:
    comparable = type(a) is type(b) and isinstance(a, str | np.generic)
    return bool(a == b) if comparable else same_value(a, b)


def _equal_constants(a: Tensor, b: Tensor) -> bool:
    return not (a._mutable or b._mutable) and a.numpy().tobytes() == b.numpy().tobytes()


def _refuse_change(*_: object) -> NoReturn:
    raise TraceError(
        "A `jit` function changes an argument in place, which the caller would not see. Return "
        "the new value instead, or keep it in a Variable and `assign` it."
    )


class _ArrayArgument(Tensor):
    """Stands in for a NumPy array, which `+=` would change in place."""

    __slots__ = ()
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _refuse_change
    __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _refuse_change


class _FloatArgument(Tensor):
    """Stands in for a float, which a dict or a set would look up by its value."""

    __slots__ = ()

    def __hash__(self) -> int:
        if is_ours(package_of(sys._getframe(1).f_globals.get("__name__"))):
            return id(self)  # The tape keeps tensors in sets, by identity.
        raise TraceError(
            "A float argument of a `jit` function is traced, so it cannot be a key of a dict or "
            "a set. Look it up before the call, or pass an int or a string."
        )


def trace_call(
    function: Callable[..., Tree], treedef: TreeDef, leaves: Sequence[object], found: Dependencies
) -> Traced:
    described = [describe_argument(leaf) for leaf in leaves]
    placed = [x.device for x in described if isinstance(x, DataArgument) and x.device]
    device = next(iter([*placed, *(x.device for x in found.variables)]), CPU)
    trace = Trace()

    def stand_in(leaf: object, data: Hashable) -> object:
        if not isinstance(data, DataArgument):
            return leaf
        if data.device and data.device is not device:
            raise mixed_devices(device, data.device)
        x = trace.argument(Type(data.type.shape, as_dtype(data.type.dtype)), device)
        x._tracked, x._weak = data.tracked, data.weak
        if data.weak or isinstance(leaf, np.ndarray):
            x.__class__ = _FloatArgument if data.weak else _ArrayArgument
        return x

    with scope(trace=trace), ExitStack() as afterwards:
        afterwards.callback(trace.undo_versions)
        stand_ins = list(map(stand_in, leaves, described))
        args, kwargs = trees.unflatten(treedef, iter(stand_ins))
        results: list[object] = []
        result_treedef = trees.flatten(function(*args, **kwargs), results)
        left: list[object] = []
        if trees.flatten((args, kwargs), left) != treedef or any(
            map(operator.is_not, left, stand_ins)
        ):
            _refuse_change()
        results = [tensor(x, device=device) if isinstance(x, np.ndarray) else x for x in results]
        tensors = [x for x in results if isinstance(x, Tensor)]
        task, cells = trace.finish(tensors)
    if any(isinstance(x, Stateful) for x in results):
        raise TraceError("A `jit` function returns values, not modules: it changes those in place.")
    placed_too = [x for x in cells if x._mutable or x.device is not CPU] + tensors
    device = common_device(placed_too) if placed_too else device
    position: dict[Tensor, int] = {variable: i for i, variable in enumerate(found.variables)}
    return Traced(
        task,
        device,
        [position.get(x, x if x._mutable else tensor(x.numpy(), device=device)) for x in cells],
        result_treedef,
        [
            DataArgument(x._type, device, x.requires_grad) if isinstance(x, Tensor) else (x,)
            for x in results
        ],
        [owner for key, owner in trace.touched.items() if key not in found.seen],
        GradientReach.of(trace, stand_ins),
    )


def _run(runner: Runner, written: list[Variable]) -> None:
    runner.run()
    _count_writes(written)


def _count_writes(written: list[Variable]) -> None:
    for variable in written:
        variable._version += 1


class Call:
    """A compiled function bound to particular variables, for one thread at a time."""

    def __init__(self, traced: Traced, found: Dependencies, threads: int) -> None:
        cells = traced.bound_cells(found)
        self.traced = traced
        self.runner = traced.device.compile(traced.task, threads)(cells)
        self.arguments = self.runner.arguments
        self.epoch: object = None
        self.dependencies = found
        self.watchers: list[object] = []
        self.retraces = 0
        self.unstable_traces = 0  # How many traces in a row have changed what they read.
        self._tape = tape.JitResultNode(x for x in (*cells, *found.variables) if x._tracked)
        self._storage = [(x, x._data) for x in cells if x.device is CPU]
        # Only a tape asks for versions, and only for those of parameters.
        written: list[Any] = cells[: traced.task.n_writes]
        self.written = [x for x in written if x._versioned]
        self.run = (
            functools.partial(_run, self.runner, self.written) if self.written else self.runner.run
        )

    def count_writes(self) -> None:
        """Advance the versions of the written variables, after the runner was run directly."""
        _count_writes(self.written)

    def current(self) -> bool:
        guards = self.dependencies.guards
        return self.epoch is Structure.epoch and (not guards or all(map(operator.call, guards)))

    def fits(self, found: Dependencies) -> bool:
        """Return whether a new search found the same structure and the very same variables."""
        return (
            found.key == self.dependencies.key
            and all(
                a is b for a, b in zip(found.variables, self.dependencies.variables, strict=True)
            )
            and all(x._data is data for x, data in self._storage)
        )

    def __call__(self, arguments: Sequence[object]) -> Tree:
        values = iter(self.runner([getattr(x, "_data", x) for x in arguments]))
        node = self._tape
        if tracked := [x for x in arguments if isinstance(x, Tensor) and x._tracked]:
            node = tape.JitResultNode(
                node.leaves.union(*(tape.sources(x._node or x) for x in tracked))
            )
        self.count_writes()
        leaves = (
            Tensor(next(values), x.type, self.traced.device, node if x.tracked else None)
            if isinstance(x, DataArgument)
            else x[0]
            for x in self.traced.results
        )
        return trees.unflatten(self.traced.treedef, leaves)
