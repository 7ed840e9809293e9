"""Primitives that move elements without changing them."""

import math
from typing import Any

import numpy as np

from rl_toolkit.program.ir import INT64, Array, Primitive, Shape, Symbol, Type, each

Spans = tuple[range, ...]


def as_slices(spans: Spans) -> tuple[slice, ...]:
    return tuple(
        slice(s.start, s.stop if s.stop >= 0 else None, s.step) if s else slice(0) for s in spans
    )


def _reshaped(x: Type, shape: Shape) -> Type:
    if math.prod(shape) != x.size or any(n < 0 for n in shape):
        raise ValueError(f"Cannot reshape {x.shape}, which has {x.size} elements, to {shape}.")
    return Type(shape, x.dtype)


def _transposed(x: Type, order: Shape) -> Type:
    if sorted(order) != list(range(len(x.shape))):
        hint = " To exchange two, use `swapaxes`." if len(order) == 2 else ""
        raise ValueError(f"{order} is not an order of all the axes of shape {x.shape}.{hint}")
    return Type(tuple(x.shape[axis] for axis in order), x.dtype)


def _broadcast(x: Type, shape: Shape) -> Type:
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"Cannot broadcast {x.shape} to {shape}.")
    return Type(shape, x.dtype)


def _embed(x: Array, spans: Spans, shape: Shape) -> Array:
    out = np.zeros(shape, x.dtype)
    out[as_slices(spans)] = x
    return out


def _joined(*arguments: Any) -> Type:
    *parts, axis = arguments
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        shapes = ", ".join(str(x.shape) for x in parts)
        raise ValueError(f"Shapes {shapes} must agree on every axis but {axis}.")
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return Type(tuple(shape), parts[0].dtype)


def _own_part(which: int, g: Symbol, out: Symbol, *arguments: Any) -> Symbol:
    *parts, axis = arguments
    start = sum(x.shape[axis] for x in parts[:which])
    spans = [range(n) for n in g.shape]
    spans[axis] = range(start, start + parts[which].shape[axis])
    return window(g, tuple(spans))


def _taken(x: Type, rows: Type) -> Type:
    if rows.size and not x.shape[0]:
        raise IndexError("Cannot take elements from an empty axis.")
    return Type(rows.shape + x.shape[1:], x.dtype)


def _put(base: Array, rows: Array, values: Array, accumulate: bool) -> Array:
    out, rows = np.array(base), np.clip(rows, 0, len(base) - 1)
    if accumulate:
        np.add.at(out, rows, values)
    else:
        out[rows] = values
    return out


def _scatter_back(g: Symbol, out: Symbol, x: Symbol, rows: Symbol) -> Symbol:
    return put(broadcast(g.builder.constant(0, g.dtype), x.shape), rows, g, True)


iota: Primitive = Primitive(
    "iota", 0, infer=lambda n: Type((n,), INT64), kernel=lambda n: np.arange(n, dtype=INT64)
)
reshape: Primitive = Primitive(
    "reshape",
    1,
    infer=_reshaped,
    kernel=lambda x, shape: x.reshape(shape),
    derivative=each(lambda g, out, x, shape: reshape(g, x.shape)),
)
transpose: Primitive = Primitive(
    "transpose",
    1,
    infer=_transposed,
    kernel=lambda x, order: x.transpose(order),
    derivative=each(lambda g, out, x, order: transpose(g, tuple(np.argsort(order).tolist()))),
)
# The cotangent of every primitive is summed to its operand's shape, which is all this one needs.
broadcast: Primitive = Primitive(
    "broadcast", 1, infer=_broadcast, kernel=np.broadcast_to, derivative=each(lambda g, *_: g)
)
window: Primitive = Primitive(
    "window",
    1,
    infer=lambda x, spans: Type(tuple(map(len, spans)), x.dtype),
    kernel=lambda x, spans: x[as_slices(spans)],
    derivative=each(lambda g, out, x, spans: embed(g, spans, x.shape)),
)
# The operand placed in a window of an array of zeros.
embed: Primitive = Primitive(
    "embed",
    1,
    infer=lambda x, spans, shape: Type(shape, x.dtype),
    kernel=_embed,
    derivative=each(lambda g, out, x, spans, shape: window(g, spans)),
)
concatenate: Primitive = Primitive(
    "concatenate",
    None,
    infer=_joined,
    kernel=lambda *arguments: np.concatenate(arguments[:-1], arguments[-1]),
    derivative=_own_part,
)

# Row numbers are clamped, so that no program can leave its buffers. Callers check the range.
take: Primitive = Primitive(
    "take",
    2,
    infer=_taken,
    kernel=lambda x, rows: np.take(x, rows, 0, mode="clip"),
    derivative=each(_scatter_back),
)
# Only the accumulating form is differentiated: overwriting is only used on state.
put: Primitive = Primitive(
    "put",
    3,
    infer=lambda base, rows, values, accumulate: base,
    kernel=_put,
    derivative=lambda which, g, out, base, rows, *_: take(g, rows) if which else g,
)
