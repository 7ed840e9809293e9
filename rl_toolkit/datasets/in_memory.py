"""Finds the named columns of a table in memory: a data frame, a dict of columns, or the like."""

from collections.abc import Mapping, Sequence

import numpy as np

from rl_toolkit.datasets.columns import Column, Origin
from rl_toolkit.datasets.findings import listing
from rl_toolkit.datasets.labels import fold
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, did_you_mean, short_repr

Name = str | int


def find_name(name: Name, names: Sequence[object], where: str) -> int:
    """Return the position of `name`, or else of the one name that differs in case or spaces."""
    found = [i for i, x in enumerate(names) if x == name]
    found = found or [i for i, x in enumerate(names) if fold(str(x)) == fold(str(name))]
    if len(found) > 1:
        raise InputError(f"There are {len(found)} columns named {short_repr(name)} in {where}.")
    if not found:
        ending = did_you_mean(str(name), map(str, names))
        raise InputError(
            f"There is no column {short_repr(name)} in {where}{ending}"
            + (f" It has {listing(names, 30)}." if len(names) else "")
        )
    return found[0]


def _names_in(table: Raw) -> list[object]:
    if isinstance(table, np.ndarray | np.void):
        return list(table.dtype.names or ())
    if isinstance(table, Mapping) or hasattr(table, "keys"):
        return list(table.keys())
    return list(getattr(table, "column_names", None) or getattr(table, "columns", ()))


def get_column(table: Raw, name: Name) -> Raw:
    """Return a column of a table, or a value of a row, by name."""
    try:
        found = table[name]
        # For a repeated name pandas gives a frame, and for a number Polars gives a row.
        if not hasattr(found, "columns") or getattr(table.columns, "nlevels", 1) > 1:
            return found
    except Exception:  # Each library has an error of its own for this.
        pass
    names = _names_in(table)
    return table[names[find_name(name, names, f"this {type(table).__name__}")]]


def require_named_columns(table: Raw) -> None:
    """Refuse what gives a row for `table[i]`, or no data for `table[name]`."""
    if isinstance(table, list | tuple | np.ndarray) and not _names_in(table):
        raise InputError(
            "An array or a list of rows has no named columns. Make it a data frame, or a dict of "
            "columns: `dict(enumerate(array.T))` names those of a 2-D array by their numbers."
        )
    if hasattr(table, "collect_schema") and hasattr(table, "collect"):
        raise InputError("This table is lazy. Pass `table.collect()`.")


def frame_column(table: Raw, name: Name, decimal: str | None) -> Column:
    """Return a column, with what its library knows of its type."""
    import narwhals  # Only a program that reads a table waits for this import.

    given = get_column(table, name)
    series = narwhals.from_native(given, series_only=True, pass_through=True)
    dtype = series.dtype if isinstance(series, narwhals.Series) else None
    is_categorical = isinstance(dtype, narwhals.Categorical | narwhals.Enum)
    return Column(name, given, Origin(decimal=decimal, is_categorical=is_categorical))
