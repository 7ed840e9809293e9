"""Decides which elementwise steps share a loop."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rl_toolkit.program import elementwise
from rl_toolkit.program.ir import Builder, Params, Primitive, Program, Shape, Symbol
from rl_toolkit.program.shaping import concatenate, reshape, take, transpose, window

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


def prepare_for_fusion(program: Program) -> Program:
    """Return an equivalent program in which more steps can share a loop."""
    return _move_before_widening(_fuse_stack_reductions(program))


def _move_before_widening(program: Program) -> Program:
    """Rearrange bytes before their cast and scaling, so that shifts and pooling read the pixels."""
    builder, widened = Builder(), dict[int, tuple[Primitive, Sequence[Symbol], Params]]()

    def moved(move: Primitive, x: Symbol, rows: Sequence[Symbol], how: Params) -> Symbol:
        if x.index not in widened:
            return builder.record(move, [x, *rows], how) if x.shape else x
        op, operands, params = widened[x.index]
        return apply(op, [moved(move, y, rows, how) for y in operands], params)

    def apply(op: Primitive, operands: Sequence[Symbol], params: Params) -> Symbol:
        if op in (window, take, reshape, transpose) and operands[0].index in widened:
            return moved(op, operands[0], operands[1:], params)
        result, arrays = builder.record(op, operands, params), [x for x in operands if x.shape]
        widens = op.name == "cast" and arrays and arrays[0].dtype.itemsize == 1
        scales = op.name in ("mul", "div") and len(arrays) == 1 and arrays[0].index in widened
        if widens or scales:
            widened[result.index] = op, operands, params
        return result

    return builder.rewrite(program, apply)


_MAX_PARTS = 16


def _fuse_stack_reductions(program: Program) -> Program:
    """Rewrite a reduction across a stack, as in pooling, so that the stack is never built."""
    builder, stacks = Builder(), dict[tuple[int, Params], Sequence[Symbol]]()
    # Steps cannot fuse across a reshape, so the parts are combined as they were before it.
    before_reshape: dict[int, Symbol] = {}

    def reshaped(x: Symbol, shape: Shape) -> Symbol:
        source = before_reshape.get(x.index, x)
        result = source if source.shape == shape else reshape(source, shape)
        before_reshape[result.index] = source
        return result

    def apply(op: Primitive, operands: Sequence[Symbol], params: Params) -> Symbol:
        if op is reshape:
            return reshaped(operands[0], params[0])
        if op.name in COMBINE and (parts := stacks.get((operands[0].index, params[0]))):
            shape = before_reshape.get(parts[0].index, parts[0]).shape
            combine = getattr(elementwise, COMBINE[op.name])
            total = functools.reduce(combine, (reshaped(x, shape) for x in parts))
            return reshaped(total, parts[0].shape)
        result = builder.record(op, operands, params)
        few = op is concatenate and len(operands) <= _MAX_PARTS
        if few and all(x.shape[params[0]] == 1 for x in operands):
            stacks[result.index, params] = operands
        return result

    return builder.rewrite(program, apply)
