"""Decides which elementwise steps share a loop."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rl_toolkit.program import elementwise
from rl_toolkit.program.ir import Builder, Params, Primitive, Program, Shape, Symbol
from rl_toolkit.program.shaping import concatenate

# The elementwise rule by which each reduction combines two elements.
COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}
_LONG = frozenset(["exp", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "uniform"])
# LLVM's time grows with the square of a loop's length, so a long chain becomes several loops.
_LONGEST = 160


class Fusion(NamedTuple):
    """The result of loop fusion.

    Attributes:
        groups: The values that each launch computes, keyed by its last value.
        readers: The groups that read each value. The number after the last value means the outputs.
    """

    groups: dict[int, list[int]]
    readers: dict[int, set[int]]


def length_of(name: str) -> int:
    """Return roughly how many machine instructions an elementwise primitive needs."""
    return 20 if name in _LONG else 1


def fuse(program: Program) -> Fusion:
    """Put each elementwise value into the first loop that reads it, if that loop has its shape.

    Every other reader runs later, so the order always stays valid.
    """
    types, first = program.types, len(program.inputs)
    readers: dict[int, set[int]] = {value: {len(types)} for value in program.outputs}
    shapes: dict[int, Shape] = {}
    groups: dict[int, list[int]] = {}
    lengths: dict[int, int] = {}
    for value in reversed(range(first, len(types))):
        op, operands, _, type_ = program.instructions[value - first]
        home = min(readers.setdefault(value, set()), default=value)
        if not (op.elementwise and shapes.get(home) == type_.shape and lengths[home] < _LONGEST):
            home = value
            if op.elementwise or op.name in COMBINE:
                shapes[home] = type_.shape if op.elementwise else types[operands[0]].shape
        groups.setdefault(home, []).append(value)
        lengths[home] = lengths.get(home, 0) + length_of(op.name)
        for operand in operands:
            readers.setdefault(operand, set()).add(home)
    return Fusion({last: groups[last][::-1] for last in sorted(groups)}, readers)


_MAX_PARTS = 16


def fuse_stack_reductions(program: Program) -> Program:
    """Rewrite a reduction across a stack, as in pooling, so that the stack is never built."""
    builder, stacks = Builder(), dict[tuple[int, Params], Sequence[Symbol]]()

    def apply(op: Primitive, operands: Sequence[Symbol], params: Params) -> Symbol:
        if op.name in COMBINE and (parts := stacks.get((operands[0].index, params[0]))):
            return functools.reduce(getattr(elementwise, COMBINE[op.name]), parts)
        result = builder.record(op, operands, params)
        few = op is concatenate and len(operands) <= _MAX_PARTS
        if few and all(x.shape[params[0]] == 1 for x in operands):
            stacks[result.index, params] = operands
        return result

    inputs = list(map(builder.input, program.inputs))
    return builder.finish(program.evaluate(inputs, apply), inputs)[0]
