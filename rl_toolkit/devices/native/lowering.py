"""Turns a program into kernel launches, fusing elementwise steps into the loop that needs them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_toolkit.devices.base import Task
from rl_toolkit.devices.native import products
from rl_toolkit.devices.native.fusion import COMBINE, fuse, prepare_for_fusion
from rl_toolkit.devices.native.kernels import (
    Assertion,
    Axis,
    BodyOp,
    CumulativeSum,
    MoveRows,
    Sort,
    VectorUnit,
)
from rl_toolkit.devices.native.memory import assign_outputs, plan_arena
from rl_toolkit.devices.native.products import fuse_epilogues
from rl_toolkit.devices.native.schedule import Reduction, Repetition, Schedule
from rl_toolkit.devices.native.views import IOTA, View, axes_of
from rl_toolkit.program.ir import DType, Instruction, Params, Program, Shape, Type
from rl_toolkit.program.loops import Loop, part, repeat
from rl_toolkit.program.shaping import Spans


def lower(task: Task, machine: VectorUnit) -> tuple[Schedule, list[Params]]:
    """Return a task's schedule, and the error and message of each failure status from 1 on.

    The pointer table holds the arena, the program's inputs, then its results.
    """
    program, failures = prepare_for_fusion(task.program), list[Params]()
    inputs = [View.fresh(x, slot=i) for i, x in enumerate(program.inputs, 1)]
    lowering = _Lowering(program, inputs, machine, failures, row_major=True)
    results = enumerate(lowering.results[task.n_writes :], len(inputs) + 1)
    homes = inputs[task.n_arguments :][: task.n_writes]
    lowering.finish([*homes, *(View.fresh(x.type, slot=i) for i, x in results)], task.n_writes)
    return lowering.schedule, failures


class _Lowering:
    """Builds a schedule. A method named after a primitive returns the view of its result.

    `row_major` says whether the results must end up in row-major order.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[View],
        machine: VectorUnit,
        failures: list[Params],
        *,
        row_major: bool,
    ) -> None:
        self.schedule, self.failures = Schedule(machine), failures
        self.views, self.types = dict(enumerate(inputs)), program.types
        self.outputs = set(program.outputs if row_major else ())
        self._bundles: dict[int, list[View]] = {}
        instructions = dict(enumerate(program.instructions, len(program.inputs)))
        groups, self.readers = fuse(program)
        for last, group in groups.items():
            self._lower(last, {x: instructions[x] for x in group})
        self.results = [self.views[value] for value in program.outputs]

    def finish(self, homes: Sequence[View], n_writes: int) -> None:
        fuse_epilogues(self.schedule, self.results)
        assign_outputs(self.schedule, list(zip(self.results, homes, strict=True)), n_writes)

    def _lower(self, last: int, members: dict[int, Instruction]) -> None:
        op, operands, params, type_ = members[last]
        if op is repeat:
            self._bundles[last] = self._repeat(params[0], [self.views[i] for i in operands])
        elif op is part:
            self.views[last] = self._bundles[operands[0]][params[0]]
        elif not type_.size or (op.name == "sum" and not self.types[operands[0]].size):
            self.views |= {value: self.schedule.zeros(x.type) for value, x in members.items()}
        elif op.elementwise or op.name in COMBINE:
            self._loop(last, members)
        else:
            arguments = (type_, *(self.views[i] for i in operands), *params)
            if op.name in ("matmul", "conv", "conv_input", "conv_weight"):
                self.views[last] = getattr(products, op.name)(self.schedule, *arguments)
            else:
                self.views[last] = getattr(self, op.name)(*arguments)

    def _loop(self, last: int, members: dict[int, Instruction]) -> None:
        loads = list(
            dict.fromkeys(i for x in members.values() for i in x.operands if i not in members)
        )
        body = {value: x for value, x in members.items() if x.op.elementwise}
        number = {value: i for i, value in enumerate([*loads, *body])}
        steps = [
            BodyOp(x.op.name, tuple(number[i] for i in x.operands), x.params) for x in body.values()
        ]
        stored = [value for value in body if self.readers[value] != {last}]
        stores = [
            (number[v], View.fresh(body[v].type) if v in self.outputs else body[v].type)
            for v in stored
        ]
        op, (source, *_), params, type_ = members[last]
        shape, reduction = type_.shape, None
        if last not in body:
            shape = self.types[source].shape
            reduction = Reduction(COMBINE[op.name], number[source], params[0], type_)
            stored.append(last)
        written = self.schedule.loop(
            shape, [self.views[i] for i in loads], steps, stores, reduction
        )
        self.views.update(zip(stored, written, strict=True))

    def _repeat(self, loop: Loop, operands: Sequence[View]) -> list[View]:
        """Lower a loop.

        The body's pointer table holds its arena, its inputs, then each stack's row.
        """
        schedule, program, n = self.schedule, prepare_for_fusion(loop.body), loop.n_carries
        first, sequences, fixed = loop.split(operands)
        sequences = [x if x.in_memory else schedule.dense(x) for x in sequences]

        def body_for(carries: Sequence[View], failures: list[Params]) -> _Lowering:
            given = [*carries, *(x.row() for x in sequences), *fixed]
            inputs = [x.in_slot(i) if x.in_memory else x for i, x in enumerate(given, 1)]
            return _Lowering(program, inputs, schedule.machine, failures, row_major=False)

        # Each carry and each stack lies as the body leaves it, so that no pass transposes it.
        trial = body_for([View.fresh(x.type) for x in first], [])
        carries = [
            schedule.copy(x, View.fresh(x.type, new.order()))
            for x, new in zip(first, trial.results, strict=False)
        ]
        body = body_for(carries, self.failures)
        stacks = [
            View.fresh(type_, [0, *(axis + 1 for axis in row.order())])
            for type_, row in zip(loop.results[n:], body.results[n:], strict=True)
        ]
        rows = [x.row().in_slot(i) for i, x in enumerate(stacks, len(operands) + 1)]
        body.finish([*(body.views[i] for i in range(n)), *rows], n_writes=0)

        arena = View.fresh(Type((plan_arena(body.schedule),), np.dtype(np.uint8)))
        moving = [x.backwards() if loop.reverse else x for x in (*sequences, *stacks)]
        views = [arena, *carries, *moving[: len(sequences)], *fixed, *moving[len(sequences) :]]
        steps = [x.strides[0] for x in moving]
        strides = (
            *[0] * (n + 1),
            *steps[: len(sequences)],
            *[0] * len(fixed),
            *steps[len(sequences) :],
        )
        schedule.launch(Repetition(body.schedule, Axis(loop.length, strides)), views)
        return [*carries, *stacks]

    def constant(self, out: Type, raw: bytes, dtype: DType) -> View:
        return View(raw, dtype, (), ())

    def iota(self, out: Type, n: int) -> View:
        return View(IOTA, out.dtype, (n,), (int(n > 1),))

    def assertion(self, out: Type, ok: View, *failure: Any) -> View:
        self.failures.append(failure)
        self.schedule.launch(Assertion(len(self.failures)), [ok])
        return ok

    def reshape(self, out: Type, x: View, shape: Shape) -> View:
        return x.reshape(shape) or self.reshape(out, self.schedule.dense(x), shape)

    def transpose(self, out: Type, x: View, order: Shape) -> View:
        return x.transpose(order)

    def broadcast(self, out: Type, x: View, shape: Shape) -> View:
        return x.broadcast(shape)

    def window(self, out: Type, x: View, spans: Spans) -> View:
        return x.window(spans)

    def embed(self, out: Type, x: View, spans: Spans, shape: Shape) -> View:
        result = self.schedule.zeros(out, x.order())
        self.schedule.copy(x, result.window(spans))
        return result

    def concatenate(self, out: Type, *arguments: Any) -> View:
        *parts, axis = arguments
        # Stacked along a new first axis, parts keep their layout, and so are copied in one sweep.
        order = parts[0].order() if axis == 0 and parts[0].distinct == parts[0].type.size else None
        result, spans = View.fresh(out, order), [range(n) for n in out.shape]
        spans[axis] = range(0)
        for piece in parts:
            spans[axis] = range(spans[axis].stop, spans[axis].stop + piece.shape[axis])
            self.schedule.copy(piece, result.window(spans))
        return result

    def cumsum(self, out: Type, x: View, axis: int) -> View:
        others = [i for i in x.order() if i != axis]
        result = View.fresh(out, [axis, *others])
        along = Axis(out.shape[axis], (x.strides[axis], result.strides[axis]))
        self.schedule.launch(CumulativeSum(tuple(axes_of([x, result], others)), along), [x, result])
        return result

    def argsort(self, out: Type, x: View) -> View:
        *others, length = out.shape
        kernel = Sort(math.prod(others), length)
        both = View.fresh(Type((*others, 2 * length), out.dtype))
        self.schedule.launch(kernel, [self.schedule.dense(x), both])
        first = kernel.passes % 2 * length
        return both.window([*map(range, others), range(first, first + length)])

    def take(self, out: Type, table: View, rows: View) -> View:
        result = View.fresh(out)
        self._move_rows(self.schedule.dense(table), rows, result, "take")
        return result

    def put(self, out: Type, base: View, rows: View, values: View, accumulate: bool) -> View:
        # Where the result replaces `base` as state, `assign_outputs` drops this copy.
        result = self.schedule.copy(base, View.fresh(out))
        if values.type.size:
            self._move_rows(
                result, rows, self.schedule.dense(values), "add" if accumulate else "set"
            )
        return result

    def _move_rows(self, table: View, rows: View, dense: View, mode: str) -> None:
        kernel = MoveRows(rows.type.size, table.shape[0], math.prod(table.shape[1:]), mode)
        views = [table, self.schedule.dense(rows), dense]
        self.schedule.launch(kernel, views)
