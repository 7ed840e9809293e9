"""The XLA device, which runs programs and whole loops through JAX, on a GPU or the CPU."""

import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rl_toolkit.devices.base import Cell, Device, DeviceArray, Executable, Runner, Task, WholeLoop
from rl_toolkit.devices.control_flow import If, Statement, While, cost_of, map_tasks, tasks_in
from rl_toolkit.errors import DeviceError, install_hint
from rl_toolkit.program.cache import Cache
from rl_toolkit.program.elementwise import uniform_bits
from rl_toolkit.program.ir import Array, Params, Primitive, Program, Shape, assertion, constant
from rl_toolkit.program.loops import Loop, checks_in, part, repeat
from rl_toolkit.program.shaping import as_slices, put

_LAUNCH = 100  # The nanoseconds that an instruction may cost a device, however small it is.


class PlacedTask(NamedTuple):
    """A task, and the position of each of its cells among the cells of a whole loop."""

    task: Task
    cells: tuple[int, ...]


class _LoopState(NamedTuple):
    """The values of a loop's cells by position, its fuel, and its first failure.

    `failed` is an index into the loop's distinct assertions, or -1.
    """

    values: dict[int, DeviceArray]
    fuel: DeviceArray
    failed: DeviceArray


def _checks_of(loop: Statement) -> list[Params]:
    return list(dict.fromkeys(x for step in tasks_in([loop]) for x in checks_in(step.task.program)))


def _written_by(step: Statement) -> set[int]:
    return {i for x in tasks_in([step]) for i in x.cells[: x.task.n_writes]}


def _run_loop(
    loop: Statement, written: dict[int, DeviceArray], read: dict[int, DeviceArray], fuel: int
) -> _LoopState:
    """Return the written cells' new values, the fuel left, and the first failed assertion."""
    start = _LoopState(written | read, jnp.int64(fuel), jnp.int64(-1))
    return _only_written(loop, _steps(_checks_of(loop), [loop], start, may_leave=True))


def _only_written(step: Statement, now: _LoopState) -> _LoopState:
    """Drop the cells that `step` does not write, since XLA may copy whatever a loop carries."""
    return now._replace(values={i: now.values[i] for i in _written_by(step)})


def _task(
    checks: list[Params], placed: PlacedTask, now: _LoopState
) -> tuple[_LoopState, list[DeviceArray]]:
    """Lower one task. It changes nothing if it, or any task before it, fails an assertion."""
    (task, cells), failed = placed, now.failed
    inputs = [now.values[i] for i in cells]
    outputs, passed = _with_rollback(task, *inputs, enabled=failed < 0)
    for ok, params in zip(passed, checks_in(task.program), strict=True):
        failed = jnp.where(ok | (failed >= 0), failed, checks.index(params))
    values = now.values | dict(zip(cells[: task.n_writes], outputs, strict=False))
    cost = cost_of(task.program) + _LAUNCH * len(task.program.instructions)
    return _LoopState(values, now.fuel - cost, failed), outputs[task.n_writes :]


def _steps(
    checks: list[Params], steps: Sequence[Statement], now: _LoopState, may_leave: bool
) -> _LoopState:
    """Lower a list of steps. Only a loop that comes last may stop early for lack of fuel."""
    for i, step in enumerate(steps, 1):
        if isinstance(step, If | While):
            now = _nested(checks, step, now, may_leave and i == len(steps))
        else:
            now, _ = _task(checks, step, now)
    return now


def _nested(
    checks: list[Params], step: If | While, before: _LoopState, may_leave: bool
) -> _LoopState:
    def whole(carried: _LoopState) -> _LoopState:
        return carried._replace(values=before.values | carried.values)

    def body(carried: _LoopState) -> _LoopState:
        return _only_written(step, _steps(checks, step.body, whole(carried), may_leave))

    def tested(carried: _LoopState) -> tuple[_LoopState, DeviceArray]:
        now, (holds,) = _task(checks, step.test, whole(carried))
        has_fuel = now.fuel >= 0 if may_leave and isinstance(step, While) else True
        return _only_written(step, now), holds & (now.failed < 0) & has_fuel

    now, holds = tested(before)
    if isinstance(step, If):
        return whole(lax.cond(holds, body, lambda x: x, now))
    return whole(lax.while_loop(lambda x: x[1], lambda x: tested(body(x[0])), (now, holds))[0])


