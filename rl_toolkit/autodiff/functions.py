"""Functions that combine, split and multiply tensors."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from rl_toolkit.autodiff.tensor import Tensor, arange, as_tensor, bind, unify, unify_strong
from rl_toolkit.autodiff.torch_compat import with_numpy_keywords
from rl_toolkit.program import elementwise, products, shaping
from rl_toolkit.program.ir import Shape


def maximum(x: ArrayLike, y: ArrayLike) -> Tensor:
    """Return the elementwise maximum of `x` and `y`, broadcast. A tie splits the gradient."""
    return bind(elementwise.maximum, unify_strong(x, y))


def minimum(x: ArrayLike, y: ArrayLike) -> Tensor:
    """Return the elementwise minimum of `x` and `y`, broadcast. A tie splits the gradient."""
    return bind(elementwise.minimum, unify_strong(x, y))


@with_numpy_keywords
def concatenate(tensors: Iterable[ArrayLike], axis: int = 0) -> Tensor:
    """Return `tensors` joined along `axis`. Their other axes must have equal lengths."""
    parts = _operands(tensors)
    return bind(shaping.concatenate, parts, (normalize_axis_index(axis, parts[0].ndim),))


@with_numpy_keywords
def stack(tensors: Iterable[ArrayLike], axis: int = 0) -> Tensor:
    """Return `tensors`, which must all have one shape, joined along a new `axis`."""
    parts = _operands(tensors)
    axis = normalize_axis_index(axis, parts[0].ndim + 1)
    return concatenate([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)


def _operands(tensors: Iterable[ArrayLike]) -> list[Tensor]:
    if not (parts := list(tensors)):
        raise ValueError("There must be at least one tensor to join.")
    return list(unify_strong(*parts))


@with_numpy_keywords
def split(x: ArrayLike, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Return `x` cut along `axis`. `sections` is a number of equal parts, or the cut positions."""
    x = as_tensor(x)
    axis = normalize_axis_index(axis, x.ndim)
    length = x.shape[axis]
    if isinstance(sections, int | np.integer):
        if sections < 1 or length % sections:
            raise ValueError(
                f"An axis of length {length} has no {sections} equal parts. As in NumPy, a number "
                "counts the parts, and a list gives the positions to split at."
            )
        sections = [i * length // int(sections) for i in range(1, sections)]
    ends = itertools.pairwise([0, *sections, length])
    return [x[(*[slice(None)] * axis, slice(start, stop))] for start, stop in ends]


def one_hot(index: Tensor, n: int) -> Tensor:
    """Return booleans with a new last axis of length `n`, true at `index`."""
    return index.reshape(*index.shape, 1) == arange(n, index.device)


def flatten(x: Tensor, start: int = 1) -> Tensor:
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:]))


def linear(x: ArrayLike, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, weight = unify(x, weight)
    shape, (n_out, n_in) = x.shape, weight.shape
    if shape[-1:] != (n_in,):
        raise ValueError(
            f"This layer takes {n_in} features on the last axis, but got shape {shape}."
        )
    if len(shape) != 2:
        rows = x.reshape(math.prod(shape[:-1]), n_in)
        return linear(rows, weight, bias).reshape(*shape[:-1], n_out)
    y = bind(products.matmul, (x, weight), (False, True))
    return y if bias is None else y + bias


def pad(x: Tensor, margins: Shape) -> Tensor:
    """Pad both ends of the last axes with zeros."""
    if not any(margins):
        return x
    margins = (0,) * (x.ndim - len(margins)) + margins
    spans = tuple(range(m, m + n) for m, n in zip(margins, x.shape, strict=True))
    shape = tuple(n + 2 * m for m, n in zip(margins, x.shape, strict=True))
    return bind(shaping.embed, (x,), (spans, shape))


def conv2d(x: ArrayLike, weight: Tensor, stride: Shape, padding: Shape) -> Tensor:
    x, weight = unify(x, weight)
    return bind(products.conv, (pad(x, padding), weight), (stride,))
