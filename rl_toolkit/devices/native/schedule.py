"""An ordered list of kernel launches, with the loop orders and memory that they use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_toolkit.devices.native.fusion import length_of
from rl_toolkit.devices.native.kernels import (
    MAX_DENSE_STRIDE,
    Axis,
    Body,
    BodyOp,
    Kernel,
    LoopKernel,
    Transposition,
    VectorUnit,
)
from rl_toolkit.devices.native.views import View, axes_of
from rl_toolkit.program.ir import Shape, Type


class Launch(NamedTuple):
    kernel: Kernel
    views: Sequence[View]


class Reduction(NamedTuple):
    combine: str
    value: int
    axes: Shape
    result: Type


def _transposition_axes(source: View, target: View) -> tuple[int, int] | None:
    """Return the contiguous axis of each view, if a `Transposition` is worthwhile, or None."""
    fits = source.in_memory and source.dtype.itemsize in (1, 4)
    fits = fits and source.distinct == target.type.size
    if not (fits and target.type.size >= 128 and 1 in source.strides and 1 in target.strides):
        return None
    read, written = source.strides.index(1), target.strides.index(1)
    long_enough = min(target.shape[read], target.shape[written]) >= 4
    return (read, written) if read != written and long_enough else None


def _vectors_at_once(available: int, steps: Sequence[BodyOp], across: bool) -> int:
    """Return how many vectors a loop handles per iteration.

    Several hide the latency of additions.
    """
    short = sum(length_of(step.name) for step in steps) <= 8
    return 4 if short and available >= (16 if across else 4) else 1


class Schedule:
    """The launches of a program, in order.

    Attributes:
        undoing: The launches that restore state after a failed assertion, each with the number of
            assertions that must have passed for it to be needed.
    """

    def __init__(self, machine: VectorUnit) -> None:
        self.machine = machine
        self.launches: list[Launch] = []
        self.undoing: list[tuple[int, Launch]] = []

    def launch(self, kernel: Kernel, views: Sequence[View]) -> None:
        self.launches.append(Launch(kernel, views))

    def loop(
        self,
        shape: Shape,
        loads: Sequence[View],
        steps: Sequence[BodyOp],
        stores: Sequence[tuple[int, View | Type]],
        reduction: Reduction | None = None,
    ) -> list[View]:
        """Launch a fused loop, and return the views that it writes.

        A store that is given as a `Type` gets the layout that suits the loop. Results thus follow
        their operands' layout, and nothing is transposed until something needs it.
        """
        loads = [view.broadcast(shape) for view in loads]
        fixed = [to for _, to in stores if isinstance(to, View)]
        guide = max(fixed + loads, key=lambda view: view.distinct * view.in_memory).order()
        reduced_axes = reduction.axes if reduction else ()
        width = self.machine.lanes(max((v.dtype for v in loads), key=lambda d: d.kind == "f"))

        def plan(order: list[int]) -> tuple[float, Launch, list[View]]:
            written = [to if isinstance(to, View) else View.fresh(to, order) for _, to in stores]
            written += [View.fresh(reduction.result, order)] if reduction else []
            views = [*loads, *(view.broadcast(shape) for view in written)]
            kept = axes_of(views, [i for i in order if i not in reduced_axes])
            reduced = axes_of(views, [i for i in order if i in reduced_axes])
            across = bool(reduced) and order[-1] in reduced_axes
            if not across and not kept:
                kept = [Axis(1, (0,) * len(views))]
            inner = reduced[-1] if across else kept[-1]
            lanes = min(width, inner.size)
            strided = sum(
                min(s, lanes) if i < len(loads) and 1 < s <= MAX_DENSE_STRIDE else lanes
                for i, s in enumerate(inner.strides)
                if views[i].in_memory and s not in (0, 1)
            )
            vectors = math.prod(shape) / inner.size * math.ceil(inner.size / width)
            cost = vectors * (len(steps) + len(views) + strided)
            cost += 8 * math.prod(axis.size for axis in kept) * across
            kernel = LoopKernel(
                tuple(kept),
                tuple(reduced),
                across,
                width * _vectors_at_once(inner.size // width, steps, across),
                Body(len(loads), tuple(steps), tuple(value for value, _ in stores)),
                reduction and (reduction.combine, reduction.value),
            )
            return cost, Launch(kernel, views), written

        orders = [
            [*(i for i in guide if i != last), last] for last in guide[::-1] if shape[last] > 1
        ]
        order = min(orders or [guide], key=lambda order: plan(order)[0])
        if steps and shape:  # Turning a large operand first is quicker than gathering from it.
            fresh = [View.fresh(view.type, order) for view in loads]
            loads = [
                self.copy(x, y) if _transposition_axes(x, y) else x
                for x, y in zip(loads, fresh, strict=True)
            ]
        _, launch, written = plan(order)
        self.launches.append(launch)
        return written

    def copy(self, source: View, target: View) -> View:
        if axes := _transposition_axes(source.broadcast(target.shape), target):
            views = [source, target]
            outer = axes_of(views, [i for i in target.order() if i not in axes])
            (read,), (written,) = (axes_of(views, [axis]) for axis in axes)
            # Each row of a square goes to another cache line, which the processor cannot foresee.
            prefetch = target.per_cache_line if target.overflows_cache else 0
            self.launch(Transposition(tuple(outer), read, written, prefetch), views)
        elif target.type.size:
            self.loop(target.shape, [source], [], [(0, target)])
        return target

    def zeros(self, type_: Type, order: Sequence[int] | None = None) -> View:
        zero = View(np.zeros((), type_.dtype).tobytes(), type_.dtype, (), ())
        return self.copy(zero, View.fresh(type_, order))

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """Return the view itself if it is contiguous in `order`, or else a contiguous copy."""
        target = View.fresh(view.type, order)
        return (
            view if view.in_memory and view.strides == target.strides else self.copy(view, target)
        )


@dataclass(frozen=True, eq=False)
class Repetition(Kernel):
    """A loop that runs its own schedule, with a pointer table that advances each iteration."""

    body: Schedule
    along: Axis

    @property
    def last_status(self) -> int:
        return max((launch.kernel.last_status for launch in self.body.launches), default=0)