# Without this, a GPU multiplies float32 with 10 bits of mantissa.
_EXACT = lax.Precision.HIGHEST
# Without this, a GPU adds in any order, and picks its kernels by timing them.
_OPTIONS = {"xla_gpu_deterministic_ops": True}
_MAX_DEFERRED = 64


def _conv(x: DeviceArray, w: DeviceArray, stride: Shape) -> DeviceArray:
    return lax.conv_general_dilated(x, w, stride, "VALID", precision=_EXACT)


def _conv_input(g: DeviceArray, w: DeviceArray, stride: Shape, shape: Shape) -> DeviceArray:
    padding = [(w.shape[i] - 1, shape[i] - (g.shape[i] - 1) * stride[i - 2] - 1) for i in (2, 3)]
    turned = jnp.flip(w, (2, 3)).swapaxes(0, 1)
    return lax.conv_general_dilated(g, turned, (1, 1), padding, stride, precision=_EXACT)


def _conv_weight(x: DeviceArray, g: DeviceArray, stride: Shape, shape: Shape) -> DeviceArray:
    out = lax.conv_general_dilated(
        x.swapaxes(0, 1), g.swapaxes(0, 1), (1, 1), "VALID", None, stride, precision=_EXACT
    )
    return out.swapaxes(0, 1)[:, :, : shape[2], : shape[3]]


def _put(
    base: DeviceArray, rows: DeviceArray, values: DeviceArray, accumulate: bool
) -> DeviceArray:
    """Scatter rows. A deterministic GPU does that one row at a time unless they are unique."""
    rows = jnp.clip(rows, 0, len(base) - 1)
    if accumulate or rows.size <= 1:
        place = base.at[rows]
        return (place.add if accumulate else place.set)(values, unique_indices=rows.size <= 1)
    # Every write that a later one replaces goes to a place of its own past the end, and is dropped.
    order = jnp.argsort(rows.ravel(), stable=True)
    rows, values = rows.ravel()[order], values.reshape(rows.size, *base.shape[1:])[order]
    replaced = jnp.append(rows[:-1] == rows[1:], False)
    rows = jnp.where(replaced, len(base) + jnp.arange(len(rows)), rows)
    return base.at[rows].set(values, mode="drop", unique_indices=True)


_SAME_NAME = (
    "power maximum minimum where absolute floor sqrt exp log log1p tanh sin cos reshape transpose"
)
_RULES: dict[str, Callable[..., DeviceArray]] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq")},
    "constant": lambda *params: jnp.asarray(constant.kernel(*params)),
    "div": operator.truediv,
    "floor_divide": lambda x, y: jnp.where(y == 0, 0, x // y),
    "fmod": jnp.fmod,
    "relu": lambda x: jnp.maximum(x, 0),
    "sigmoid": lax.logistic,
    "cast": lambda x, dtype: x.astype(dtype),
    "uniform": uniform_bits,
    "sum": lambda x, axes: x.sum(axes, x.dtype, keepdims=True),
    "max": lambda x, axes: x.max(axes, keepdims=True),
    "min": lambda x, axes: x.min(axes, keepdims=True),
    "cumsum": lambda x, axis: jnp.cumsum(x, axis, x.dtype),
    "argsort": lambda x: jnp.argsort(x, stable=True).astype(np.int64),
    "iota": lambda n: jnp.arange(n, dtype=np.int64),
    "broadcast": jnp.broadcast_to,
    "window": lambda x, spans: x[as_slices(spans)],
    "embed": lambda x, spans, shape: jnp.zeros(shape, x.dtype).at[as_slices(spans)].set(x),
    "concatenate": lambda *arguments: jnp.concatenate(arguments[:-1], arguments[-1]),
    "take": lambda x, rows: jnp.take(x, rows, 0, mode="clip"),
    "put": _put,
    "repeat": lambda *arguments: _scanned(arguments[-1], arguments[:-1])[0],
    "part": part.kernel,
    "matmul": lambda a, b, flip_a, flip_b: jnp.matmul(
        a.mT if flip_a else a, b.mT if flip_b else b, precision=_EXACT
    ),
    "conv": _conv,
    "conv_input": _conv_input,
    "conv_weight": _conv_weight,
}


