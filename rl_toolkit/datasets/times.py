"""Orders the rows of each episode by a table's columns of numbers or dates."""

import itertools
import re
from datetime import UTC, datetime

import numpy as np

from rl_toolkit.datasets.columns import Column, Fault
from rl_toolkit.datasets.findings import Findings
from rl_toolkit.errors import InputError, import_optional, pluralize
from rl_toolkit.program.ir import Array

_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)\2\d")
_MONTH_AND_YEAR = re.compile(r"(0\d|1[0-2])\.(19|20)\d\d")  # As a number, it would sort by month.
_NO_DATE = datetime(1, 1, 1)
_ADVICE = "Write dates as 2026-01-31."


def sort_keys(column: Column) -> list[Array]:
    """Return keys that sort a column of times: two if the day may come first or second."""
    column = column.single()
    if column.is_typed:
        if column.cells.dtype.kind not in "mM":
            return [column.numbers()]
        column.require(~np.isnat(column.cells), "has no value")
        return [column.cells]
    values = [x for x in column.distinct.values if x is not None]
    is_text = all(isinstance(x, str) for x in values)
    if is_text and all(map(_MONTH_AND_YEAR.fullmatch, values)):
        return [_seconds(column, False)]
    if 2 * sum(x is not None for x in column.parsed) > len(values):
        return [column.numbers()]
    if is_text:
        return [_seconds(column, day_first) for day_first in _conventions(column, values)]
    try:
        ranks = {x: i for i, x in enumerate(sorted(column.factorized.values))}
    except TypeError:
        raise InputError(f"{column} must hold numbers or dates, all of one kind.") from None
    return [column.by_value([ranks[x] for x in values])]


def _conventions(column: Column, texts: list[str]) -> list[bool]:
    """Return the values of `dayfirst` with which all of the dates exist."""
    found = [x for x in map(_DAY_AND_MONTH.match, texts) if x]
    day_first = all(int(x[3]) <= 12 for x in found)
    month_first = all(int(x[1]) <= 12 and x[2] != "." for x in found)
    if not (day_first or month_first):
        raise InputError(f"{column} has dates with the day first and the month first. {_ADVICE}")
    return [True] * day_first + [False] * month_first if found else [False]


def _seconds(column: Column, day_first: bool) -> Array:
    values = column.distinct.values
    moments = [x and _moment(x, day_first) for x in values]
    fine = column.by_value([x is None or bool(y) for x, y in zip(values, moments, strict=True)])
    column.require_all(column.empty_cells, Fault(fine, "is neither a number nor a date", _ADVICE))
    return column.by_value([x.replace(tzinfo=x.tzinfo or UTC).timestamp() for x in moments if x])


def _moment(text: str, day_first: bool) -> datetime | None:
    """Return the date or time of day in a text, or None. A date must have its year."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        parser = import_optional("dateutil.parser", "tables", "Reading such dates")
    text = text.replace(".", "/") if _MONTH_AND_YEAR.fullmatch(text) else text
    try:
        day_first = day_first and bool(_DAY_AND_MONTH.match(text))
        found: datetime = parser.parse(text, dayfirst=day_first, default=_NO_DATE)
    except (ValueError, OverflowError):
        return None
    is_clock = ":" in text and found.date() == _NO_DATE.date()
    return found if is_clock or found.year > _NO_DATE.year else None


def time_order(
    episode: Array, columns: list[Column], keys: list[list[Array]], findings: Findings
) -> Array:
    """Return the rows by episode, and then by the `sort_keys` of each column of times."""
    readings = list(itertools.product(*keys))
    order, *others = (np.lexsort([*reversed(x), episode]) for x in readings)
    if any((other != order).any() for other in others):
        unclear = next(x for x, each in zip(columns, keys, strict=True) if len(each) > 1)
        raise InputError(
            f"{unclear} has dates such as {unclear.distinct.values[0]!r} that may have the day "
            f"first or the month first, and the two put the rows in different orders. {_ADVICE}"
        )
    tied = np.all([x[order][1:] == x[order][:-1] for x in (episode, *readings[0])], 0)
    if columns and tied.any():
        findings.notices.append(
            f"{columns[0]} repeats a time within an episode in {pluralize(tied.sum(), 'row')}, "
            f"first at {columns[0].place(order[1:][tied].min())}. Those rows keep the table's "
            "order. Check `episode`, and look for duplicate rows."
        )
    return np.asarray(order)
