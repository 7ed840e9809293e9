"""Restates a program in steps that fuse better, and that give the same values."""

import functools
from collections.abc import Sequence

from rl_toolkit.devices.native.fusion import COMBINE
from rl_toolkit.program import elementwise
from rl_toolkit.program.ir import Builder, Params, Primitive, Program, Symbol
from rl_toolkit.program.shaping import concatenate

_MOST_PARTS = 16


def without_stacks(program: Program) -> Program:
    """A reduction across a stack, as in pooling, combines its parts and never builds it."""
    builder, stacks = Builder(), dict[tuple[int, Params], Sequence[Symbol]]()

    def apply(op: Primitive, operands: Sequence[Symbol], params: Params) -> Symbol:
        if op.name in COMBINE and (parts := stacks.get((operands[0].index, params[0]))):
            return functools.reduce(getattr(elementwise, COMBINE[op.name]), parts)
        result = builder.record(op, operands, params)
        few = op is concatenate and len(operands) <= _MOST_PARTS
        if few and all(x.shape[params[0]] == 1 for x in operands):
            stacks[result.index, params] = operands
        return result

    inputs = list(map(builder.input, program.inputs))
    return builder.finish(program.evaluate(inputs, apply), inputs)[0]
