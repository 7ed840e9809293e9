"""Lowers matrix products and convolutions to the one contraction kernel, with fused epilogues.

An epilogue applies a bias and an activation to the sums while they are still in registers.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rl_toolkit.devices.native.fusion import length_of
from rl_toolkit.devices.native.kernels import Axis, Body, BodyOp, Contraction, LoopKernel
from rl_toolkit.devices.native.schedule import Launch, Reduction, Schedule
from rl_toolkit.devices.native.views import CACHE_BYTES, View, merged
from rl_toolkit.program.ir import Shape, Type

_CHANNELS_LAST = (0, 2, 3, 1)
_BLOCK_BYTES, _BLOCK_DEPTH = CACHE_BYTES // 2, 256
_TRANSPOSE_CYCLES = 0.5  # Cycles to transpose one element.
_RAGGED_SLOWDOWN = 1.1


def _transposed(view: View) -> View:
    n = len(view.shape)
    return view.transpose([*range(n - 2), n - 1, n - 2])


def _in_memory(schedule: Schedule, view: View) -> View:
    return view if view.in_memory else schedule.dense(view)


def _is_wide(a: View, b: View) -> bool:
    """Return whether `b` overflows the L2 cache, and is read often enough for that to matter."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    large = depth * columns * b.dtype.itemsize >= CACHE_BYTES
    return large and a.shape == (rows, depth) and min(rows, depth, columns) >= 64


def _is_ragged(size: int, lanes: int) -> bool:
    """Return whether rows of this size end within a vector, so that most loads are unaligned."""
    return size > lanes and size % lanes != 0


def _cycles(a: View, b: View, lanes: int) -> float:
    """Return the rough cost of a @ b with vectors along the columns of `b`."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    moved = depth * columns * (b.strides[-1] != 1)
    if _is_wide(a, b):
        moved += depth * columns + 2 * rows * depth * (a.strides[-1] != 1)
    per_vector = 0.5 * (_RAGGED_SLOWDOWN if _is_ragged(columns, lanes) else 1)
    return rows * depth * math.ceil(columns / lanes) * per_vector + moved * _TRANSPOSE_CYCLES


def matmul(schedule: Schedule, out: Type, a: View, b: View, flip_a: bool, flip_b: bool) -> View:
    a, b = _transposed(a) if flip_a else a, _transposed(b) if flip_b else b
    if not a.shape[-1]:
        return schedule.zeros(out)
    if min(out.shape[-2:]) == 1 or out.dtype.kind != "f":
        return _dots(schedule, out, a, b)
    # Vectors may lie along either side of the result. Along the batch, a layer's weight is read
    # as it is stored. Either choice may cost a transposition later: a weight's gradient (flip_a)
    # meets the weight, and other results meet activations that lie along the batch, unless they
    # are as wide as a convolution's, or the batch is ragged.
    lanes, size = schedule.machine.lanes(out.dtype), math.prod(out.shape[-2:])
    if flip_a:
        later = size
    elif size > 1 << 14:
        later = 0
    elif _is_ragged(out.shape[-2], lanes):
        later = size
    else:
        later = -size // 4 if flip_b else -size
    if _cycles(_transposed(b), _transposed(a), lanes) + later * _TRANSPOSE_CYCLES < _cycles(
        a, b, lanes
    ):
        return _transposed(_product(schedule, _transposed(b), _transposed(a)))
    return _product(schedule, a, b)


def _product(schedule: Schedule, a: View, b: View) -> View:
    return _in_blocks(schedule, a, b) if _is_wide(a, b) else _tiled(schedule, a, b)


def _in_blocks(schedule: Schedule, a: View, b: View) -> View:
    """Multiply block by block. Each block of `b` is packed once, and then serves all of `a`."""
    (rows, depth), columns, panel = a.shape, b.shape[1], schedule.machine.panel(a.dtype)
    a, c = schedule.dense(a), View.fresh(Type((rows, columns), a.dtype))
    whole, deep = columns - columns % panel, math.ceil(depth / math.ceil(depth / _BLOCK_DEPTH))
    wide = _BLOCK_BYTES // (_BLOCK_DEPTH * a.dtype.itemsize)
    for across in [*_pieces(range(whole), wide), *_pieces(range(whole, columns), panel)]:
        for down in _pieces(range(depth), deep):
            width = min(panel, len(across))
            panels = b.window([down, across]).reshape((len(down), len(across) // width, width))
            assert panels
            kernel = Contraction(
                outer=(),
                rows=Axis(rows, (depth, 0, columns)),
                columns=Axis(len(across), (0, len(down), 1)),
                depth=(Axis(len(down), (1, width, 0)),),
                accumulate=down.start > 0,
                by_rows=True,
            )
            packed = schedule.copy(panels, View.fresh(panels.type, (1, 0, 2)))
            schedule.launch(
                kernel, [a.window([range(rows), down]), packed, c.window([range(rows), across])]
            )
    return c


def _pieces(span: range, size: int) -> list[range]:
    return [span[i : i + size] for i in range(0, len(span), size)]


def _dots(schedule: Schedule, out: Type, a: View, b: View) -> View:
    """Lower a product with one row or column, which fills no tile, to a multiply and a sum."""
    *batch, rows, depth = a.shape
    shape = (*batch, rows, depth, b.shape[-1])
    left, right = a.reshape((*a.shape, 1)), b.reshape((*batch, 1, *b.shape[-2:]))
    assert left
    assert right
    result = Type((*batch, rows, 1, shape[-1]), out.dtype)
    total = Reduction("add", 2, (len(shape) - 2,), result)
    view = schedule.loop(shape, [left, right], [BodyOp("mul", (0, 1))], [], total)[0].reshape(
        out.shape
    )
    assert view
    return view


def _tiled(schedule: Schedule, a: View, b: View) -> View:
    a = _in_memory(schedule, a)
    if b.strides[-1] != 1 or not b.in_memory:
        b = schedule.dense(b)
    c = View.fresh(Type((*a.shape[:-1], b.shape[-1]), a.dtype))
    batch = [
        Axis(n, (a.strides[i], b.strides[i], c.strides[i])) for i, n in enumerate(a.shape[:-2])
    ]
    kernel = Contraction(
        outer=tuple(merged(batch)),
        rows=Axis(a.shape[-2], (a.strides[-2], 0, c.strides[-2])),
        columns=Axis(b.shape[-1], (0, 1, 1)),
        depth=(Axis(a.shape[-1], (a.strides[-1], b.strides[-2], 0)),),
        # Where all of b stays in cache, c is written in the order that it lies in memory.
        by_rows=math.prod(b.shape[-2:]) <= 1 << 17,
        # A transposed `a` is read in long jumps, and the next tiles read the elements beside those.
        prefetch=a.per_cache_line if a.overflows_cache and a.strides[-2] == 1 else 0,
    )
    schedule.launch(kernel, [a, b, c])
    return c


def _conv_axes(x: View, w: View, y: View, stride: Shape, roles: Sequence[int]) -> dict[str, Axis]:
    """Return a convolution's seven loops.

    `roles` says which of x, w, y are the kernel's a, b, c.
    """
    xs, ws, ys = x.strides, w.strides, y.strides
    loops = {
        "image": (y.shape[0], xs[0], 0, ys[0]),
        "row": (y.shape[2], xs[2] * stride[0], 0, ys[2]),
        "column": (y.shape[3], xs[3] * stride[1], 0, ys[3]),
        "out": (w.shape[0], 0, ws[0], ys[1]),
        "in": (w.shape[1], xs[1], ws[1], 0),
        "down": (w.shape[2], xs[2], ws[2], 0),
        "across": (w.shape[3], xs[3], ws[3], 0),
    }
    return {name: Axis(n, tuple(s[i] for i in roles)) for name, (n, *s) in loops.items()}


def _tap_order(x: View) -> tuple[list[str], list[int]]:
    """Return the loops over a patch in the image's memory order, and the matching weight layout."""
    axes = [axis for axis in x.order() if axis]
    return [("in", "down", "across")[axis - 1] for axis in axes], [*axes, 0]


