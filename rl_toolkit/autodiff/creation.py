"""New tensors, with NumPy's meaning. Floats are float32 unless `dtype` says otherwise."""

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
    """`fill_value`, broadcast to `shape`, as `dtype` on `device`. Gradients reach a tensor."""
    x = fill_value if isinstance(fill_value, Tensor) else tensor(fill_value, dtype, device=device)
    x = x if device is None else x.to(device)
    return x.astype(x.dtype if dtype is None else dtype).broadcast_to(as_shape(shape))


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Zeros of that `shape`, on `device`. `dtype` is by default float32."""
    return full(shape, 0.0, dtype, device)


def ones(
    shape: int | Sequence[int], dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """Ones of that `shape`, on `device`. `dtype` is by default float32."""
    return full(shape, 1.0, dtype, device)


def zeros_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros with the shape, the device and by default the `dtype` of `x`."""
    x = as_tensor(x)
    return zeros(x.shape, x.dtype if dtype is None else dtype, x.device)


def ones_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """Ones with the shape, the device and by default the `dtype` of `x`."""
    x = as_tensor(x)
    return ones(x.shape, x.dtype if dtype is None else dtype, x.device)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """A vector from `start` by `step` up to `stop`, which is left out. One number is the `stop`.

    `dtype` is by default int64 or float32, and `device` the processor.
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
    """(..., `n`) of that `dtype` for `indices` (...), with 1 at each index and 0 elsewhere."""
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
