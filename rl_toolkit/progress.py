"""Shows progress as a bar on a terminal, as one line in a notebook, or as plain lines."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from rl_toolkit.errors import InputError, short_repr

_showing = threading.Lock()  # Nested work, as in a callback, shows no progress.


class Status(NamedTuple):
    """The fraction of the work that is done, from 0 to 1, and a line that describes it."""

    done: float
    text: str


Draw = Callable[[Status], None]
Style = Callable[[], AbstractContextManager[Draw]]


def check_progress(progress: object) -> None:
    if not (progress is None or isinstance(progress, bool)):
        raise InputError(f"`progress` must be True, False or None, not {short_repr(progress)}.")


@contextmanager
def show_progress(status: Callable[[], Status], progress: bool | None) -> Iterator[None]:
    """Show progress during the block. A thread polls `status`, so the work is not slowed.

    If `progress` is None, it is shown on a terminal and in a notebook. True shows it anywhere.
    """
    check_progress(progress)
    style: Style | None
    if sys.stderr is None or progress is False:
        style = None
    elif "ipykernel" in sys.modules:
        style = _rewritten_line
    elif sys.stderr.isatty():
        style = _bar
    else:
        style = _lines if progress else None
    if style is None or not _showing.acquire(blocking=False):
        yield
        return
    over = threading.Event()
    watch = threading.Thread(target=_watch, args=(status, style, over, bool(progress)), daemon=True)
    try:
        watch.start()
        yield
    finally:
        over.set()
        _showing.release()
        watch.join()


def _watch(status: Callable[[], Status], style: Style, over: threading.Event, asked: bool) -> None:
    pause = 1.0 if style is _lines else 0.2
    if over.wait(pause) and not (asked and status().done == 1):
        return  # Quick work leaves no trace, unless progress was asked for and it is done.
    with style() as draw:
        while not over.is_set():
            draw(status())
            pause = min(30, pause * 1.5) if style is _lines else pause
            over.wait(pause)
        if (last := status()).done:
            draw(last)


@contextmanager
def _lines() -> Iterator[Draw]:
    yield lambda status: print(status.text, file=sys.stderr, flush=True)


@contextmanager
def _rewritten_line() -> Iterator[Draw]:
    """Redraw one line with a carriage return, which works in a notebook without widgets."""

    def draw(status: Status) -> None:
        print(f"\r{status.done:4.0%}  {status.text:100}", end="", file=sys.stderr, flush=True)

    yield draw
    print(file=sys.stderr)


@contextmanager
def _bar() -> Iterator[Draw]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(None), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    with Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("", total=1)
        yield lambda x: bar.update(task, completed=x.done, description=x.text, refresh=True)