def conv(schedule: Schedule, out: Type, x: View, w: View, stride: Shape) -> View:
    x = _in_memory(schedule, x)
    taps, weight_order = _tap_order(x)
    w, y = schedule.dense(w, weight_order), View.fresh(out, _CHANNELS_LAST)
    axes = _conv_axes(x, w, y, stride, (0, 1, 2))
    kernel = Contraction(
        outer=(axes["image"], axes["row"]),
        rows=axes["column"],
        columns=axes["out"],
        depth=tuple(merged(axes[name] for name in taps)),
    )
    schedule.launch(kernel, [x, w, y])
    return y


def conv_input(schedule: Schedule, out: Type, y: View, w: View, stride: Shape, _: Shape) -> View:
    y, w = _in_memory(schedule, y), schedule.dense(w, (2, 0, 3, 1))
    x = schedule.zeros(out, _CHANNELS_LAST)
    axes = _conv_axes(x, w, y, stride, (2, 1, 0))
    # Neighbouring patches overlap, which is safe because each tile adds its sums one by one.
    *across, columns = merged([axes["across"], axes["in"]]) or [axes["in"]]
    kernel = Contraction(
        outer=(axes["image"], axes["down"], *across, axes["row"]),
        rows=axes["column"],
        columns=columns,
        depth=(axes["out"],),
        accumulate=True,
    )
    schedule.launch(kernel, [y, w, x])
    return x


def conv_weight(schedule: Schedule, out: Type, x: View, y: View, stride: Shape, _: Shape) -> View:
    if not y.type.size:
        return schedule.zeros(out)
    x, y = _in_memory(schedule, x), schedule.dense(y, _CHANNELS_LAST)
    taps, weight_order = _tap_order(x)
    w = schedule.zeros(out, weight_order)
    axes = _conv_axes(x, w, y, stride, (0, 2, 1))
    # The longest loop gives a tile's rows, since each of them is a sum that runs in parallel.
    loops = merged(axes[name] for name in taps) or [axes["in"]]
    *outer, rows = sorted(loops, key=lambda axis: axis.size)
    # One image at a time keeps its cotangent in cache while every tap passes over it.
    kernel = Contraction(
        outer=(axes["image"], *outer),
        rows=rows,
        columns=axes["out"],
        depth=tuple(merged([axes["row"], axes["column"]])),
        accumulate=True,
        prefetch=x.strides[0] if x.overflows_cache else 0,  # The same place in the next image.
    )
    schedule.launch(kernel, [x, y, w])
    return schedule.dense(w)


_LONGEST = 8  # It is emitted once for each register of a tile. Longer ones gain nothing.


def fuse_epilogues(schedule: Schedule, outputs: list[View]) -> None:
    """Fuse each short loop that is the only reader of a matrix product into that product."""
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
