"""A program is a list of primitive operations on arrays whose shapes are all known."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
DType = np.dtype[Any]
Array = np.ndarray[Any, Any]
Params = tuple[Any, ...]  # A primitive's static parameters, such as axes.

BOOL: DType = np.dtype(bool)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
DTYPES = frozenset(
    [BOOL, FLOAT32, FLOAT64, *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))]
)


def numbers_in(array: Array) -> Array:
    """Convert an array of objects, such as a row of a table, to a numeric dtype if possible."""
    if array.dtype != object or not all(hasattr(x, "__float__") for x in array.flat):
        return array
    plain = np.array(array.tolist())
    return plain.astype(FLOAT64) if plain.dtype == object else plain


class Type(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Primitive:
    """One operation. Each of its rules takes the operands first, then the static parameters.

    Attributes:
        arity: The number of arguments that are operands. None means all but the last.
        infer: The rule that computes the result's shape and dtype.
        kernel: The reference implementation in NumPy.
        derivative: Maps `(operand index, cotangent, output, *arguments)` to that operand's
            cotangent.
    """

    name: str
    arity: int | None
    infer: Callable[..., Type]
    kernel: Callable[..., Any]
    derivative: Callable[..., Symbol] | None = None
    elementwise: bool = False

    def __call__(self, *arguments: Any) -> Symbol:
        """Record this primitive. A Python number takes the dtype of the last symbol."""
        count = len(arguments) - 1 if self.arity is None else self.arity
        like = [x for x in arguments[:count] if isinstance(x, Symbol)][-1]
        operands = [
            x if isinstance(x, Symbol) else like.builder.constant(x, like.dtype)
            for x in arguments[:count]
        ]
        return like.builder.record(self, operands, arguments[count:])

    def __repr__(self) -> str:
        return self.name


def each(*rules: Callable[..., Symbol]) -> Callable[..., Symbol]:
    """Combine one derivative rule per operand into a primitive's `derivative`."""
    return lambda which, *arguments: rules[which](*arguments)


# The value is held as bytes, so that NaN equals itself and -0.0 differs from 0.0.
constant = Primitive(
    "constant",
    0,
    infer=lambda raw, dtype: Type((), dtype),
    kernel=lambda raw, dtype: np.frombuffer(raw, dtype).reshape(()),
)


def _assert(ok: Array, error: type[Exception], message: str) -> Array:
    if not ok:
        raise error(message)
    return ok


assertion = Primitive("assertion", 1, infer=lambda ok, error, message: ok, kernel=_assert)


class Instruction(NamedTuple):
    op: Primitive
    operands: tuple[int, ...]
    params: Params
    type: Type


class Program:
    """An immutable list of instructions, compared by structure.

    Values are numbered: the inputs come first, then one value per instruction.
    """

    __slots__ = ("_hash", "inputs", "instructions", "outputs")

    def __init__(
        self, inputs: Sequence[Type], instructions: Sequence[Instruction], outputs: Sequence[int]
    ) -> None:
        self.inputs = tuple(inputs)
        self.instructions = tuple(instructions)
        self.outputs = tuple(outputs)
        self._hash = hash((self.inputs, self.instructions, self.outputs))

    @property
    def types(self) -> list[Type]:
        return [*self.inputs, *(instruction.type for instruction in self.instructions)]

    def evaluate(self, inputs: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
        """Run the program, calling `apply(op, operands, params)` for every instruction."""
        values = list(inputs)
        for op, operands, params, _ in self.instructions:
            values.append(apply(op, [values[i] for i in operands], params))
        return [values[i] for i in self.outputs]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Program)
            and self.inputs == other.inputs
            and self.outputs == other.outputs
            and self.instructions == other.instructions
        )

    def __repr__(self) -> str:
        lines = [f"%{i}: {type_} = input" for i, type_ in enumerate(self.inputs)]
        for i, (op, operands, params, type_) in enumerate(self.instructions, len(self.inputs)):
            arguments = ", ".join([*(f"%{j}" for j in operands), *map(repr, params)])
            lines.append(f"%{i}: {type_} = {op}({arguments})")
        return "\n".join([*lines, "return " + ", ".join(f"%{i}" for i in self.outputs)])


class Symbol:
    """A value in a program that is being built."""

    __slots__ = ("builder", "dtype", "index", "shape")

    def __init__(self, builder: Builder, index: int, type_: Type) -> None:
        self.builder = builder
        self.index = index
        self.shape, self.dtype = type_

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)


class Builder:
    """Records a program. Common subexpressions are merged and dead code is dropped."""

    def __init__(self) -> None:
        self._entries: list[Instruction | Type] = []
        self._known: dict[Instruction, int] = {}

    def input(self, type_: Type) -> Symbol:
        self._entries.append(type_)
        return Symbol(self, len(self._entries) - 1, type_)

    def constant(self, value: object, dtype: DType) -> Symbol:
        return self.record(constant, [], (np.asarray(value, dtype).tobytes(), dtype))

    def record(self, op: Primitive, operands: Sequence[Symbol], params: Params) -> Symbol:
        type_ = op.infer(*(x.type for x in operands), *params)
        instruction = Instruction(op, tuple(x.index for x in operands), params, type_)
        index = self._known.setdefault(instruction, len(self._entries))
        if index == len(self._entries):
            self._entries.append(instruction)
        return Symbol(self, index, type_)

    def rewrite(self, program: Program, apply: Callable[..., Any]) -> Program:
        """Return a program with the same inputs, in which `apply` records each instruction."""
        inputs = list(map(self.input, program.inputs))
        return self.finish(program.evaluate(inputs, apply), inputs)[0]

    def finish(
        self, outputs: Sequence[Symbol], required: Sequence[Symbol], optional: Sequence[Symbol] = ()
    ) -> tuple[Program, list[int]]:
        """Return the program, and the positions in `optional` of the inputs that it reads.

        The program's inputs are `required`, followed by the `optional` inputs that it reads.
        """
        live = {x.index for x in outputs}
        kept: list[tuple[int, Instruction]] = []
        for index, entry in reversed(list(enumerate(self._entries))):
            if isinstance(entry, Instruction) and (index in live or entry.op is assertion):
                live.update(entry.operands)
                kept.append((index, entry))
        used = [i for i, x in enumerate(optional) if x.index in live]
        inputs = [*required, *(optional[i] for i in used)]
        number = {x.index: i for i, x in enumerate(inputs)}
        instructions = []
        for index, entry in reversed(kept):
            instructions.append(entry._replace(operands=tuple(number[i] for i in entry.operands)))
            number[index] = len(number)
        types = [x.type for x in inputs]
        return Program(types, instructions, [number[x.index] for x in outputs]), used
