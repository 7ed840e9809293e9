"""Small helpers that write LLVM IR as text, so that generators read like the loops they emit.

Everything is emitted as explicit vectors in SSA form. No optimisation pass has to run, which keeps
compiling quick and speed predictable.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.devices.native.kernels import MAX_DENSE_STRIDE, Axis, VectorUnit
from rl_toolkit.program.ir import BOOL, INT64, DType

UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)


def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        scalar = "float" if dtype.itemsize == 4 else "double"
    else:
        scalar = "i1" if dtype == BOOL else f"i{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _literal(value: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex().upper()
    return str(bool(value)).lower() if dtype == BOOL else str(int(value))


class Reg:
    """A scalar or vector in a register. A Python number as the other operand takes its type."""

    def __init__(self, f: Function, name: str, dtype: DType, lanes: int = 1) -> None:
        self.f, self.name, self.dtype, self.lanes = f, name, dtype, lanes

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.name}"

    def like(self, value: Reg | float) -> Reg:
        return value if isinstance(value, Reg) else self.f.literal(value, self.dtype, self.lanes)

    def derive(self, text: str, dtype: DType | None = None) -> Reg:
        return self.f.value(text, self.dtype if dtype is None else dtype, self.lanes)

    def binary(self, code: str, other: Reg | float) -> Reg:
        return self.derive(f"{code} {self}, {self.like(other).name}")

    def _arithmetic(self, code: str, other: Reg | float) -> Reg:
        return self.binary(f"f{code} contract" if self.dtype.kind == "f" else code, other)

    def _compare(self, code: str, other: Reg | float) -> Reg:
        if self.dtype.kind == "f":
            test = f"fcmp o{code}"
        elif code == "eq":
            test = "icmp eq"
        else:
            test = f"icmp s{code}" if self.dtype.kind == "i" else f"icmp u{code}"
        return self.derive(f"{test} {self}, {self.like(other).name}", BOOL)

    def __add__(self, other: Reg | float) -> Reg:
        return self._arithmetic("add", other)

    def __sub__(self, other: Reg | float) -> Reg:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Reg | float) -> Reg:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Reg | float) -> Reg:
        return self.binary("fdiv", other)

    def __neg__(self) -> Reg:
        return self.derive(f"fneg {self}") if self.dtype.kind == "f" else self.like(0) - self

    def __and__(self, other: Reg | int) -> Reg:
        return self.binary("and", other)

    def __or__(self, other: Reg | int) -> Reg:
        return self.binary("or", other)

    def __xor__(self, other: Reg | int) -> Reg:
        return self.binary("xor", other)

    def __lshift__(self, other: int) -> Reg:
        return self.binary("shl", other)

    def __rshift__(self, other: int) -> Reg:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def __lt__(self, other: Reg | float) -> Reg:
        return self._compare("lt", other)

    def __le__(self, other: Reg | float) -> Reg:
        return self._compare("le", other)

    def __gt__(self, other: Reg | float) -> Reg:
        return self._compare("gt", other)

    def equals(self, other: Reg | float) -> Reg:
        return self._compare("eq", other)

    def select(self, yes: Reg | float, no: Reg | float) -> Reg:
        like = yes if isinstance(yes, Reg) else no
        assert isinstance(like, Reg)
        return like.derive(f"select {self}, {like.like(yes)}, {like.like(no)}")

    def call(self, intrinsic: str, *others: Reg | float) -> Reg:
        suffix = ("" if self.lanes == 1 else f"v{self.lanes}") + f"f{self.dtype.itemsize * 8}"
        result, arguments = type_name(self.dtype, self.lanes), map(self.like, (self, *others))
        return self.derive(self.f.intrinsic(result, f"{intrinsic}.{suffix}", *map(str, arguments)))

    def convert(self, code: str, dtype: DType) -> Reg:
        return self.derive(f"{code} {self} to {type_name(dtype, self.lanes)}", dtype)

    def cast(self, dtype: DType) -> Reg:
        """Convert to another dtype, as NumPy's `astype` does."""
        source = self.dtype
        if source == dtype:
            return self
        if dtype == BOOL:
            return self.equals(0) ^ True
        if dtype.kind == "f":
            if source.kind == "f":
                return self.convert("fpext" if dtype.itemsize == 8 else "fptrunc", dtype)
            return self.convert("sitofp" if source.kind == "i" else "uitofp", dtype)
        if source.kind == "f":
            # Out of range, the result is poison, which could slip past a later bounds check.
            whole = self.convert("fptosi" if dtype.kind == "i" else "fptoui", dtype)
            return whole.derive(f"freeze {whole}")
        if source == BOOL or source.itemsize < dtype.itemsize:
            return self.convert("sext" if source.kind == "i" else "zext", dtype)
        return self.convert("trunc" if source.itemsize > dtype.itemsize else "bitcast", dtype)

    def splat(self, lanes: int) -> Reg:
        if lanes == 1:
            return self
        empty = f"{type_name(self.dtype, lanes)} poison"
        first = self.f.value(f"insertelement {empty}, {self}, i32 0", self.dtype, lanes)
        return first.derive(f"shufflevector {first}, {empty}, <{lanes} x i32> zeroinitializer")

    def pick(self, positions: Sequence[int], fill: float = 0) -> Reg:
        """Select SIMD lanes by position. Positions past the end give `fill`."""
        if len(positions) == 1:
            return self.f.value(f"extractelement {self}, i32 {positions[0]}", self.dtype)
        return self.mix(self.like(fill), [min(i, self.lanes) for i in positions])

    def mix(self, other: Reg, positions: Sequence[int]) -> Reg:
        """Select SIMD lanes from this vector followed by `other`."""
        order = ", ".join(f"i32 {i}" for i in positions)
        text = f"shufflevector {self}, {other}, <{len(positions)} x i32> <{order}>"
        return self.f.value(text, self.dtype, len(positions))


