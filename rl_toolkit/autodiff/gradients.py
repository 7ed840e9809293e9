"""The container that a backward pass fills."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rl_toolkit.autodiff.context import context
from rl_toolkit.autodiff.functions import minimum
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, full, tensor
from rl_toolkit.devices import find_device
from rl_toolkit.errors import GradientMismatchError, GradientNotFoundError, TraceError, short_repr

_RAISE = object()


class Gradients(MutableMapping[Tensor, Tensor]):
    """A mapping from parameters and other leaf tensors to their gradients.

    `loss.backward()` returns one. Keys are compared by identity, and values are detached tensors.
    The operators `+`, `*` and `/` return new containers.

    Args:
        entries: The gradients to start with, by leaf.
    """

    def __init__(self, entries: Mapping[Tensor, ArrayLike] | None = None) -> None:
        self._store: dict[Tensor, Tensor] = {}
        self._closed = False  # Whether a backward pass drops the leaves that have no entry.
        self._trace = context.trace
        self._borrowed = False  # Whether it stands for an argument of a `jit` function.
        for leaf, gradient in (entries or {}).items():
            self[leaf] = gradient

    @classmethod
    def _of(cls, entries: Iterable[tuple[Tensor, Tensor]], closed: bool = False) -> Gradients:
        gradients = cls()
        gradients._store, gradients._closed = dict(entries), closed
        return gradients

    def _entries(self, writing: bool = False) -> dict[Tensor, Tensor]:
        if context.trace and (context.trace is not self._trace or (writing and self._borrowed)):
            raise TraceError(
                "A `jit` function can read Gradients only as an argument, and change only those "
                "that it made. Pass them in and return `grads + loss.backward()`, "
                "or run with jit=False."
            )
        return self._store

    def __len__(self) -> int:
        return len(self._entries())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._entries())

    def __contains__(self, leaf: object) -> bool:
        return leaf in self._entries()

    def __getitem__(self, leaf: Tensor) -> Tensor:
        return self._find(leaf, None, None)

    def get(
        self,
        leaf: Tensor,
        default: object = None,
        *,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> Any:
        """Return the gradient of a leaf, which has the leaf's shape.

        Args:
            leaf: The parameter or leaf tensor to look up.
            default: The result if there is no gradient for `leaf`.
            device: The device that the gradient must be on, by default the leaf's. A mismatch
                raises.
            dtype: The dtype that the gradient must have, by default the leaf's. A mismatch raises.
        """
        return self._find(leaf, device, dtype) if leaf in self else default

    def pop(
        self,
        leaf: Tensor,
        default: object = _RAISE,
        *,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> Any:
        """Remove and return the gradient of a leaf. After an error, the gradient stays.

        Args:
            leaf: The parameter or leaf tensor to look up.
            default: The result if there is no gradient. Without it, a missing gradient raises.
            device: The device that the gradient must be on, by default the leaf's.
            dtype: The dtype that the gradient must have, by default the leaf's.
        """
        if leaf not in self and default is not _RAISE:
            return default
        gradient = self._find(leaf, device, dtype)
        del self[leaf]
        return gradient

    def _find(self, leaf: Tensor, device: str | None, dtype: DTypeLike | None) -> Tensor:
        if (stored := self._entries().get(leaf)) is None:
            raise self._absent(leaf)
        place = leaf.device if device is None else device
        kind = leaf.dtype if dtype is None else np.dtype(dtype)
        if stored.device != place or stored.dtype != kind:
            asked = "was asked for" if device or dtype is not None else "is what it now holds"
            fix = f"`grads.to('{place}')`" if stored.device != place else "`astype` on the gradient"
            raise GradientMismatchError(
                f"The gradient of {leaf._label()} is stored as {stored.dtype} on "
                f"'{stored.device}', but {kind} on '{place}' {asked}. Ask for it with "
                f"device='{stored.device}', dtype='{stored.dtype}', convert it with {fix}, "
                "or run the backward pass again."
            )
        return stored

    def _absent(self, leaf: object) -> GradientNotFoundError:
        if not isinstance(leaf, Tensor):
            return GradientNotFoundError(
                f"Gradients are looked up by tensor, not by {short_repr(leaf)}. "
                "For paths, use `grads.named(model)`."
            )
        if not leaf.requires_grad:
            cause = "it is frozen, a buffer, or made without requires_grad=True"
        elif leaf._node is not None:
            cause = "it is an intermediate value, not a leaf; use `rl.grad(loss, value)`"
        else:
            cause = "the loss does not depend on it, or these gradients belong to a clone"
        return GradientNotFoundError(
            f"There is no gradient for {leaf._label()} among these {len(self)}: {cause}. "
            "`grads.get` gives None instead of this error."
        )

    def __setitem__(self, leaf: Tensor, gradient: ArrayLike) -> None:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"Gradients are stored by tensor, not by {short_repr(leaf)}.")
        value = as_tensor(gradient, leaf.device)
        if value._type != leaf._type or value.device is not leaf.device:
            raise GradientMismatchError(
                f"The gradient of {leaf._label()} must be {leaf._type} on '{leaf.device}', but "
                f"got {value._type} on '{value.device}'. Use `reshape`, `astype` or `to` first."
            )
        self._entries(writing=True)[leaf] = value.detach()

    def __delitem__(self, leaf: Tensor) -> None:
        if self._entries(writing=True).pop(leaf, None) is None:
            raise self._absent(leaf)

    def clear(self) -> None:
        """Remove all entries."""
        self._entries(writing=True).clear()

    def _reset(self, leaves: Iterable[Tensor]) -> None:
        self.clear()
        self._store |= {x: full(x.shape, 0, x.dtype, x.device) for x in leaves}
        self._closed = True

    def _accumulate(self, other: Gradients) -> None:
        sums = {
            leaf: self[leaf] + gradient if leaf in self else gradient
            for leaf, gradient in other._entries().items()
            if leaf in self or not self._closed
        }
        self._entries(writing=True).update(sums)

    def named(self, module: Stateful) -> dict[str, Tensor]:
        """Return the gradients of the parameters in `module`, as a dict by parameter path."""
        return {path: self[leaf] for path, leaf in module._variables().items() if leaf in self}

    def select(self, module: Stateful) -> Gradients:
        """Return a new container with only the gradients of the parameters in `module`."""
        entries = self._entries()
        leaves = [leaf for leaf in module._variables().values() if leaf in entries]
        return Gradients._of(((leaf, entries[leaf]) for leaf in leaves), self._closed)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Gradients:
        entries = self._entries().items()
        return Gradients._of(((leaf, function(g).detach()) for leaf, g in entries), self._closed)

    def __add__(self, other: Gradients) -> Gradients:
        if not isinstance(other, Gradients):
            return NotImplemented
        sums = dict(self._entries())
        for leaf, gradient in other._entries().items():
            sums[leaf] = sums[leaf] + gradient if leaf in sums else gradient
        return Gradients._of(sums.items(), self._closed and other._closed)

    def __mul__(self, factor: float | Tensor) -> Gradients:
        scale = factor if isinstance(factor, Tensor) else float(factor)
        if isinstance(scale, Tensor) and scale.shape:
            raise ValueError(f"Gradients are scaled by one number, not by shape {scale.shape}.")
        return self._map(lambda gradient: (gradient * scale).astype(gradient.dtype))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Tensor) -> Gradients:
        return self * (1 / divisor)

    def norm(self) -> Tensor:
        """Return the global L2 norm of all gradients together, as a scalar tensor."""
        squares = [(gradient * gradient).sum() for gradient in self._entries().values()]
        return sum(squares[1:], squares[0]).sqrt() if squares else tensor(0.0)

    def clip(self, max_norm: float) -> Gradients:
        """Return the gradients scaled by one factor so that their norm is at most `max_norm`."""
        if not isinstance(max_norm, Tensor) and not max_norm > 0:
            raise ValueError(f"`max_norm` must be positive, not {max_norm}.")
        return self * minimum(max_norm / self.norm(), 1)

    def to(self, device: str) -> Gradients:
        """Return a new container with every gradient moved to `device`."""
        target = find_device(device)
        return self._map(lambda gradient: gradient.to(target))

    def __repr__(self) -> str:
        return f"Gradients({', '.join(leaf._label() for leaf in self._store)})"