class _Checks(threading.local):
    """The assertions whose results are unread. Reading them would wait for the device."""

    def __init__(self) -> None:
        self.may_defer = False
        self.deferred: list[tuple[DeviceArray, Sequence[Params]]] = []


class XLADevice(Device):
    """A JAX device. 64-bit types are enabled only during our calls, not for a user's JAX code."""

    def __init__(self, name: str) -> None:
        platform, number = ("cpu", 0) if name == "xla:cpu" else ("cuda", int(name[5:] or 0))
        # Otherwise each process takes 75% of a card, and a sweep's second worker finds none.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        try:
            found = jax.devices(platform)
        except RuntimeError as error:
            raise DeviceError(
                f"Device '{name}' is not there: JAX finds no NVIDIA GPU ({error}). It needs a GPU, "
                f"its driver and JAX's CUDA build. {install_hint('cuda')}"
            ) from error
        if number >= len(found):
            raise DeviceError(f"Device '{name}' is not there: JAX finds {len(found)} GPU(s).")
        self.handle = found[number]
        self._functions: Cache[Callable[..., DeviceArray]] = Cache(128)
        self.checks = _Checks()

    def describe(self) -> str:
        return f"{self} ({self.handle.device_kind}, JAX {jax.__version__})"

    @contextmanager
    def deferring_checks(self) -> Iterator[None]:
        before, self.checks.may_defer = self.checks.may_defer, True
        try:
            yield
        finally:
            self.checks.may_defer = before

    def raise_deferred(self) -> None:
        deferred, self.checks.deferred = self.checks.deferred, []
        for passed, checks in deferred:
            for ok, params in zip(np.asarray(passed), checks, strict=True):
                assertion.kernel(ok, *params)

    def put(self, array: Array) -> DeviceArray:
        if isinstance(array, jax.Array) and array.devices() == {self.handle}:
            return array  # A second object for one buffer would hide that it is shared.
        with jax.enable_x64(True):
            return jax.device_put(array, self.handle)

    def apply(self, op: Primitive, operands: Sequence[DeviceArray], params: Params) -> DeviceArray:
        if op is assertion:
            return assertion.kernel(*operands, *params)
        with jax.enable_x64(True), jax.default_device(self.handle):
            return _RULES[op.name](*operands, *params)

    def compile(self, task: Task, threads: int = 1) -> Executable:
        def compiled() -> Callable[..., DeviceArray]:
            written = range(task.n_arguments, task.n_arguments + task.n_writes)
            function = functools.partial(_with_rollback, task)
            return jax.jit(function, donate_argnums=written, compiler_options=_OPTIONS)  # type: ignore[no-any-return]

        return functools.partial(XLARunner, self, task, self._functions.get(task, compiled))

    def whole_loop(self, loop: Statement) -> WholeLoop:
        numbers: dict[Cell, int] = {}

        def place(runner: Runner) -> PlacedTask:
            assert isinstance(runner, XLARunner)
            cells = tuple(numbers.setdefault(x, len(numbers)) for x in runner._cells)
            return PlacedTask(runner._task, cells)

        placed, cells = map_tasks(place, loop), list(numbers)
        written, checks = _written_by(placed), _checks_of(placed)
        function = self._functions.get(
            placed,
            lambda: jax.jit(
                functools.partial(_run_loop, placed), donate_argnums=0, compiler_options=_OPTIONS
            ),
        )

        def run(fuel: int) -> int:
            with jax.enable_x64(True), jax.default_device(self.handle):
                donated = {i: _donated(cells[i]) for i in written}
                read = {i: cell._data for i, cell in enumerate(cells) if i not in written}
                values, left, failed = function(donated, read, fuel)
            for i, value in values.items():
                cells[i]._data = value
            if int(failed) >= 0:
                assertion.kernel(False, *checks[int(failed)])
            return int(left)

        return run