class Pointer:
    """A place in memory."""

    def __init__(self, f: Function, name: str, dtype: DType) -> None:
        self.f, self.name, self.dtype = f, name, dtype
        self._stored = UINT8 if dtype == BOOL else dtype

    def __add__(self, elements: Reg | int) -> Pointer:
        if isinstance(elements, int) and not elements:
            return self
        offset = elements if isinstance(elements, Reg) else f"i64 {elements}"
        text = f"getelementptr {type_name(self._stored)}, ptr {self.name}, {offset}"
        return Pointer(self.f, self.f.assign(text), self.dtype)

    def load(self, lanes: int = 1, stride: int = 1) -> Reg:
        if stride == 0 and lanes > 1:
            return self.load().splat(lanes)
        if lanes > 1 and 1 < stride <= MAX_DENSE_STRIDE:
            return self._load_with_gaps(lanes, stride)
        type_ = type_name(self._stored, lanes)
        if stride == 1 or lanes == 1:
            text = f"load {type_}, ptr {self.name}, align {self.dtype.itemsize}"
        else:
            name, places = self._spread(lanes, stride)
            text = self.f.intrinsic(type_, f"masked.gather.{name}", *places, f"{type_} poison")
        return self.f.value(text, self._stored, lanes).cast(self.dtype)

    def _load_with_gaps(self, lanes: int, stride: int) -> Reg:
        """Load two halves that overlap, since only a power of two is loaded in one piece."""
        span = (lanes - 1) * stride + 1
        half = 1 << (span - 1).bit_length() - 1
        positions = [i if i < half else i + 2 * half - span for i in range(0, span, stride)]
        return self.load(half).mix((self + (span - half)).load(half), positions)

    def store(self, value: Reg, stride: int = 1) -> None:
        value = value.cast(self._stored)
        if stride == 1 or value.lanes == 1:
            self.f.line(f"store {value}, ptr {self.name}, align {self.dtype.itemsize}")
        else:
            name, places = self._spread(value.lanes, stride)
            self.f.line(self.f.intrinsic("void", f"masked.scatter.{name}", str(value), *places))

    def prefetch(self) -> None:
        """Ask the processor to bring this place into cache. It need not lie within any array."""
        to_read, nearest_cache, data = "i32 0", "i32 3", "i32 1"
        place = f"ptr {self.name}"
        self.f.line(self.f.intrinsic("void", "prefetch.p0", place, to_read, nearest_cache, data))

    def _spread(self, lanes: int, stride: int) -> tuple[str, list[str]]:
        """Return the intrinsic's name suffix and the address arguments of a gather or scatter."""
        places = self + self.f.ramp(lanes, stride)
        kind = "f" if self.dtype.kind == "f" else "i"
        name = f"v{lanes}{kind}{self.dtype.itemsize * 8}.v{lanes}p0"
        everywhere = self.f.literal(True, BOOL, lanes)
        return name, [
            f"<{lanes} x ptr> {places.name}",
            f"i32 {self.dtype.itemsize}",
            str(everywhere),
        ]


class Counter(NamedTuple):
    """A cursor that loads its own position, so that a range needs no memory."""

    position: Reg

    def __add__(self, elements: Any) -> Counter:
        return Counter(self.position + elements)

    def load(self, lanes: int = 1, stride: int = 1) -> Reg:
        ramp = self.position.f.ramp(lanes, stride)
        return self.position.splat(lanes) + ramp


class Literal(NamedTuple):
    """A cursor that loads the same number at every position."""

    f: Function
    value: Any
    dtype: DType

    def load(self, lanes: int = 1, stride: int = 1) -> Reg:
        return self.f.literal(self.value, self.dtype, lanes)


Cursor = Any  # A Pointer, a Counter or a Literal.


def moved(cursors: Sequence[Cursor], axis: Axis, steps: Reg | int) -> list[Cursor]:
    return [c + steps * s if s else c for c, s in zip(cursors, axis.strides, strict=True)]


