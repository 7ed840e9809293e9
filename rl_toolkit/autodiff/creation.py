"""Functions that create tensors, as in NumPy. Floats are float32 unless `dtype` says otherwise."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_toolkit.autodiff import functions
from rl_toolkit.autodiff import tensor as core
from rl_toolkit.autodiff.dtypes import as_dtype, as_shape
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, tensor
from rl_toolkit.devices import find_device
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import FLOAT32, INT64


def full(
    shape: int | Sequence[int],
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Return a tensor that is filled with one value.

    Args:
        shape: The shape of the result.
        fill_value: A number, or an array or tensor that is broadcast. Gradients reach a tensor.
        dtype: The dtype of the result, by default that of `fill_value`.
        device: The device of the result, by default that of `fill_value` or the CPU.
    """
    x = fill_value if isinstance(fill_value, Tensor) else tensor(fill_value, dtype, device=device)
    x = x if device is None else x.to(device)
    return x.astype(x.dtype if dtype is None else dtype).broadcast_to(as_shape(shape))


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return zeros of the given `shape` on `device`. The `dtype` is float32 by default."""
    return full(shape, 0.0, dtype, device)


def ones(
    shape: int | Sequence[int], dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Return ones of the given `shape` on `device`. The `dtype` is float32 by default."""
    return full(shape, 1.0, dtype, device)


def zeros_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return zeros with the shape and device of `x`, and its dtype unless `dtype` is given."""
    x = as_tensor(x)
    return zeros(x.shape, x.dtype if dtype is None else dtype, x.device)


def ones_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return ones with the shape and device of `x`, and its dtype unless `dtype` is given."""
    x = as_tensor(x)
    return ones(x.shape, x.dtype if dtype is None else dtype, x.device)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """Return a vector of evenly spaced values, as `np.arange` does.

    Args:
        start: The first value. If it is the only bound given, it is the `stop`, and the start is 0.
        stop: The end of the range, which is not included.
        step: The distance between neighbouring values.
        dtype: The dtype of the result, by default int64 or float32.
        device: The device of the result, by default the CPU.
    """
    if not step:
        raise InputError("`step` cannot be 0.")
    values = np.arange(start, stop, step)
    usual = FLOAT32 if values.dtype.kind == "f" else INT64
    dtype = as_dtype(usual if dtype is None else dtype)
    if stop is None and step == 1:  # In a program, this takes no memory.
        return core.arange(len(values), find_device(device or "cpu")).astype(dtype)
    return tensor(values, dtype, device=device)


def one_hot(indices: ArrayLike, n: int, dtype: DTypeLike = FLOAT32) -> Tensor:
    """Return one-hot rows of `dtype`, shape (..., `n`), for integer `indices` of shape (...)."""
    indices = as_tensor(indices)
    if indices.dtype.kind == "f":
        raise InputError(f"`one_hot` takes integers, not {indices.dtype}. Use `astype(int)`.")
    if operator.index(n) < 1:
        raise InputError(f"`n` must be at least 1, not {short_repr(n)}.")
    indices = indices.astype(INT64)
    ensure(
        (indices >= 0) & (indices < n), IndexError, f"`one_hot` takes indices below {n}, from 0."
    )
    return functions.one_hot(indices, n).astype(dtype)
