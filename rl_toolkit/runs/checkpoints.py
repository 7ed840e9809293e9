"""Saves the named parts of a run together, and brings them back."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from rl_toolkit.errors import FileError
from rl_toolkit.runs.folder import RunFolder

_OPTIONAL = (
    "vitals",
    "lull",
    "trainable",
    "code",
    "dataset",
)  # Parts that format version 1 may lack.
_SECONDS_APART = 30
_COST_FACTOR = 40  # Training runs at least this many times as long as the last save took.


class Part(Protocol):
    """The one owner of some state."""

    def state(self) -> object:
        """Plain data and arrays."""

    def load(self, state: Any, /) -> str | None:
        """Gives a notice, if the run will not go on exactly as it would have."""


class Checkpoints:
    def __init__(self, folder: RunFolder, parts: Mapping[str, Part], every: int | None) -> None:
        """Parts are loaded in order. `every` counts steps; None goes by the clock."""
        self._folder, self._parts, self._every = folder, parts, every
        self._not_before = time.monotonic() + _SECONDS_APART

    def next_after(self, step: int) -> float:
        """The next step that has a checkpoint whatever the time."""
        return (step // self._every + 1) * self._every if self._every else math.inf

    def is_due(self, last_look: int, step: int) -> bool:
        if self._every is None:
            return time.monotonic() >= self._not_before
        return step >= self.next_after(last_look)

    def save(self, publish: Callable[[], None]) -> None:
        """`publish` then writes the files that follow from it, and its time counts too."""
        start = time.monotonic()
        self._folder.save({name: part.state() for name, part in self._parts.items()})
        publish()
        end = time.monotonic()
        self._not_before = end + max(_SECONDS_APART, _COST_FACTOR * (end - start))

    def restore(self) -> list[str] | None:
        """Load the latest, and give the parts' notices. None if there is no checkpoint."""
        if (state := self._folder.latest()) is None:
            return None
        try:
            state = dict.fromkeys(_OPTIONAL) | state
            notices = [part.load(state[name]) for name, part in self._parts.items()]
        except (LookupError, TypeError) as error:
            raise FileError(
                f"The checkpoint in '{self._folder.path}' does not fit this run: {error!r}"
            ) from error
        return [notice for notice in notices if notice]
