"""Writes results and notices to the terminal."""

import json
import logging
import re
import sys

from rl_toolkit.errors import finite_or_none

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Escape the control characters in users' text, so that the terminal does not obey them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


def report(text: str, data: dict[str, object], as_json: bool) -> None:
    line = json.dumps(finite_or_none(data), default=str) if as_json else escape_controls(text)
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


class Notices(logging.Handler):
    """Holds notices back until work starts, so that bad input gets only its error message."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[str] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        if self._held is None:
            say(record.getMessage())
        else:
            self._held.append(record.getMessage())

    def let_through(self) -> None:
        held, self._held = self._held or [], None
        for text in dict.fromkeys(held):  # A file that is read twice repeats its notices.
            say(text)
