"""The derivative of a traced loop: a second loop that runs the body's tape in reverse order."""

from collections.abc import Callable, Collection, Sequence

from rl_toolkit.autodiff import tape
from rl_toolkit.autodiff.context import context
from rl_toolkit.autodiff.tensor import Tensor, saved_tensors
from rl_toolkit.program.elementwise import add
from rl_toolkit.program.ir import Builder, Program, Symbol, Type
from rl_toolkit.program.loops import Loop, record_loop
from rl_toolkit.program.shaping import broadcast


def _origin(x: Tensor) -> object:
    return (x._node or x) if x._tracked else None


def _zeros(builder: Builder, type_: Type) -> Symbol:
    return broadcast(builder.constant(0, type_.dtype), type_.shape)


class BodyTape:
    """The tape of one iteration of a traced loop.

    The loop's results are numbered as slots: the last carries, the stacked rows, then the stacked
    `residuals`, which are the values that an iteration saves for its derivative. Residuals are
    differentiable too, which gives higher orders.

    Args:
        nodes: The tape nodes that were recorded inside the body.
        stand_ins: The traced placeholders of the `given` carries and sequences.
    """

    def __init__(
        self,
        nodes: Collection[tape.Node],
        varies: Callable[[Tensor], bool],
        stand_ins: Sequence[Tensor],
        given: Sequence[Tensor],
        results: Sequence[Tensor],
        n_carries: int,
    ) -> None:
        self._inner, self._stand_ins, self._given, self._n = nodes, stand_ins, given, n_carries
        tracked = [x for x in results if x._tracked]
        self._nodes, edge, program = self._transposed(tracked)
        own, types = set(map(id, stand_ins)), program.types
        self._outside = [
            (x, types[i]) for x, i in zip(edge, program.outputs, strict=True) if id(x) not in own
        ]
        self._matters = context.grad_enabled and (self._outside or any(x._tracked for x in given))
        self._saved: dict[object, Tensor] = {}
        for x in (
            saved_tensors(self._nodes, results[0].device) if self._matters and self._nodes else ()
        ):
            self._saved.setdefault(_key(x), x)
        rows = {_key(x): whole for x, whole in list(zip(stand_ins, given, strict=True))[n_carries:]}
        self._sequences = {key: rows[key] for key in self._saved if key in rows}
        self._fixed = {key: x for key, x in self._saved.items() if not varies(x)}
        self.residuals = [x for key, x in self._saved.items() if varies(x) and key not in rows]
        self._slots = [*results, *self.residuals]

    def attach(self, found: Sequence[Tensor], length: int, reverse: bool) -> None:
        """Record the loop on the tape. `found` holds the tensor of each slot."""
        if not self._matters:
            return
        self._found, self._length, self._reverse = [x._type for x in found], length, reverse
        loop_node = tape.MultiOutputNode(
            self.derivative,
            [*map(_origin, self._given), *(origin for origin, _ in self._outside)],
            [version for node in self._nodes for version in node.versions],
        )
        assert context.trace
        for slot, (x, like) in enumerate(zip(found, self._slots, strict=True)):
            if like._tracked:
                x._node, x._tracked = tape.OutputNode(loop_node, slot), True
                context.trace.note(x)
        stacks = found[len(found) - len(self.residuals) :]
        loop_node.kept = [*stacks, *self._sequences.values(), *self._fixed.values()]

    def derivative(self, slots: tuple[int, ...]) -> Program:
        """Return the program from the `slots`' cotangents and the saved values to the parents'."""
        builder, n = Builder(), self._n
        seeds = {slot: builder.input(self._found[slot]) for slot in slots}
        stacks = self._found[len(self._found) - len(self.residuals) :]
        stacks += [x._type for x in self._sequences.values()]
        saved = list(map(builder.input, [*stacks, *(x._type for x in self._fixed.values())]))
        carried = [i for i in range(n) if self._stand_ins[i]._tracked]
        stacked = [slot for slot in slots if slot >= n]
        body = self._backward_body(carried, stacked)

        starts = [seeds.get(i) or _zeros(builder, self._found[i]) for i in carried]
        starts += [_zeros(builder, type_) for _, type_ in self._outside]
        loop = Loop(body, len(starts), len(stacked) + len(stacks), self._length, not self._reverse)
        results = record_loop(builder, loop, [*starts, *(seeds[slot] for slot in stacked), *saved])
        of_carries = [x for i, x in zip(carried, results, strict=False) if self._given[i]._tracked]
        parts = [*of_carries, *results[len(starts) :], *results[len(carried) : len(starts)]]
        return builder.finish(parts, [*seeds.values(), *saved])[0]

    def _backward_body(self, carried: list[int], stacked: list[int]) -> Program:
        """Build the reverse loop's body. It carries cotangents, and sums those of outer values."""
        builder = Builder()
        incoming = [builder.input(self._stand_ins[i]._type) for i in carried]
        totals = [builder.input(type_) for _, type_ in self._outside]
        incoming += [builder.input(self._slots[slot]._type) for slot in stacked]
        keys = [*map(_key, self.residuals), *self._sequences, *self._fixed]
        saved = {key: builder.input(self._saved[key]._type) for key in keys}

        outputs = [self._slots[slot] for slot in carried + stacked]
        seeds = [(x, seed) for x, seed in zip(outputs, incoming, strict=True) if x._tracked]
        nodes, edge, program = self._transposed([x for x, _ in seeds])
        read = [saved[_key(x)] for x in saved_tensors(nodes, self._slots[0].device)]
        parts = program.evaluate([*(seed for _, seed in seeds), *read], builder.record)
        found = dict(zip(map(id, edge), parts, strict=True))
        own = [found.get(id(x)) or _zeros(builder, x._type) for x in self._stand_ins if x._tracked]
        sums = [
            add(total, found[id(x)]) if id(x) in found else total
            for (x, _), total in zip(self._outside, totals, strict=True)
        ]
        n = len(carried)
        inputs = [*incoming[:n], *totals, *incoming[n:], *saved.values()]
        return builder.finish([*own[:n], *sums, *own[n:]], inputs)[0]

    def _transposed(
        self, outputs: Sequence[Tensor]
    ) -> tuple[list[tape.Node], list[object], Program]:
        """Return the nodes behind `outputs`, their origins outside the body, and the pullback."""
        roots = list(map(_origin, outputs))
        nodes, edge = tape.history_within(roots, self._inner)
        return nodes, edge, tape.transpose(nodes, roots, [x._type for x in outputs], edge)


def _key(x: Tensor) -> tuple[object, int]:
    """Identify a saved value. The same data may be saved both tracked and detached."""
    data = x._data
    return (data.builder, data.index) if isinstance(data, Symbol) else id(data), id(_origin(x))
