"""`Column`, which reads and checks one column. An error names the column and its bad rows."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.datasets import cells
from rl_toolkit.envs.spaces import BOUND_TOLERANCE, Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import DTYPES, Array

_MISSING = "has no value"
_ROWS_LISTED = 10
DECIMAL_ADVICE = "Set `decimal` to the table's decimal mark, ',' or '.'."


class Origin(NamedTuple):
    """How a column was stored.

    Attributes:
        lines: The line of each row in a text file or a sheet, or None for any other table.
        decimal: The decimal mark of numbers that are written as text, if it is known.
        is_categorical: Whether the table's library has the column as categories.
    """

    lines: Array | None = None
    decimal: str | None = None
    is_categorical: bool = False


class Factorized(NamedTuple):
    """A column as its distinct values, and each row's index among them."""

    values: list[Any]
    codes: Array


class Fault(NamedTuple):
    """A problem of the cells where `fine` is false. The `advice` is a whole sentence."""

    fine: Array
    problem: str
    advice: str = ""


class Column:
    def __init__(self, name: object, given: Raw, origin: Origin | None = None) -> None:
        self.name, self.origin = name, origin or Origin()
        try:
            self.cells = np.asarray(given)
            if isinstance(given, list | tuple) and self.cells.dtype.kind == "U":
                self.cells = np.array(given, object)  # Or a NaN among text would be text too.
            if self.cells.dtype == object and self.cells.size and np.ndim(self.cells.flat[0]):
                self.cells = np.array(self.cells.tolist())
        except ValueError:
            shapes = [np.shape(x) for x in given]
            row = next((i for i, x in enumerate(shapes) if x != shapes[0]), 0)
            raise InputError(
                f"{self}, row {row}, has shape {shapes[row]}, but the first row has {shapes[0]}."
            ) from None
        if not self.cells.ndim:
            raise InputError(
                f"{short_repr(name)} must have a value for each row, not {short_repr(given)}."
            )

    def __len__(self) -> int:
        return len(self.cells)

    def __str__(self) -> str:
        return f"Column {short_repr(self.name)}"

    @property
    def is_typed(self) -> bool:
        """Whether the cells are of one type that is not text, such as floats or dates."""
        return self.cells.dtype.kind not in "OUST"

    def place(self, row: int) -> str:
        """Name a row as the user knows it: by its line in a file, or else counted from 0."""
        lines = self.origin.lines
        return f"row {row}" if lines is None else f"line {lines[row]}"

    def require(self, fine: Array, problem: str, advice: str = "") -> None:
        self.require_all(Fault(fine, problem, advice))

    def require_all(self, *faults: Fault) -> None:
        if found := [self.describe(x) for x in faults if not x.fine.all()]:
            raise InputError("\n".join(found))

    def describe(self, fault: Fault) -> str:
        """Return a message with the first bad cell of a fault, and the rows of the others."""
        first, *others = np.flatnonzero(~fault.fine.reshape(len(self), -1).all(1)).tolist()
        found = short_repr(self.cells[first : first + 1].tolist()[0])
        text = f"{self}, {self.place(first)}, {fault.problem}: {found}."
        if others:
            hidden = len(others) - _ROWS_LISTED
            text += f" The same holds for {', '.join(map(self.place, others[:_ROWS_LISTED]))}"
            text += f" and {hidden:,} more." if hidden > 0 else "."
        return f"{text} {fault.advice}".rstrip()

    @cached_property
    def distinct(self) -> Factorized:
        """The plain values in order of appearance, with None for an empty cell."""
        every = self.cells.ravel().tolist()
        try:
            found = dict.fromkeys(every)
        except TypeError:
            raise InputError(f"{self} must hold numbers or text.") from None
        plain = list(map(cells.plain, found))
        places = {value: i for i, value in enumerate(dict.fromkeys(plain))}
        place_of = dict(zip(found, map(places.get, plain), strict=True))
        codes = np.fromiter(map(place_of.get, every), np.int64).reshape(self.cells.shape)
        return Factorized(list(places), codes)

    def by_value(self, each: list[Any]) -> Array:
        """Spread one result for each of the `distinct` values over the cells."""
        return np.asarray(np.array(each)[self.distinct.codes])

    @property
    def empty_cells(self) -> Fault:
        return Fault(self.by_value([x is not None for x in self.distinct.values]), _MISSING)

    @cached_property
    def factorized(self) -> Factorized:
        """The `distinct` values of a column that must have no empty cell."""
        self.require_all(self.empty_cells)
        return self.distinct

    @cached_property
    def parsed(self) -> list[float | None]:
        """The number in each of the `distinct` values, or None where there is none."""
        return [cells.as_number(x, self.origin.decimal) for x in self.distinct.values]

    def numbers(self, advice: str = "") -> Array:
        """Return the cells as numbers, with words such as yes and no as 1 and 0.

        `advice` ends the error for a cell that is no number.
        """
        array = self.cells if self.is_typed else self._parse(advice)
        if array.dtype.kind not in "biuf":
            raise InputError(f"{self} holds {array.dtype}. Turn it into numbers or text.")
        if array.dtype.kind == "f":
            too_large = np.abs(array) > np.finfo(np.float32).max
            self.require_all(Fault(~np.isnan(array), _MISSING), Fault(~too_large, "is too large"))
        return array if array.dtype in DTYPES else array.astype(np.float32)

    def _parse(self, advice: str) -> Array:
        values, parsed = self.distinct.values, self.parsed
        if all(x in (None, 0, 1) for x in parsed):
            pairs = zip(values, parsed, strict=True)
            parsed = [cells.as_truth(x) if number is None else number for x, number in pairs]
        fine = [x is None or number is not None for x, number in zip(values, parsed, strict=True)]
        others = (x for x, is_fine in zip(values, fine, strict=True) if not is_fine)
        if any(isinstance(x, str) and cells.needs_decimal(x) for x in others):
            advice = DECIMAL_ADVICE
        self.require_all(self.empty_cells, Fault(self.by_value(fine), "is not a number", advice))
        return self.by_value(parsed).astype(float)

    def booleans(self) -> Array:
        if not self.is_typed:
            letters = [cells.LETTERS.get(str(x).lower()) for x in self.distinct.values]
            if None not in letters:
                return self.by_value(letters)
        array = self.numbers("Write true and false, yes and no, or 1 and 0.")
        self.require((array == 0) | (array == 1), "is neither true nor false")
        return array.astype(bool)

    def single(self) -> "Column":
        """Return the column as a vector, or raise if a row has several values."""
        if self.cells.size != len(self):
            raise InputError(
                f"{self} must have one value in each row, but has shape {self.cells.shape}."
            )
        if self.cells.ndim == 1:
            return self
        return Column(self.name, self.cells.reshape(-1), self.origin)

    def within(self, space: Space) -> Array:
        """Return the values in the space's storage dtype, or raise if one is not in the space."""
        array, shape = self.numbers(), (len(self), *space.shape)
        if np.squeeze(array[0]).shape != np.empty(space.shape, bool).squeeze().shape:
            raise InputError(
                f"{self} has rows of shape {array.shape[1:]}, which are not in {space}."
            )
        array = array.reshape(shape)
        with np.errstate(invalid="ignore"):
            stored = array.astype(space.storage, copy=False)
        if stored.dtype.kind != "f" and stored is not array:
            self.require(stored == array, f"is not in {space}")
        if space.kind != "box" or space.low:
            self.require(space.holds(stored, BOUND_TOLERANCE), f"is not in {space}")
        return stored


def same_length(columns: list[Column]) -> int:
    first = columns[0]
    for other in columns:
        if len(other) != len(first):
            short, long = sorted([first, other], key=len)
            raise InputError(
                f"{short} has no row {len(short)}: it has {len(short):,} rows, and "
                f"{short_repr(long.name)} has {len(long):,}."
            )
    if not len(first):
        raise InputError("The data has no rows.")
    return len(first)
