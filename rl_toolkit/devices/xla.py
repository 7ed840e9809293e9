"""Lowers programs to XLA through JAX. Differentiation stays ours: JAX only compiles."""

import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rl_toolkit.devices import flow
from rl_toolkit.devices.base import Buffer, Cell, Device, Executable, Runner, Task, WholeLoop
from rl_toolkit.devices.flow import Step
from rl_toolkit.devices.xla_loops import Placed, run_loop
from rl_toolkit.errors import DeviceError, install_line
from rl_toolkit.program.cache import Cache
from rl_toolkit.program.elementwise import uniform_bits
from rl_toolkit.program.ir import Array, Params, Primitive, Program, Shape, assertion, constant
from rl_toolkit.program.loops import Loop, checks_in, part, repeat
from rl_toolkit.program.shaping import as_slices

# Without this, a GPU multiplies float32 with 10 bits of mantissa.
_EXACT = lax.Precision.HIGHEST
# Without this, a GPU adds in any order, and picks its kernels by timing them.
_OPTIONS = {"xla_gpu_deterministic_ops": True}
_MOST_UNSETTLED = 64


def _conv(x: Buffer, w: Buffer, stride: Shape) -> Buffer:
    return lax.conv_general_dilated(x, w, stride, "VALID", precision=_EXACT)


def _conv_input(g: Buffer, w: Buffer, stride: Shape, shape: Shape) -> Buffer:
    padding = [(w.shape[i] - 1, shape[i] - (g.shape[i] - 1) * stride[i - 2] - 1) for i in (2, 3)]
    turned = jnp.flip(w, (2, 3)).swapaxes(0, 1)
    return lax.conv_general_dilated(g, turned, (1, 1), padding, stride, precision=_EXACT)


def _conv_weight(x: Buffer, g: Buffer, stride: Shape, shape: Shape) -> Buffer:
    out = lax.conv_general_dilated(
        x.swapaxes(0, 1), g.swapaxes(0, 1), (1, 1), "VALID", None, stride, precision=_EXACT
    )
    return out.swapaxes(0, 1)[:, :, : shape[2], : shape[3]]


def _put(base: Buffer, rows: Buffer, values: Buffer, accumulate: bool) -> Buffer:
    place = base.at[jnp.clip(rows, 0, len(base) - 1)]
    return place.add(values) if accumulate else place.set(values)


