"""Lets a product apply a bias and an activation to its sums while those are still in registers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rl_toolkit.devices.native.fusion import length_of
from rl_toolkit.devices.native.kernels import Axis, Body, Contraction, LoopKernel
from rl_toolkit.devices.native.schedule import Launch, Schedule
from rl_toolkit.devices.native.views import View

_LONGEST = 8  # It is emitted once for each register of a tile. Longer ones gain nothing.


def fuse_epilogues(schedule: Schedule, outputs: list[View]) -> None:
    """A short loop that is a product's only reader takes the product in."""
    launches = schedule.launches
    uses = Counter(
        view.source for views in [outputs, *(x.views for x in launches)] for view in views
    )
    products = {
        x.views[2].source: i
        for i, x in enumerate(launches)
        if isinstance(x.kernel, Contraction) and uses[x.views[2].source] == 2
    }
    moved = set()
    for at, (kernel, views) in enumerate(launches):
        if not (isinstance(kernel, LoopKernel) and _is_short(kernel)):
            continue
        for load, view in enumerate(views[:-1]):
            product = products.get(view.source)
            if product is not None and (
                fused := _fused(launches[product], kernel.body, views, load)
            ):
                launches[at] = fused
                moved.add(product)
                break
    schedule.launches = [x for i, x in enumerate(launches) if i not in moved]


def _is_short(loop: LoopKernel) -> bool:
    length = sum(length_of(step.name) for step in loop.body.steps)
    return not loop.reduction and len(loop.body.stores) == 1 and length <= _LONGEST


def _fused(product: Launch, body: Body, views: Sequence[View], load: int) -> Launch | None:
    kernel, (a, b, c), sums, result = product.kernel, product.views, views[load], views[-1]
    assert isinstance(kernel, Contraction)
    others = [view for i, view in enumerate(views[:-1]) if i != load]
    # The loop's axes are found by where they lie in the product's result.
    places = {place: i for i, place in enumerate(zip(sums.shape, sums.strides, strict=True))}
    axes = []
    for size, strides in (*kernel.outer, kernel.rows, kernel.columns):
        if (axis := places.get((size, strides[2] * (size > 1)))) is None:
            return None
        axes.append(Axis(size, (*strides, *(view.strides[axis] for view in others))))
    *outer, rows, columns = axes
    same = (result.strides, result.dtype, result.type.size) == (sums.strides, c.dtype, c.type.size)
    if not same or kernel.accumulate or any(stride not in (0, 1) for stride in columns.strides):
        return None
    finished = replace(kernel, outer=tuple(outer), rows=rows, columns=columns, finish=(body, load))
    return Launch(finished, [a, b, result, *others])
