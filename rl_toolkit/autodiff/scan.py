"""`scan`: a loop whose body is traced once and recorded as one instruction."""

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from rl_toolkit.autodiff import tape, trees
from rl_toolkit.autodiff.context import context, scope
from rl_toolkit.autodiff.functions import stack
from rl_toolkit.autodiff.loop_derivatives import BodyTape
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, bind, tensor, to_default_device
from rl_toolkit.autodiff.tracing import Trace
from rl_toolkit.autodiff.trees import Tree, TreeDef
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices import CPU, Device
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array, Params, Primitive, Program, Symbol, Type
from rl_toolkit.program.loops import Loop, part, record_loop, repeat

# Maps the carries and one row of each sequence to the new carries and the rows to stack.
ScanBody = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], list[Tensor]]]


class _BodyTrace(Trace):
    """The trace of a loop body. Loop-invariant operations are recorded in the outer trace.

    `changing` lists the variables that the body writes, or is None while they are being found.
    """

    def __init__(self, outer: Trace, changing: Sequence[Variable] | None) -> None:
        super().__init__(outer)
        self._outer, self._changing = outer, None if changing is None else set(changing)
        self.touched, self.nodes = outer.touched, set[tape.Node]()

    def differentiates(
        self, nodes: Sequence[tape.Node], leaves: Sequence[Tensor], whole: bool
    ) -> None:
        self._outer.differentiates(nodes, leaves, whole)

    def _varies(self, x: Tensor) -> bool:
        return self._changing is None or self.owns(x) or x in self._changing

    def apply(
        self, op: Primitive, operands: Sequence[Tensor], params: Params, device: Device
    ) -> Array | Symbol:
        if operands and not any(map(self._varies, operands)):
            return self._outer.apply(op, operands, params, device)
        return super().apply(op, operands, params, device)

    def snapshot(self, variable: Variable) -> Symbol:
        return self.read(variable) if self._varies(variable) else self._outer.snapshot(variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        self._write(variable, value)

    def note(self, result: Tensor) -> None:
        if not self.owns(result):
            self._outer.note(result)
        elif node := result._node:
            self.nodes.update(
                [node, *node.parents] if isinstance(node, tape.OutputNode) else [node]
            )

    def run(
        self, step: ScanBody, carries: Sequence[Tensor], sequences: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Trace `step`. Return the placeholders of its inputs, and its outputs."""
        stand_ins = [self.argument(x._type, x.device) for x in carries]
        stand_ins += [self.argument(Type(x.shape[1:], x.dtype), x.device) for x in sequences]
        for i, (x, given) in enumerate(zip(stand_ins, [*carries, *sequences], strict=True)):
            may_become = i < len(carries) and x.dtype.kind == "f"
            x._tracked = context.grad_enabled and (given._tracked or may_become)
        with scope(trace=self), ExitStack() as afterwards:
            afterwards.callback(self.undo_versions)
            carried, rows = step(stand_ins[: len(carries)], stand_ins[len(carries) :])
        return stand_ins, carried + rows


def traced_loop(
    step: ScanBody,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    length: int,
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """Record a loop in the current trace. Variables that the body writes become extra carries."""
    outer, n = context.trace, len(carries)
    assert outer
    (trial := _BodyTrace(outer, None)).run(step, carries, sequences)
    changing = list(trial.versions)
    body = _BodyTrace(outer, changing)
    entering = list(map(body.read, changing))
    stand_ins, results = body.run(step, carries, sequences)
    taped = BodyTape(body.nodes, body.owns, stand_ins, [*carries, *sequences], results, n)

    slots = [*results, *taped.residuals]
    outputs = [*map(body.read, changing), *map(body.read, slots)]
    others = [x for x in body.held if x not in set(changing)]
    program, used = body.builder.finish(
        outputs, [*entering, *body.arguments], [body.held[x] for x in others]
    )
    loop = Loop(program, len(changing) + n, len(sequences), length, reverse)
    operands = [*changing, *carries, *sequences, *(others[i] for i in used)]
    symbols = record_loop(outer.builder, loop, list(map(outer.read, operands)))
    found = [
        Tensor(symbol, symbol.type, like.device)
        for symbol, like in zip(symbols, [*changing, *slots], strict=True)
    ]
    for variable, value in zip(changing, found, strict=False):
        variable.assign(value)
    found = found[len(changing) :]
    taped.attach(found, length, reverse)
    return found[:n], found[n : len(results)]


class _TreeLayout:
    """The nesting of a tree of tensors, in which any leaf may be None."""

    def __init__(self, tree: Tree) -> None:
        leaves: list[Tree] = []
        self.treedef: TreeDef = trees.flatten(tree, leaves)
        self.leaves = [x for x in leaves if x is not None]
        self.gaps = [x is None for x in leaves]

    def filled(self, tensors: Sequence[Tensor]) -> Tree:
        given = iter(tensors)
        return trees.unflatten(self.treedef, (None if gap else next(given) for gap in self.gaps))


def scan(
    f: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    xs: Tree,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`, as `jax.lax.scan` does.

    Each of `carry`, `xs` and `y` may be a tensor, None, or a tuple or dict of those.

    Args:
        f: The body of the loop, which `jit` traces only once.
        carry: The first value of the carry. `f` must keep its shapes and dtypes.
        xs: The inputs, with one row per iteration.
        length: The number of iterations, which is needed if `xs` is None.
        reverse: Whether to go from the last row to the first.

    Returns:
        The last carry, and the `y`s stacked along a new first axis.
    """
    first, inputs, outputs = _TreeLayout(carry), _TreeLayout(xs), list[_TreeLayout]()
    device = next((x.device for x in first.leaves + inputs.leaves if isinstance(x, Tensor)), CPU)
    sequences = [_as_constant(x, device) for x in inputs.leaves]
    real = next((x.dtype for x in sequences if x.dtype.kind == "f"), None)
    starts = (tensor(x, real, device=device) if type(x) is float else x for x in first.leaves)
    carries = [_as_constant(x, device) for x in starts]

    def step(
        carried: Sequence[Tensor], rows: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        result = f(first.filled(carried), inputs.filled(rows))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise InputError(
                f"`scan` needs a function that gives (carry, y), not {short_repr(result)}."
            )
        outputs[:] = [_TreeLayout(result[1])]
        return _checked_carry(carried, first, result[0]), [
            _as_constant(y, device) for y in outputs[0].leaves
        ]

    last, stacks = _loop(step, carries, sequences, _length(sequences, length), reverse)
    return first.filled(last), outputs[0].filled(stacks)


def _as_constant(value: Tree, device: Device) -> Tensor:
    """Return a variable's current value, or a Python number with a fixed dtype, as a tensor."""
    x = to_default_device(as_tensor(value, device))
    return x.astype(x.dtype)


def _length(sequences: Sequence[Tensor], length: int | None) -> int:
    lengths = {x.shape[:1] for x in sequences} | (set() if length is None else {(length,)})
    if len(lengths) != 1 or min(lengths) < (1,):
        raise InputError(
            "`scan` needs `xs` whose first axes have one length from 1 up, or `length`, but got "
            f"shapes {[x.shape for x in sequences]} and length {length}."
        )
    return operator.index(min(lengths)[0])


def _checked_carry(before: Sequence[Tensor], form: _TreeLayout, carry: Tree) -> list[Tensor]:
    """Return the new carry's tensors, after checking that their types have not changed."""
    try:
        given = [x for x in trees.pick(form.treedef, carry) if x is not None]
    except (LookupError, TypeError, ValueError):
        given = []
    found = _TreeLayout(carry)
    given = found.leaves if found.treedef == form.treedef else given
    if len(before) == len(given) == len(found.leaves):
        after = [
            new if isinstance(new, Tensor) else tensor(new, old.dtype, device=old.device)
            for new, old in zip(given, before, strict=True)
        ]
        if all(new._type == old._type for new, old in zip(after, before, strict=True)):
            return [_as_constant(x, x.device) for x in after]
    old, new = (
        trees.map_leaves(lambda x: str(x._type) if isinstance(x, Tensor) else x, tree)
        for tree in (form.filled(before), carry)
    )
    raise InputError(
        f"The carry of `scan` must keep its form, but {old} became {short_repr(new, 200)}."
    )


def _loop(
    step: ScanBody,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    length: int,
    reverse: bool,
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if context.trace:
        return traced_loop(step, carries, sequences, length, reverse)
    rows, way = [], -1 if reverse else 1
    for t in range(length)[::way]:
        carries, ys = step(carries, [x[t] for x in sequences])
        rows.append(ys)
    return carries, list(map(stack, zip(*rows[::way], strict=True)))


def evaluate_on_tensors(program: Program, inputs: Sequence[Tensor], device: Device) -> list[Tensor]:
    """Run a program on tensors, so that it is traced and differentiated like any other code."""

    def apply(op: Primitive, operands: Sequence[Any], params: Params) -> object:
        if op is repeat:
            return _evaluate_loop(params[0], operands, device)
        return operands[0][params[0]] if op is part else bind(op, operands, params, device)

    return program.evaluate(inputs, apply)


def _evaluate_loop(loop: Loop, operands: Sequence[Tensor], device: Device) -> list[Tensor]:
    carries, sequences, fixed = loop.split(operands)

    def step(
        carried: Sequence[Tensor], rows: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        given = evaluate_on_tensors(loop.body, [*carried, *rows, *fixed], device)
        return given[: loop.n_carries], given[loop.n_carries :]

    last, stacks = _loop(step, carries, sequences, loop.length, loop.reverse)
    return [*last, *stacks]