class Function:
    """The body of one LLVM function, written from top to bottom.

    `declarations` collects the declarations of the intrinsics that the module calls.
    """

    def __init__(self, machine: VectorUnit, declarations: dict[str, str]) -> None:
        self.machine, self._declarations = machine, declarations
        self._lines = ["entry:"]
        self._block = "entry"
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._lines)

    def text(self, signature: str) -> str:
        return "\n".join([f"define {signature} #0 {{", *self._lines, "}"])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def assign(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.line(f"{name} = {text}")
        return name

    def intrinsic(self, result: str, name: str, *arguments: str) -> str:
        """Return the text of a call to an intrinsic. Each argument begins with its type."""
        if name not in self._declarations:
            types = (x[: x.index("> ") + 1] if x[0] == "<" else x.split()[0] for x in arguments)
            self._declarations[name] = f"declare {result} @llvm.{name}({', '.join(types)})"
        return f"call {result} @llvm.{name}({', '.join(arguments)})"

    def value(self, text: str, dtype: DType, lanes: int = 1) -> Reg:
        return Reg(self, self.assign(text), dtype, lanes)

    def literal(self, value: Any, dtype: DType, lanes: int = 1) -> Reg:
        text = _literal(value, dtype)
        each = ", ".join([f"{type_name(dtype)} {text}"] * lanes)
        return Reg(self, text if lanes == 1 else f"<{each}>", dtype, lanes)

    def ramp(self, lanes: int, stride: int) -> Reg:
        steps = ", ".join(f"i64 {i * stride}" for i in range(lanes))
        return Reg(self, "0" if lanes == 1 else f"<{steps}>", INT64, lanes)

    def scratch(self, count: int, dtype: DType) -> Pointer:
        name = f"%v{next(self._numbers)}"
        self._lines.insert(1, f"{name} = alloca [{count} x {type_name(dtype)}], align 64")
        return Pointer(self, name, dtype)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self.line(f"{label}:")
        self._block = label

    def when(self, condition: Reg, line: str) -> None:
        """Emit `line` under a condition. Execution then continues, unless the line returns."""
        body, after = self._label(), self._label()
        self.line(f"br {condition}, label %{body}, label %{after}")
        self._start(body)
        self.line(line)
        if not line.startswith("ret"):
            self.line(f"br label %{after}")
        self._start(after)

    def first_status(self, calls: Sequence[str]) -> Reg:
        """Emit calls that stop at the first non-zero status, and return that status."""
        done, arrivals = self._label(), []
        for text in calls:
            status, following = self.value(text, INT32), self._label()
            self.line(f"br {status.equals(0)}, label %{following}, label %{done}")
            arrivals.append(f"[{status.name}, %{self._block}]")
            self._start(following)
        self.line(f"br label %{done}")
        arrivals.append(f"[0, %{self._block}]")
        self._start(done)
        return self.value(f"phi i32 {', '.join(arrivals)}", INT32)

    @contextmanager
    def loop(self, count: int, carried: list[Reg]) -> Iterator[Reg | int]:
        """Repeat the block `count` > 0 times. The block may replace entries of `carried`."""
        if count == 1:
            yield 0
            return
        before, body, after = self._block, self._label(), self._label()
        self.line(f"br label %{body}")
        self._start(body)
        position = len(self._lines)
        initial = [self.literal(0, INT64), *carried]
        phis = [Reg(self, f"%v{next(self._numbers)}", x.dtype, x.lanes) for x in initial]
        carried[:] = phis[1:]
        yield phis[0]
        following = phis[0] + 1
        self._lines[position:position] = [
            f"{phi.name} = phi {type_name(phi.dtype, phi.lanes)} "
            f"[{first.name}, %{before}], [{last.name}, %{self._block}]"
            for phi, first, last in zip(phis, initial, [following, *carried], strict=True)
        ]
        self.line(f"br {following < count}, label %{body}, label %{after}")
        self._start(after)

    @contextmanager
    def nest(
        self, axes: Sequence[Axis], cursors: Sequence[Cursor], carried: list[Reg] | None = None
    ) -> Iterator[list[Cursor]]:
        """Loop over `axes`, the first outermost, and yield the cursors of the innermost body."""
        with ExitStack() as loops:
            for axis in axes:
                step = loops.enter_context(self.loop(axis.size, carried or []))
                cursors = moved(cursors, axis, step)
            yield list(cursors)

    def chunks(
        self, axis: Axis, width: int, cursors: Sequence[Cursor], carried: list[Reg] | None = None
    ) -> Iterator[tuple[list[Cursor], int]]:
        """Loop over an axis in chunks of `width`, then the remainder. Yield cursors and widths."""
        whole, rest = divmod(axis.size, width)
        if whole:
            outer = Axis(whole, tuple(stride * width for stride in axis.strides))
            with self.nest([outer], cursors, carried) as at:
                yield at, width
        if rest:
            yield moved(cursors, axis, whole * width), rest