_SAME_NAME = (
    "power maximum minimum where absolute floor sqrt exp log log1p tanh sin cos reshape transpose"
)
_RULES: dict[str, Callable[..., Buffer]] = {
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
    """Reading whether checks passed waits for the device, so it may be put off."""

    def __init__(self) -> None:
        self.may_wait = False
        self.unsettled: list[tuple[Buffer, Sequence[Params]]] = []


class XLADevice(Device):
    """64-bit types are switched on around each call only, to leave a user's own JAX code alone."""

    def __init__(self, name: str) -> None:
        platform, number = ("cpu", 0) if name == "xla:cpu" else ("cuda", int(name[5:] or 0))
        # Or else each process takes 75% of a card, and a sweep's second worker finds none.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        try:
            found = jax.devices(platform)
        except RuntimeError as error:
            raise DeviceError(
                f"Device '{name}' is not there: JAX finds no NVIDIA GPU ({error}). It needs a GPU, "
                f"its driver and JAX's CUDA build. {install_line('cuda')}"
            ) from error
        if number >= len(found):
            raise DeviceError(f"Device '{name}' is not there: JAX finds {len(found)} GPU(s).")
        self.handle = found[number]
        self._functions: Cache[Callable[..., Buffer]] = Cache(128)
        self.checks = _Checks()

    def describe(self) -> str:
        return f"{self} ({self.handle.device_kind}, JAX {jax.__version__})"

    @contextmanager
    def unhurried(self) -> Iterator[None]:
        before, self.checks.may_wait = self.checks.may_wait, True
        try:
            yield
        finally:
            self.checks.may_wait = before

    def settle(self) -> None:
        unsettled, self.checks.unsettled = self.checks.unsettled, []
        for passed, checks in unsettled:
            for ok, params in zip(np.asarray(passed), checks, strict=True):
                assertion.kernel(ok, *params)

    def put(self, array: Array) -> Buffer:
        if isinstance(array, jax.Array) and array.devices() == {self.handle}:
            return array  # A second object for one buffer would hide that it is shared.
        with jax.enable_x64(True):
            return jax.device_put(array, self.handle)

    def apply(self, op: Primitive, operands: Sequence[Buffer], params: Params) -> Buffer:
        if op is assertion:
            return assertion.kernel(*operands, *params)
        with jax.enable_x64(True), jax.default_device(self.handle):
            return _RULES[op.name](*operands, *params)

    def compile(self, task: Task, threads: int = 1) -> Executable:
        def compiled() -> Callable[..., Buffer]:
            written = range(task.n_arguments, task.n_arguments + task.n_writes)
            function = functools.partial(_all_or_nothing, task)
            return jax.jit(function, donate_argnums=written, compiler_options=_OPTIONS)  # type: ignore[no-any-return]

        return functools.partial(XLARunner, self, task, self._functions.get(task, compiled))

    def whole_loop(self, loop: Step) -> WholeLoop:
        numbers: dict[Cell, int] = {}

        def place(runner: Runner) -> Placed:
            assert isinstance(runner, XLARunner)
            cells = tuple(numbers.setdefault(x, len(numbers)) for x in runner._cells)
            return Placed(runner._task, cells)

        placed, cells = flow.mapped(place, loop), list(numbers)
        function = self._functions.get(
            placed,
            lambda: jax.jit(
                functools.partial(run_loop, _lowered, placed), compiler_options=_OPTIONS
            ),
        )

        def run(fuel: int) -> int | None:
            with jax.enable_x64(True), jax.default_device(self.handle):
                written, left, sound = function([cell._data for cell in cells], fuel)
            if not sound:
                return None
            for i, value in written.items():
                cells[i]._data = value
            return int(left)

        return run


def _lowered(task: Task, *inputs: Buffer) -> tuple[list[Buffer], Buffer]:
    """The outputs, and whether each check passed."""
    outputs, passed = _evaluated(task.program, inputs)
    return outputs, jnp.array(passed, bool)


def _all_or_nothing(task: Task, *inputs: Buffer) -> tuple[list[Buffer], Buffer]:
    """The old state's buffers are given up to it, so after a failed check it gives that again."""
    outputs, passed = _lowered(task, *inputs)
    for i in range(task.n_writes if len(passed) else 0):
        outputs[i] = jnp.where(passed.all(), outputs[i], inputs[task.n_arguments + i])
    return outputs, passed


def _evaluated(program: Program, inputs: Sequence[Buffer]) -> tuple[list[Buffer], list[Buffer]]:
    passed = []

    def apply(op: Primitive, operands: list[Buffer], params: Params) -> Buffer:
        if op is assertion:
            passed.append(operands[0])
            return operands[0]
        if op is repeat:
            results, each_pass = _scanned(params[0], operands)
            passed.extend(x.all() for x in each_pass)
            return results
        return _RULES[op.name](*operands, *params)

    return program.evaluate(inputs, apply), passed


def _scanned(loop: Loop, operands: Sequence[Buffer]) -> tuple[list[Buffer], list[Buffer]]:
    carries, sequences, fixed = loop.split(operands)

    def step(carried: list[Buffer], rows: list[Buffer]) -> tuple[list[Buffer], object]:
        outputs, passed = _evaluated(loop.body, [*carried, *rows, *fixed])
        return outputs[: loop.n_carries], (outputs[loop.n_carries :], passed)

    last, (stacks, passed) = lax.scan(step, list(carries), sequences, loop.length, loop.reverse)
    return [*last, *stacks], passed


class XLARunner(Runner):
    def __init__(
        self, device: XLADevice, task: Task, function: Callable[..., Buffer], cells: Sequence[Cell]
    ) -> None:
        super().__init__(task)
        self._device, self._function, self._cells = device, function, cells
        self._task, self._n_writes = task, task.n_writes
        self._checks = list(checks_in(task.program))

    def run(self) -> None:
        self.results = self(self.arguments)

    def __call__(self, arrays: Sequence[Buffer]) -> list[Buffer]:
        device, checks, n = self._device, self._device.checks, self._n_writes
        if not checks.may_wait or len(checks.unsettled) >= _MOST_UNSETTLED:
            device.settle()
        # JAX may read a NumPy array after the call has returned, so it gets a copy.
        arrays = [x if isinstance(x, jax.Array) else np.array(x) for x in arrays]
        with jax.enable_x64(True), jax.default_device(device.handle):
            state = [*map(_given_up, self._cells[:n]), *(cell._data for cell in self._cells[n:])]
            outputs, passed = self._function(*arrays, *state)
        for cell, value in zip(self._cells, outputs[:n], strict=False):
            cell._data = value
        if self._checks:
            checks.unsettled.append((passed, self._checks))
        if not checks.may_wait:
            device.settle()
        return list(outputs[n:])


class _Probe:
    _data = object()


def _holders(cell: Cell) -> int:
    return sys.getrefcount(cell._data)


_ALONE = _holders(_Probe)


def _given_up(cell: Cell) -> Buffer:
    """Its buffer, for the call to write into. One that a tensor or a clone shares is copied."""
    return cell._data if _holders(cell) == _ALONE else jnp.copy(cell._data)
