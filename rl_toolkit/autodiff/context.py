"""What each thread is doing right now: recording derivatives, tracing, or both."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_toolkit.autodiff.tracing import Trace
    from rl_toolkit.devices import Device


class _Context(threading.local):
    grad_enabled = True
    trace: Trace | None = None
    uncompiled = False
    """Whether `jit` functions run as they are written, so that one tape spans them."""
    default_device: Device | None = None
    """Where values from the processor go when they meet others, for code that names no device."""
    mode: Hashable = None
    """Set and read by the layers above. A compiled call is traced once for each value."""


context = _Context()


@contextmanager
def scope(**settings: object) -> Iterator[None]:
    before = {name: getattr(context, name) for name in settings}
    vars(context).update(settings)
    try:
        yield
    finally:
        vars(context).update(before)


@contextmanager
def no_grad() -> Iterator[None]:
    """Record no derivatives in this thread. Works as a `with` block and as a decorator."""
    with scope(grad_enabled=False):
        yield
