"""Turns a program into loops. Views and short elementwise chains stay inside expressions."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rl_toolkit.errors import InputError
from rl_toolkit.interop.c import syntax
from rl_toolkit.interop.c.syntax import Code, flat_index, linear_index, type_name, without_brackets
from rl_toolkit.program.ir import BOOL, Array, Instruction, Program, Shape, Type
from rl_toolkit.program.loops import on_arrays

Index = Sequence[str]
Element = Callable[[Index], str]
_LONGEST = 60  # Characters in an expression, past which its value is stored.


@dataclass(frozen=True)
class Value:
    """A tensor in the generated code.

    Attributes:
        at: Returns the C expression for one element.
        array: Returns the name of a contiguous array that holds the tensor, if there is one.
        computes: Whether reading an element costs arithmetic.
        known: The values, if they are constant.
        hint: The path of the weight that the values come from, to name their array.
    """

    type: Type
    at: Element
    array: Callable[[], str] | None = None
    computes: bool = False
    known: Array | None = None
    hint: str = ""


def in_array(name: Callable[[], str], type_: Type) -> Value:
    return Value(type_, lambda index: f"{name()}[{flat_index(type_.shape, index)}]", name)


class Renderer:
    def __init__(self, code: Code) -> None:
        self._code = code

    def known(self, values: Array, hint: str = "") -> Value:
        type_ = Type(values.shape, values.dtype)
        if values.size and (values != values.flat[0]).any():
            name = functools.cache(lambda: self._code.constant(hint or "table", values))
            return replace(in_array(name, type_), known=values, hint=hint)
        text = syntax.literal(np.asarray(values.flat[0] if values.size else 0, values.dtype))
        text = f"({text})" if text[0] == "-" else text
        return Value(type_, lambda _: text, known=values, hint=hint)

    def render(self, program: Program, inputs: Sequence[Value]) -> list[Value]:
        """Write the program's loops.

        Assertions are left out, along with whatever only they read.
        """
        first, uses = len(inputs), collections.Counter(program.outputs)
        for i, instruction in reversed(list(enumerate(program.instructions, first))):
            uses.update(instruction.operands if uses[i] else ())
        values = dict(enumerate(inputs))
        for i, instruction in enumerate(program.instructions, first):
            if uses[i]:
                value = self._instruction(instruction, [values[k] for k in instruction.operands])
                index = ["i"] * len(value.type.shape)
                unwieldy = value.computes and len(value.at(index)) > _LONGEST
                values[i] = self._ready(value) if uses[i] > 1 or unwieldy else value
        return [values[i] for i in program.outputs]

    def write(self, value: Value, name: str, cast: str = "") -> None:
        self._code.block()
        self._fill(name, value.type.shape, value, list, cast)

    def _fill(
        self, name: str, shape: Shape, value: Value, moved: Callable[[Index], Index], cast: str = ""
    ) -> None:
        with self._code.loops(value.type.shape) as index:
            element = cast + value.at(index) if cast else without_brackets(value.at(index))
            self._code.line(f"{name}[{flat_index(shape, moved(index))}] = {element};")

    def _new(self, type_: Type, remark: str = "") -> tuple[str, Value]:
        self._code.block(remark)
        name = self._code.temporary(type_)
        return name, in_array(lambda: name, type_)

    def _stored(self, value: Value) -> Value:
        name, stored = self._new(value.type)
        self._fill(name, value.type.shape, value, list)
        return stored

    def _ready(self, value: Value) -> Value:
        """Store a computed value in an array, for a reader that needs it more than once."""
        return self._stored(value) if value.computes else value

    def _instruction(self, instruction: Instruction, xs: list[Value]) -> Value:
        op, _, params, type_ = instruction
        if all(x.known is not None for x in xs) and op.name != "broadcast":
            hint = max(xs, key=lambda x: (bool(x.hint), x.type.size)).hint if xs else ""
            if hint and op.elementwise and op.name != "cast":
                hint = hint.rpartition(".")[0] + ".derived"
            return self.known(on_arrays(op, [x.known for x in xs], params), hint)
        if op.elementwise or op.name == "broadcast":
            return self._elementwise(instruction, xs)
        if rule := getattr(self, f"_{op.name}", None):
            value: Value = rule(type_, *xs, *params)
            return value
        raise InputError(f"The model uses `{op.name}`, which cannot be exported.")

    def _elementwise(self, instruction: Instruction, xs: list[Value]) -> Value:
        op, type_, dtype = instruction.op, instruction.type, xs[-1].type.dtype
        xs = [x if x.type.size == type_.size else self._ready(x) for x in xs]

        def at(index: Index) -> str:
            operands = [x.at(_within(x.type.shape, index)) for x in xs]
            if op.name == "broadcast":
                return operands[0]
            if op.name == "cast":
                return syntax.converted(operands[0], dtype, type_.dtype)
            if (text := syntax.operation(op, operands, dtype)) is None:
                raise InputError(f"The model uses `{op.name}`, which cannot be exported.")
            return text

        return Value(type_, at, computes=op.name != "broadcast" or xs[0].computes)

    def _reshape(self, type_: Type, x: Value, shape: Shape) -> Value:
        old, new = ([i for i, n in enumerate(s) if n != 1] for s in (x.type.shape, shape))
        if x.array or [x.type.shape[i] for i in old] != [shape[i] for i in new]:
            array = x.array or self._stored(x).array
            assert array
            return in_array(array, type_)
        axes = dict(zip(old, new, strict=True))
        ranks = range(len(x.type.shape))
        return _view(type_, x, lambda index: [index[axes[i]] if i in axes else "0" for i in ranks])

    def _transpose(self, type_: Type, x: Value, order: Shape) -> Value:
        return _view(type_, x, lambda index: [index[i] for i in np.argsort(order)])

    def _window(self, type_: Type, x: Value, spans: Sequence[range]) -> Value:
        return _view(type_, x, functools.partial(_along, spans))

    def _take(self, type_: Type, x: Value, rows: Value) -> Value:
        x, rows, rank = self._ready(x), self._ready(rows), len(rows.type.shape)

        def moved(index: Index) -> Index:
            return [f"row({rows.at(index[:rank])}, {x.type.shape[0]})", *index[rank:]]

        return replace(_view(type_, x, moved), computes=True)

    def _embed(self, type_: Type, x: Value, spans: Sequence[range], shape: Shape) -> Value:
        name, result = self._new(type_)
        self._fill(name, shape, Value(type_, lambda _: "0"), list)
        self._fill(name, shape, x, functools.partial(_along, spans))
        return result

    def _concatenate(self, type_: Type, *arguments: Value | int) -> Value:
        (name, result), axis, start = self._new(type_), arguments[-1], 0
        assert isinstance(axis, int)
        for part in arguments:
            if isinstance(part, Value):
                spans = [range(start * (i == axis), n) for i, n in enumerate(type_.shape)]
                self._fill(name, type_.shape, part, functools.partial(_along, spans))
                start += part.type.shape[axis]
        return result

    def _totals(
        self,
        type_: Type,
        inner: Shape,
        term: Callable[[Index, Index], str],
        remark: str = "",
    ) -> Value:
        """Return a value whose elements are each the sum of `term` over the inner indices."""
        (name, result), code = self._new(type_, remark), self._code
        with code.loops(type_.shape, scoped=True) as index:
            code.line(f"{type_name(type_.dtype)} sum = 0;")
            with code.loops(inner) as more:
                code.line(f"sum += {term(index, more)};")
            code.line(f"{name}[{flat_index(type_.shape, index)}] = sum;")
        return result

    def _sum(self, type_: Type, x: Value, axes: Shape) -> Value:
        inner = tuple(n if i in axes else 1 for i, n in enumerate(x.type.shape))
        return self._totals(type_, inner, lambda a, b: without_brackets(x.at(_merged(a, b))))

    def _cumsum(self, type_: Type, x: Value, axis: int) -> Value:
        def term(index: Index, more: Index) -> str:
            element = x.at([*index[:axis], more[0], *index[axis + 1 :]])
            return element if more[0] == "0" else f"{more[0]} <= {index[axis]} ? {element} : 0"

        x = self._ready(x)
        return self._totals(type_, (x.type.shape[axis],), term)

    def _matmul(self, type_: Type, a: Value, b: Value, flip_a: bool, flip_b: bool) -> Value:
        def term(index: Index, more: Index) -> str:
            (*batch, i, j), (k,) = index, more
            left = a.at([*batch, k, i] if flip_a else [*batch, i, k])
            return f"{left} * {b.at([*batch, j, k] if flip_b else [*batch, k, j])}"

        a, b, depth = self._ready(a), self._ready(b), a.type.shape[-2 if flip_a else -1]
        return self._totals(type_, (depth,), term, f"A product, from {depth} to {type_.shape[-1]}.")

    def _conv(self, type_: Type, x: Value, w: Value, stride: Shape) -> Value:
        def term(index: Index, more: Index) -> str:
            pixel = (linear_index((stride[i], index[2 + i]), (1, more[1 + i])) for i in range(2))
            return f"{x.at([index[0], more[0], *pixel])} * {w.at([index[1], *more])}"

        x, w = self._ready(x), self._ready(w)
        return self._totals(type_, w.type.shape[1:], term, f"A convolution, to {type_.shape[1:]}.")

    def _extreme(self, type_: Type, x: Value, axes: Shape, beats: str) -> Value:
        (name, result), code = self._new(type_), self._code
        kind = "int" if type_.dtype == BOOL else type_name(type_.dtype)
        inner = tuple(n if i in axes else 1 for i, n in enumerate(x.type.shape))
        with code.loops(type_.shape, scoped=True) as index:
            code.line(f"{kind} best = {without_brackets(x.at(index))};")
            with code.loops(inner) as more:
                code.line(f"const {kind} x = {without_brackets(x.at(_merged(index, more)))};")
                code.line(f"best = x {beats} best ? x : best;")
            code.line(f"{name}[{flat_index(type_.shape, index)}] = best;")
        return result

    _max = functools.partialmethod(_extreme, beats=">")
    _min = functools.partialmethod(_extreme, beats="<")

    def _argsort(self, type_: Type, x: Value) -> Value:
        """Sort by counting, for each element, the elements that come before it."""

        def precedes(index: Index, more: Index) -> str:
            mine, other = x.at(index), x.at([*index[:-1], *more])
            if mine == other:
                return f"{more[0]} < {index[-1]}"
            return f"{more[0]} < {index[-1]} ? {other} <= {mine} : {other} < {mine}"

        x = self._ready(x)
        ranks = self._totals(type_, type_.shape[-1:], precedes)
        name, result = self._new(type_)
        self._fill(name, type_.shape, Value(type_, lambda _: "0"), list)
        own = Value(type_, lambda index: index[-1])
        self._fill(name, type_.shape, own, lambda index: [*index[:-1], ranks.at(index)])
        return result


def _view(type_: Type, x: Value, moved: Callable[[Index], Index]) -> Value:
    return Value(type_, lambda index: x.at(moved(index)), computes=x.computes)


def _within(shape: Shape, index: Index) -> Index:
    """Convert an index of the result to one of a broadcast operand."""
    own = index[len(index) - len(shape) :]
    return [i if n > 1 else "0" for n, i in zip(shape, own, strict=True)]


def _along(spans: Sequence[range], index: Index) -> Index:
    return [linear_index((x.step, i), (x.start, "1")) for x, i in zip(spans, index, strict=True)]


def _merged(outer: Index, inner: Index) -> Index:
    return [a if b == "0" else b for a, b in zip(outer, inner, strict=True)]
