"""Turns Ctrl-C and SIGTERM into a request to stop at the next step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred(on_signal: Callable[[], None]) -> Iterator[list[int]]:
    """Gives the list of signals so far. A second Ctrl-C interrupts at once, for a stuck step."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        on_signal()

    # A shell starts background jobs with SIGINT ignored, but `kill -INT` should still save them.
    usual = (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler)
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) in usual:
                before[number] = signal.signal(number, handle)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
