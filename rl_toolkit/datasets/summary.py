"""Says in a line for each column how a table was read."""

from collections.abc import Mapping

import numpy as np

from rl_toolkit.datasets.cells import Label
from rl_toolkit.datasets.columns import Column
from rl_toolkit.datasets.findings import listing
from rl_toolkit.datasets.labels import boolean_words
from rl_toolkit.datasets.schema import TableSchema
from rl_toolkit.datasets.table_columns import Actions
from rl_toolkit.errors import pluralize, short_repr


def table_summary(
    found: Mapping[str, list[Column]], schema: TableSchema, actions: Actions
) -> tuple[str, ...]:
    """Return the lines for the columns of each role."""
    readings = {
        "obs": [_values(x, to.labels) for x, to in zip(found["obs"], schema.columns, strict=True)],
        "action": [_action(x, actions) for x in found["action"]],
        "reward": list(map(_values, found["reward"])),
        "episode": [pluralize(len(x.distinct.values), "id") for x in found["episode"]],
        "time": list(map(_times, found["time"])),
    }
    readings |= {x: list(map(_flags, found[x])) for x in ("terminated", "truncated", "mask")}
    return tuple(
        f"{role} {short_repr(column.name)}: {text}"
        for role, texts in readings.items()
        for column, text in zip(found[role], texts, strict=True)
    )


def _values(column: Column, labels: tuple[Label, ...] = ()) -> str:
    if labels:
        return f"{pluralize(len(labels), 'label')}: {listing(labels)}"
    if words := boolean_words(column):
        return f"{words[0]!r} as 0 and {words[1]!r} as 1"
    numbers = column.numbers()
    kind = "numbers" if numbers.size == len(column) else f"{numbers[0].size:,} numbers to a row,"
    return f"{kind} from {float(numbers.min()):.12g} to {float(numbers.max()):.12g}"


def _action(column: Column, actions: Actions) -> str:
    if actions.labels or actions.space.kind == "box" or column.cells.size != len(column):
        return _values(column, actions.labels)
    taken = np.unique(column.numbers()).astype(int).tolist()
    return f"{pluralize(len(taken), 'whole number')}: {listing(taken)}"


def _times(column: Column) -> str:
    if column.cells.dtype.kind in "mM" or (not column.is_typed and None in column.parsed):
        return "dates or times, which order the rows"
    return "numbers, which order the rows"


def _flags(column: Column) -> str:
    flags = column.booleans()
    return f"true in {flags.sum():,} of {pluralize(flags.size, 'cell')}"
