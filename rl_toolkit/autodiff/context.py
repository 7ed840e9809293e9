"""Thread-local flags: whether derivatives are recorded, and whether code is being traced."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_toolkit.autodiff.tracing import Trace
    from rl_toolkit.devices import Device


class _Context(threading.local):
    """The flags of the current thread.

    Attributes:
        uncompiled: Whether `jit` functions run eagerly, so that one tape spans them.
        default_device: The device that CPU values move to when they meet values on another device.
        mode: A value that the layers above may set. A `jit` function is traced once per value.
    """

    grad_enabled = True
    trace: Trace | None = None
    uncompiled = False
    default_device: Device | None = None
    mode: Hashable = None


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
    """Stop recording derivatives in this thread. Use it in a `with` block or as a decorator."""
    with scope(grad_enabled=False):
        yield
