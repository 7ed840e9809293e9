"""Conversion of Python values to arrays, shapes and axes, and the rules of type promotion."""

import functools
import operator
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import DTYPES, FLOAT32, FLOAT64, Array, DType, Shape

Axes = int | tuple[int, ...] | None
_RANK = {"b": 0, "u": 1, "i": 1, "f": 2}


def as_dtype(dtype: DTypeLike) -> DType:
    found: DType = np.dtype(dtype)
    if found not in DTYPES:
        raise TypeError(f"A tensor holds bool, integers, float32 or float64, not {found}.")
    return found


def as_array(data: object, dtype: DTypeLike | None = None) -> Array:
    """Return a contiguous copy. Python floats become float32, and arrays keep their dtype."""
    array = np.array(data, dtype=dtype, order="C")
    if array.dtype.kind not in _RANK:
        raise TypeError(f"A tensor holds numbers, but got {short_repr(data)}.")
    if dtype is None and array.dtype == FLOAT64 and not hasattr(data, "dtype"):
        first = data
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if not isinstance(first, np.ndarray):
            return array.astype(FLOAT32)
    return array.astype(as_dtype(array.dtype.newbyteorder("=")), copy=False)


@functools.cache
def promote(first: DType, second: DType, second_is_weak: bool = False) -> DType:
    """Return the common dtype.

    Any float outranks any integer, and a Python number (weak) adapts.
    """
    gap = _RANK[second.kind] - _RANK[first.kind]
    if gap > 0:
        return FLOAT32 if second_is_weak and second.kind == "f" else second
    return first if gap < 0 or second_is_weak else np.promote_types(first, second)


def as_shape(shape: int | Iterable[int]) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        sizes = (-1,)
    if any(n < 0 for n in sizes):
        raise InputError(
            f"A shape is a whole number from 0, or a tuple of them, not {short_repr(shape)}."
        )
    return sizes


def as_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    return tuple(sorted(np.lib.array_utils.normalize_axis_tuple(axis, ndim)))
