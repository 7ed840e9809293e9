"""An ordered list of kernel launches, with the loop orders and memory that they use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rl_toolkit.devices.native.kernels import Axis, Body, Kernel, Loop, Machine, Step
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


class Schedule:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.launches: list[Launch] = []
        self.undoing: list[tuple[int, Launch]] = []
        """What restores the state when a check fails, after at least that many have passed."""

    def launch(self, kernel: Kernel, views: Sequence[View]) -> None:
        self.launches.append(Launch(kernel, views))

    def loop(
        self,
        shape: Shape,
        loads: Sequence[View],
        steps: Sequence[Step],
        stores: Sequence[tuple[int, View | Type]],
        reduction: Reduction | None = None,
    ) -> list[View]:
        """Launch a fused loop, and give the views that it writes.

        A store that is only a Type gets the layout that suits the loop, so results follow their
        operands' layout, and nothing is transposed until something needs it.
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
                v.in_memory and s not in (0, 1) for v, s in zip(views, inner.strides, strict=True)
            )
            vectors = math.prod(shape) / inner.size * math.ceil(inner.size / width)
            cost = vectors * (len(steps) + len(views) + strided * lanes)
            cost += 8 * math.prod(axis.size for axis in kept) * across
            # Several sums in flight hide the latency of an addition.
            long_sum = reduction and inner.size >= 16 * width and len(steps) < 4
            kernel = Loop(
                tuple(kept),
                tuple(reduced),
                across,
                width * 4 if long_sum else width,
                Body(len(loads), tuple(steps), tuple(value for value, _ in stores)),
                reduction and (reduction.combine, reduction.value),
            )
            return cost, Launch(kernel, views), written

        orders = [
            [*(i for i in guide if i != last), last] for last in guide[::-1] if shape[last] > 1
        ]
        _, launch, written = min(map(plan, orders or [guide]), key=lambda option: option[0])
        self.launches.append(launch)
        return written

    def copy(self, source: View, target: View) -> View:
        if target.type.size:
            self.loop(target.shape, [source], [], [(0, target)])
        return target

    def zeros(self, type_: Type, order: Sequence[int] | None = None) -> View:
        zero = View(np.zeros((), type_.dtype).tobytes(), type_.dtype, (), ())
        return self.copy(zero, View.fresh(type_, order))

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """The view itself if it is contiguous in `order`, or else a copy that is."""
        target = View.fresh(view.type, order)
        return (
            view if view.in_memory and view.strides == target.strides else self.copy(view, target)
        )
