"""`scan`. Eagerly it is a Python loop, and in a trace one instruction, whatever its length."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.context import context
from rl_toolkit.autodiff.functions import stack
from rl_toolkit.autodiff.loop_tracing import Step, traced_loop
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, at_home, bind, tensor
from rl_toolkit.autodiff.trees import Outline, Tree
from rl_toolkit.devices import CPU, Device
from rl_toolkit.errors import InputError, brief
from rl_toolkit.program.ir import Params, Primitive, Program
from rl_toolkit.program.loops import Loop, part, repeat


class _Form:
    """How the tensors of a tree nest. None may stand anywhere."""

    def __init__(self, tree: Tree) -> None:
        leaves: list[Tree] = []
        self.outline: Outline = trees.flatten(tree, leaves)
        self.leaves = [x for x in leaves if x is not None]
        self.gaps = [x is None for x in leaves]

    def filled(self, tensors: Sequence[Tensor]) -> Tree:
        given = iter(tensors)
        return trees.unflatten(self.outline, (None if gap else next(given) for gap in self.gaps))


def scan(
    f: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    xs: Tree,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`. Gives the last carry and the ys.

    Each of `carry`, `xs` and y may be a tensor, None, or a tuple or dict of them. The carry keeps
    its shapes and dtypes, and the ys are stacked along a new first axis. Without `xs`, give
    `length`. With `reverse`, it goes from the last row to the first. `f` is traced once.
    """
    first, inputs, outputs = _Form(carry), _Form(xs), list[_Form]()
    device = next((x.device for x in first.leaves + inputs.leaves if isinstance(x, Tensor)), CPU)
    sequences = [_fixed(x, device) for x in inputs.leaves]
    real = next((x.dtype for x in sequences if x.dtype.kind == "f"), None)
    starts = (tensor(x, real, device=device) if type(x) is float else x for x in first.leaves)
    carries = [_fixed(x, device) for x in starts]

    def step(
        carried: Sequence[Tensor], rows: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        result = f(first.filled(carried), inputs.filled(rows))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise InputError(f"`scan` needs a function that gives (carry, y), not {brief(result)}.")
        outputs[:] = [_Form(result[1])]
        return _like(carried, first, result[0]), [_fixed(y, device) for y in outputs[0].leaves]

    last, stacks = _loop(step, carries, sequences, _length(sequences, length), reverse)
    return first.filled(last), outputs[0].filled(stacks)


def _fixed(value: Tree, device: Device) -> Tensor:
    """A variable as it stands now, and a number with its dtype settled."""
    x = at_home(as_tensor(value, device))
    return x.astype(x.dtype)


def _length(sequences: Sequence[Tensor], length: int | None) -> int:
    lengths = {x.shape[:1] for x in sequences} | (set() if length is None else {(length,)})
    if len(lengths) != 1 or min(lengths) < (1,):
        raise InputError(
            "`scan` needs `xs` whose first axes have one length from 1 up, or `length`, but got "
            f"shapes {[x.shape for x in sequences]} and length {length}."
        )
    return operator.index(min(lengths)[0])


def _like(before: Sequence[Tensor], form: _Form, carry: Tree) -> list[Tensor]:
    """The new carry's tensors, which must be as the old ones."""
    try:
        given = [x for x in trees.pick(form.outline, carry) if x is not None]
    except (LookupError, TypeError, ValueError):
        given = []
    found = _Form(carry)
    given = found.leaves if found.outline == form.outline else given
    if len(before) == len(given) == len(found.leaves):
        after = [
            new if isinstance(new, Tensor) else tensor(new, old.dtype, device=old.device)
            for new, old in zip(given, before, strict=True)
        ]
        if all(new._type == old._type for new, old in zip(after, before, strict=True)):
            return [_fixed(x, x.device) for x in after]
    old, new = (
        trees.map_leaves(lambda x: str(x._type) if isinstance(x, Tensor) else x, tree)
        for tree in (form.filled(before), carry)
    )
    raise InputError(f"The carry of `scan` must keep its form, but {old} became {brief(new, 200)}.")


def _loop(
    step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor], length: int, reverse: bool
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if context.trace:
        return traced_loop(step, carries, sequences, length, reverse)
    rows, way = [], -1 if reverse else 1
    for t in range(length)[::way]:
        carries, ys = step(carries, [x[t] for x in sequences])
        rows.append(ys)
    return carries, list(map(stack, zip(*rows[::way], strict=True)))


def replay(program: Program, inputs: Sequence[Tensor], device: Device) -> list[Tensor]:
    """Run a program on tensors, so that it is traced and put on the tape as any code is."""

    def apply(op: Primitive, operands: Sequence[Any], params: Params) -> object:
        if op is repeat:
            return _replay_loop(params[0], operands, device)
        return operands[0][params[0]] if op is part else bind(op, operands, params, device)

    return program.evaluate(inputs, apply)


def _replay_loop(loop: Loop, operands: Sequence[Tensor], device: Device) -> list[Tensor]:
    carries, sequences, fixed = loop.split(operands)

    def step(
        carried: Sequence[Tensor], rows: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        given = replay(loop.body, [*carried, *rows, *fixed], device)
        return given[: loop.n_carries], given[loop.n_carries :]

    last, stacks = _loop(step, carries, sequences, loop.length, loop.reverse)
    return [*last, *stacks]