def _with_rollback(
    task: Task, *inputs: DeviceArray, enabled: DeviceArray = True
) -> tuple[list[DeviceArray], DeviceArray]:
    """Return a task's outputs, and whether each assertion passed.

    The state's buffers are donated, so the old state is returned unless all assertions pass and the
    task is `enabled`.
    """
    outputs, results = _evaluated(task.program, inputs)
    passed = jnp.array(results, bool)
    if enabled is True and not results:
        return outputs, passed
    commits, tables = enabled & passed.all(), _cells_with_rows_put(task)
    if tables:  # Choosing between two whole tables would cost far more than tracing again.
        outputs, _ = _evaluated(task.program, inputs, commits)
    for i in set(range(task.n_writes)) - tables:
        outputs[i] = jnp.where(commits, outputs[i], inputs[task.n_arguments + i])
    return outputs, passed


def _cells_with_rows_put(task: Task) -> set[int]:
    """Return the cells whose new value is the old one with some rows replaced."""
    program, first = task.program, len(task.program.inputs)
    last = {i: program.instructions[x - first] for i, x in enumerate(program.outputs) if x >= first}
    return {
        i
        for i, x in last.items()
        if i < task.n_writes and x.op is put and x.operands[0] == task.n_arguments + i
        if x.params == (False,)
    }


def _evaluated(
    program: Program, inputs: Sequence[DeviceArray], puts_apply: DeviceArray = None
) -> tuple[list[DeviceArray], list[DeviceArray]]:
    """Return a program's outputs and assertions. If `puts_apply` is false, no row is replaced."""
    passed = []

    def apply(op: Primitive, operands: list[DeviceArray], params: Params) -> DeviceArray:
        if op is assertion:
            passed.append(operands[0])
            return operands[0]
        if op is put and puts_apply is not None and params == (False,):
            base, rows, values = operands
            operands = [base, rows, jnp.where(puts_apply, values, _RULES["take"](base, rows))]
        if op is repeat:
            results, each_pass = _scanned(params[0], operands)
            passed.extend(x.all() for x in each_pass)
            return results
        return _RULES[op.name](*operands, *params)

    return program.evaluate(inputs, apply), passed


def _scanned(
    loop: Loop, operands: Sequence[DeviceArray]
) -> tuple[list[DeviceArray], list[DeviceArray]]:
    carries, sequences, fixed = loop.split(operands)

    def step(
        carried: list[DeviceArray], rows: list[DeviceArray]
    ) -> tuple[list[DeviceArray], object]:
        outputs, passed = _evaluated(loop.body, [*carried, *rows, *fixed])
        return outputs[: loop.n_carries], (outputs[loop.n_carries :], passed)

    last, (stacks, passed) = lax.scan(step, list(carries), sequences, loop.length, loop.reverse)
    return [*last, *stacks], passed


class XLARunner(Runner):
    def __init__(
        self,
        device: XLADevice,
        task: Task,
        function: Callable[..., DeviceArray],
        cells: Sequence[Cell],
    ) -> None:
        super().__init__(task)
        self._device, self._function, self._cells = device, function, cells
        self._task, self._n_writes = task, task.n_writes
        self._checks = list(checks_in(task.program))

    def run(self) -> None:
        self.results = self(self.arguments)

    def __call__(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        device, checks, n = self._device, self._device.checks, self._n_writes
        if not checks.may_defer or len(checks.deferred) >= _MAX_DEFERRED:
            device.raise_deferred()
        # JAX may read a NumPy array after the call has returned, so it gets a copy.
        arrays = [x if isinstance(x, jax.Array) else np.array(x) for x in arrays]
        with jax.enable_x64(True), jax.default_device(device.handle):
            state = [*map(_donated, self._cells[:n]), *(cell._data for cell in self._cells[n:])]
            outputs, passed = self._function(*arrays, *state)
        for cell, value in zip(self._cells, outputs[:n], strict=False):
            cell._data = value
        if self._checks:
            checks.deferred.append((passed, self._checks))
        if not checks.may_defer:
            device.raise_deferred()
        return list(outputs[n:])


class _Probe:
    _data = object()


def _holders(cell: Cell) -> int:
    return sys.getrefcount(cell._data)


_ALONE = _holders(_Probe)


def _donated(cell: Cell) -> DeviceArray:
    """Return a cell's buffer for XLA to overwrite, or a copy if a tensor or clone shares it."""
    return cell._data if _holders(cell) == _ALONE else jnp.copy(cell._data)
