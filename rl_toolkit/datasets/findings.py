"""Collects what reading a table finds, so that the user hears of all problems at once."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from rl_toolkit.errors import InputError, short_repr

T = TypeVar("T")


class Findings:
    """The problems that keep a table from being read, and the notices about one that can be."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.notices: list[str] = []

    def attempt(self, read: Callable[..., T], *arguments: Any) -> T:
        """Return what `read` returns, or note its error. Call `raise_problems` before using it."""
        try:
            return read(*arguments)
        except InputError as error:
            self.problems += str(error).splitlines()
            return cast(T, None)

    def raise_problems(self) -> None:
        problems = list(dict.fromkeys(self.problems))
        if len(problems) > 1:
            raise InputError("\n- ".join([f"The table has {len(problems)} problems:", *problems]))
        if problems:
            raise InputError(problems[0])


def listing(values: Iterable[object], most: int = 8) -> str:
    """List the first few values for a message, and say how many more there are."""
    every = list(values)
    shown = ", ".join(short_repr(x, 40) for x in every[:most])
    return shown + (f" and {len(every) - most:,} more" if every[most:] else "")
