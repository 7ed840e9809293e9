"""NumPy-style indexing, built from the `window` and `take` primitives."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from rl_toolkit.autodiff.context import no_grad
from rl_toolkit.autodiff.tensor import Tensor, arange, as_tensor, bind, where
from rl_toolkit.autodiff.torch_compat import with_numpy_keywords
from rl_toolkit.errors import InputError
from rl_toolkit.program import ir, shaping


def ensure(condition: Tensor, error: type[Exception], message: str) -> None:
    """Raise `error` unless the condition holds everywhere. Compiled code then changes no state."""
    bind(ir.assertion, (condition.all(),), (error, message))


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Return `x[rows]` for int64 rows that are known to be in range."""
    return bind(shaping.take, (x, rows))


def put_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Return `x` with some rows replaced, detached. If a row repeats, any of its values is kept."""
    with no_grad():
        return bind(shaping.put, (x, rows, values), (False,))


def _positions(index: Tensor, length: int) -> Tensor:
    if index.dtype.kind not in "iu" and index.size:
        raise IndexError(f"Indices must be integers, not {index.dtype}.")
    index = index.astype(ir.INT64)
    message = f"An index is out of range for an axis of length {length}."
    ensure((index >= -length) & (index < length), IndexError, message)
    return where(index < 0, index + length, index)


def _gather(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Return `x[indices]` for in-range indices into the leading axes."""
    leading, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    flat = indices[0]
    for index, length in zip(indices[1:], leading[1:], strict=True):
        flat = flat * length + index
    return take_rows(x if len(indices) == 1 else x.reshape(math.prod(leading), *rest), flat)


@with_numpy_keywords
def take_along_axis(x: ArrayLike, indices: ArrayLike, axis: int = -1) -> Tensor:
    """Return the elements of `x` at `indices` along `axis`, as `np.take_along_axis` does."""
    x = as_tensor(x)
    chosen = as_tensor(indices, x.device)
    if chosen.ndim != x.ndim:
        raise ValueError(f"Indices of shape {chosen.shape} need as many axes as shape {x.shape}.")
    grid = [arange(n, x.device).reshape(n, *[1] * (x.ndim - i - 1)) for i, n in enumerate(x.shape)]
    axis = normalize_axis_index(axis, x.ndim)
    grid[axis] = _positions(chosen, x.shape[axis])
    return _gather(x, grid)


class _BooleanIndexError(InputError, IndexError):
    """An index was one boolean. NumPy adds an axis for it, but most people mean 0 or 1."""


def _is_scalar_bool(part: object) -> bool:
    if isinstance(part, Tensor | np.ndarray):
        return not part.ndim and part.dtype == ir.BOOL
    return isinstance(part, bool | np.bool_)


def _parts(x: Tensor, index: object) -> list[Any]:
    """Normalise an index to a list of None, slices, ints, integer tensors and one Ellipsis."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        if part is None or part is Ellipsis or isinstance(part, slice):
            parts.append(part)
        elif _is_scalar_bool(part):
            raise _BooleanIndexError(
                "A single True or False is not an index. Convert it with `int`, or use None for a "
                "new axis."
            )
        elif not isinstance(part, Tensor | np.ndarray | list | tuple):
            parts.append(operator.index(part))
        elif (array := as_tensor(part, x.device)).dtype != ir.BOOL:
            parts.append(array)
        else:
            parts += [
                _MaskPositions(at, n)
                for at, n in zip(array.numpy().nonzero(), array.shape, strict=True)
            ]
    ellipses = sum(part is Ellipsis for part in parts)
    if ellipses > 1 or sum(part is not None for part in parts) - ellipses > x.ndim:
        raise IndexError(f"Too many indices for a tensor of shape {x.shape}.")
    return parts if ellipses else [*parts, Ellipsis]


class _MaskPositions:
    """The positions along one axis at which a boolean mask is true."""

    def __init__(self, positions: ir.Array, length: int) -> None:
        self.positions, self.length = positions, length


def select(x: Tensor, index: object) -> Tensor:
    parts = _parts(x, index)
    skipped = x.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    fancy = [i for i, part in enumerate(parts) if isinstance(part, Tensor | _MaskPositions)]
    spans: list[range] = []
    shape: list[int] = []
    lookups: dict[int, Tensor] = {}
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        for piece in [slice(None)] * skipped if part is Ellipsis else [part]:
            length = x.shape[len(spans)]
            span = range(length)
            if isinstance(piece, slice):
                span = span[piece]
            elif isinstance(piece, int) and not fancy:
                if not -length <= piece < length:
                    raise IndexError(
                        f"Index {piece} is out of range for an axis of length {length}."
                    )
                spans.append(range(span[piece], span[piece] + 1))
                continue
            elif isinstance(piece, _MaskPositions):
                if piece.length != length:
                    raise IndexError(
                        f"A mask of length {piece.length} does not fit an axis of {length}."
                    )
                lookups[len(shape)] = as_tensor(piece.positions, x.device)
            else:
                lookups[len(shape)] = _positions(as_tensor(piece, x.device), length)
            spans.append(span)
            shape.append(len(span))
    if spans != [range(n) for n in x.shape]:
        x = bind(shaping.window, (x,), (tuple(spans),))
    if not lookups:
        return x.reshape(shape)

    others = [axis for axis in range(len(shape)) if axis not in lookups]
    found = _gather(x.reshape(shape).transpose([*lookups, *others]), list(lookups.values()))
    # As in NumPy, looked-up axes stay in place if they are neighbours, and come first otherwise.
    places = [i for i, part in enumerate(parts) if i in fancy or isinstance(part, int)]
    before = min(lookups) if places[-1] - places[0] < len(places) else 0
    new = found.ndim - len(others)
    return found.transpose(
        [*range(new, new + before), *range(new), *range(new + before, found.ndim)]
    )
