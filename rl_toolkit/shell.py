"""Quotes arguments for the user's shell, in the commands that the toolkit prints."""

import json
import os
import re
import shlex
from collections.abc import Iterable

_JSON_TEXT = re.compile(r'"(\\.|[^"\\])*"')


def _is_windows() -> bool:
    return os.name == "nt"


def command_line(arguments: Iterable[str]) -> str:
    """Join and quote arguments. On Windows, both cmd.exe and PowerShell can read the result."""
    return " ".join(map(_for_windows if _is_windows() else shlex.quote, arguments))


def _for_windows(argument: str) -> str:
    if re.fullmatch(r"[\w./:\\=+-]+", argument):
        return argument
    # Backslashes count only before a quote, and cmd.exe knows no single quotes.
    return '"' + re.sub(r'(\\*)("|$)', r"\1\1\2\2", argument) + '"'


def data_argument(value: object) -> str:
    """Return plain data as one argument: JSON, or YAML for PowerShell, which drops quotes."""
    text = json.dumps(value)
    if not _is_windows():
        return text
    return _JSON_TEXT.sub(lambda x: "'" + json.loads(x[0]).replace("'", "''") + "'", text)
