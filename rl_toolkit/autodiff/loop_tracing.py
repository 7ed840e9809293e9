"""Traces the body of a loop once, and records the loop as one instruction."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from rl_toolkit.autodiff import tape
from rl_toolkit.autodiff.context import context, scope
from rl_toolkit.autodiff.loop_derivatives import BodyTape
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.tracing import Trace
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices import Device
from rl_toolkit.program.ir import Array, Params, Primitive, Symbol, Type
from rl_toolkit.program.loops import Loop, record_loop

Step = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], list[Tensor]]]
"""From the carries and a row of each sequence to the new carries and the rows to stack."""


class _Body(Trace):
    """What is the same in every pass is recorded in the trace around it instead."""

    def __init__(self, outer: Trace, changing: Sequence[Variable] | None) -> None:
        """`changing` are the variables that it writes, or None while those are being found."""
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
            self.nodes.update([node, *node.parents] if isinstance(node, tape.Branch) else [node])

    def run(
        self, step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Gives the stand-ins for the carries and rows, and what became of them."""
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
    step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor], length: int, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Variables that the body writes are carried too."""
    outer, n = context.trace, len(carries)
    assert outer
    (trial := _Body(outer, None)).run(step, carries, sequences)
    changing = list(trial.versions)
    body = _Body(outer, changing)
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
