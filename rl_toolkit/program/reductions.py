"""Primitives that reduce along axes. A reduced axis stays, with length 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rl_toolkit.program import shaping
from rl_toolkit.program.elementwise import cast, div, eq, where
from rl_toolkit.program.ir import INT64, Primitive, Shape, Symbol, Type, each


def _reduced(x: Type, axes: Shape) -> Type:
    return Type(tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)), x.dtype)


def _extreme(name: str, ufunc: Callable[..., Any]) -> Primitive:
    def infer(x: Type, axes: Shape) -> Type:
        if any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"Cannot take the {name} over an empty axis of shape {x.shape}.")
        return _reduced(x, axes)

    def split_among_ties(g: Symbol, out: Symbol, x: Symbol, axes: Shape) -> Symbol:
        winners = eq(x, out)
        return where(winners, div(g, reduce_sum(cast(winners, g.dtype), axes)), 0)

    return Primitive(
        name, 1, infer, lambda x, axes: ufunc(x, axes, keepdims=True), each(split_among_ties)
    )


def _flip(x: Symbol, axis: int) -> Symbol:
    spans = [range(n)[:: -1 if i == axis else 1] for i, n in enumerate(x.shape)]
    return shaping.window(x, tuple(spans))


def sum_to(x: Symbol, shape: Shape) -> Symbol:
    """Sum `x` down to `shape`, which undoes broadcasting."""
    if x.shape == shape:
        return x
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    axes = tuple(axis for axis, n in enumerate(padded) if n != x.shape[axis])
    return shaping.reshape(reduce_sum(x, axes) if axes else x, shape)


reduce_sum: Primitive = Primitive(
    "sum",
    1,
    infer=_reduced,
    kernel=lambda x, axes: np.add.reduce(x, axes, x.dtype, keepdims=True),
    derivative=each(lambda g, out, x, axes: shaping.broadcast(g, x.shape)),
)
reduce_max: Primitive = _extreme("max", np.maximum.reduce)
reduce_min: Primitive = _extreme("min", np.minimum.reduce)

cumsum: Primitive = Primitive(
    "cumsum",
    1,
    infer=lambda x, axis: x,
    kernel=lambda x, axis: np.cumsum(x, axis, x.dtype),
    derivative=each(lambda g, out, x, axis: _flip(cumsum(_flip(g, axis), axis), axis)),
)

# Along the last axis. Equal elements keep their order, and NaN comes last.
argsort: Primitive = Primitive(
    "argsort",
    1,
    infer=lambda x: Type(x.shape, INT64),
    kernel=lambda x: np.argsort(x, kind="stable").astype(INT64),
)
