"""Matrix products and convolutions. Each family is closed under differentiation."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rl_toolkit.program.ir import Array, Primitive, Shape, Symbol, Type, each


def _product(a: Type, b: Type, flip_a: bool, flip_b: bool) -> Type:
    rows, depth = a.shape[-2:][:: -1 if flip_a else 1]
    other_depth, columns = b.shape[-2:][:: -1 if flip_b else 1]
    if depth != other_depth or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(
            f"Cannot multiply a {rows}x{depth} matrix by a {other_depth}x{columns} one: "
            f"the inner sizes {depth} and {other_depth} must be equal."
        )
    return Type((*a.shape[:-2], rows, columns), a.dtype)


def _by_left(g: Symbol, out: Symbol, a: Symbol, b: Symbol, flip_a: bool, flip_b: bool) -> Symbol:
    return matmul(b, g, flip_b, True) if flip_a else matmul(g, b, False, not flip_b)


def _by_right(g: Symbol, out: Symbol, a: Symbol, b: Symbol, flip_a: bool, flip_b: bool) -> Symbol:
    return matmul(g, a, True, flip_a) if flip_b else matmul(a, g, not flip_a, False)


# The two flags transpose an operand, so a layer's weight is never copied to transpose it.
matmul: Primitive = Primitive(
    "matmul",
    2,
    infer=_product,
    kernel=lambda a, b, flip_a, flip_b: (a.mT if flip_a else a) @ (b.mT if flip_b else b),
    derivative=each(_by_left, _by_right),
)


def _convolved(x: Type, w: Type, stride: Shape) -> Type:
    fits = len(x.shape) == 4 and x.shape[1] == w.shape[1]
    if not fits or x.shape[2] < w.shape[2] or x.shape[3] < w.shape[3]:
        raise ValueError(
            f"This convolution takes (batch, {w.shape[1]}, height, width) of at least "
            f"{w.shape[2]}x{w.shape[3]} pixels, but got {x.shape}."
        )
    size = [(x.shape[i] - w.shape[i]) // stride[i - 2] + 1 for i in (2, 3)]
    return Type((x.shape[0], w.shape[0], *size), x.dtype)


def _taps(kernel: Shape, out: Shape, stride: Shape) -> Iterator[tuple[Any, Any]]:
    """Yield the index of each kernel position, with the slice of pixels that it multiplies."""
    for i, j in np.ndindex(kernel[2:]):
        rows = slice(i, i + stride[0] * out[2], stride[0])
        columns = slice(j, j + stride[1] * out[3], stride[1])
        yield (..., i, j), (..., rows, columns)


def _conv(x: Array, w: Array, stride: Shape) -> Array:
    shape = _convolved(Type(x.shape, x.dtype), Type(w.shape, w.dtype), stride).shape
    taps = _taps(w.shape, shape, stride)
    out = sum(np.tensordot(x[pixels], w[tap], (1, 1)) for tap, pixels in taps)
    return np.moveaxis(np.asarray(out), 3, 1)


def _conv_input(g: Array, w: Array, stride: Shape, shape: Shape) -> Array:
    out = np.zeros(shape, g.dtype)
    for tap, pixels in _taps(w.shape, g.shape, stride):
        out[pixels] += np.moveaxis(np.tensordot(g, w[tap], (1, 0)), 3, 1)
    return out


def _conv_weight(x: Array, g: Array, stride: Shape, shape: Shape) -> Array:
    out = np.empty(shape, g.dtype)
    for tap, pixels in _taps(shape, g.shape, stride):
        out[tap] = np.tensordot(g, x[pixels], ((0, 2, 3), (0, 2, 3)))
    return out


# Images are (batch, channels, height, width), weights (out, in, height, width); no padding.
conv: Primitive = Primitive(
    "conv",
    2,
    infer=_convolved,
    kernel=_conv,
    derivative=each(
        lambda g, out, x, w, stride: conv_input(g, w, stride, x.shape),
        lambda g, out, x, w, stride: conv_weight(x, g, stride, w.shape),
    ),
)
conv_input: Primitive = Primitive(
    "conv_input",
    2,
    infer=lambda y, w, stride, shape: Type(shape, y.dtype),
    kernel=_conv_input,
    derivative=each(
        lambda g, out, y, w, stride, shape: conv(g, w, stride),
        lambda g, out, y, w, stride, shape: conv_weight(g, y, stride, w.shape),
    ),
)
conv_weight: Primitive = Primitive(
    "conv_weight",
    2,
    infer=lambda x, y, stride, shape: Type(shape, y.dtype),
    kernel=_conv_weight,
    derivative=each(
        lambda g, out, x, y, stride, shape: conv_input(y, g, stride, x.shape),
        lambda g, out, x, y, stride, shape: conv(x, g, stride),
    ),
)
