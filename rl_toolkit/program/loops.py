"""A loop as one instruction. `repeat` returns a tuple of results, and `part` extracts one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rl_toolkit.program.ir import BOOL, Builder, Params, Primitive, Program, Symbol, Type, assertion
from rl_toolkit.program.shaping import concatenate, reshape, window

T = TypeVar("T")


class Loop(NamedTuple):
    """The static parameters of a loop, as in `jax.lax.scan`.

    The body takes the carries, one row of each sequence, then the loop invariants. It returns the
    new carries, then output rows. The loop returns the last carries, then the stacked rows.
    """

    body: Program
    n_carries: int
    n_sequences: int
    length: int
    reverse: bool = False

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """Split the operands into carries, sequences and loop invariants."""
        middle = self.n_carries + self.n_sequences
        return operands[: self.n_carries], operands[self.n_carries : middle], operands[middle:]

    @property
    def results(self) -> list[Type]:
        types = self.body.types
        carries, rows = self.body.outputs[: self.n_carries], self.body.outputs[self.n_carries :]
        stacks = [Type((self.length, *types[i].shape), types[i].dtype) for i in rows]
        return [*(types[i] for i in carries), *stacks]

    def unroll(
        self,
        operands: Sequence[T],
        apply: Callable[..., T],
        row: Callable[[T, int], T],
        stack: Callable[[Sequence[T]], T],
    ) -> tuple[T, ...]:
        """Run the loop step by step, calling `apply` for every instruction of the body."""
        (carries, sequences, fixed), rows = self.split(operands), []
        for t in range(self.length)[:: -1 if self.reverse else 1]:
            given = self.body.evaluate([*carries, *(row(x, t) for x in sequences), *fixed], apply)
            carries = given[: self.n_carries]
            rows.append(given[self.n_carries :])
        return *carries, *map(stack, zip(*rows[:: -1 if self.reverse else 1], strict=True))


def on_arrays(op: Primitive, operands: Sequence[Any], params: Params) -> Any:
    """Apply one primitive with its NumPy kernel."""
    result = op.kernel(*operands, *params)
    return result if op is repeat else np.asarray(result)


repeat: Primitive = Primitive(
    "repeat",
    None,
    infer=lambda *_: Type((), BOOL),  # A tuple of results has no type of its own.
    kernel=lambda *xs: xs[-1].unroll(xs[:-1], on_arrays, lambda x, t: x[t, ...], np.stack),
)
part: Primitive = Primitive(
    "part", 1, infer=lambda bundle, i, type_: type_, kernel=lambda bundle, i, type_: bundle[i]
)


def record_loop(builder: Builder, loop: Loop, operands: Sequence[Symbol]) -> list[Symbol]:
    bundle = builder.record(repeat, operands, (loop,))
    return [builder.record(part, [bundle], (i, type_)) for i, type_ in enumerate(loop.results)]


def checks_in(program: Program) -> Iterator[Params]:
    """Yield the error class and message of every assertion in order, including those in loops."""
    for op, _, params, _ in program.instructions:
        if op is assertion:
            yield params
        elif op is repeat:
            yield from checks_in(params[0].body)


def unroll_loops(program: Program) -> Program:
    """Return the same program with every loop unrolled."""
    builder = Builder()

    def row(x: Symbol, t: int) -> Symbol:
        return reshape(window(x, (range(t, t + 1), *map(range, x.shape[1:]))), x.shape[1:])

    def stack(rows: Sequence[Symbol]) -> Symbol:
        return concatenate(*(reshape(x, (1, *x.shape)) for x in rows), 0)

    def apply(op: Primitive, operands: Sequence[Any], params: Params) -> Any:
        if op is repeat:
            return params[0].unroll(operands, apply, row, stack)
        return operands[0][params[0]] if op is part else builder.record(op, operands, params)

    return builder.rewrite(program, apply)
