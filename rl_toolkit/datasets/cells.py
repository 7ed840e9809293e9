"""Says what one cell of a table holds: a number, a truth value, other text, or nothing."""

import numbers
import re
from decimal import Decimal

import numpy as np

Label = str | float | bool
# Each pair is false and true. The single letters count only in a column of flags.
BOOLEAN_PAIRS = ("false", "true"), ("no", "yes"), ("off", "on")
_TRUTH = {word: bool(i) for pair in BOOLEAN_PAIRS for i, word in enumerate(pair)}
LETTERS = {"f": False, "t": True, "n": False, "y": True}

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_CODE = re.compile(r"0\d+")
_MISSING_MARKERS = re.compile(
    r"n/?a|<na>|nan|null|\\n|[+-]?inf(inity)?|[-\u2013\u2014?.]+|#.*[a!?]"
)
_THOUSANDS = {".": r"[,'\u2019\s]", ",": r"[.'\u2019\s]"}  # By the decimal mark.
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{mark}]\d*)?")
    for mark, separator in _THOUSANDS.items()
}
_SYMBOL = r"(?:[%$\u00a2-\u00a5\u20a0-\u20c0]|[A-Z]{1,2}\$|USD|EUR|GBP|CHF|JPY|kr)"
_DIGITS = r"[+\u2212-]?[.,]?\d[\d.,'\u2019\s]*(?:[eE][+-]?\d+)?"
_WITH_MARKS = re.compile(_DIGITS)
_FORMATTED = re.compile(
    rf"['(+-]?{_SYMBOL}?\s*{_DIGITS}{_SYMBOL}?[)-]?"  # An amount.
    r"|\[[\d\s.,;eE+-]+\]|\([\d\s.,;eE+-]+\)"  # A list. A bin such as (0, 10] is neither.
    r"|(\d{1,4}([-/.]\d{1,4}){2}([ T].*)?)"  # A date.
)
_WITH_UNIT = re.compile(rf"{_DIGITS}[^\d\s+]{{1,8}}")
_RANGE = re.compile(r"\d+\s*\+|[<>\u2264\u2265]=?\s*\d+|\d+\s*[-\u2013]\s*\d+")


def plain(value: object) -> object:
    """Return a cell as a plain Python value with any text stripped, or None if it is empty."""
    value = value.item() if isinstance(value, np.generic) else value
    value = value.decode() if isinstance(value, bytes) else value
    if isinstance(value, str):
        return value.strip() or None
    if value is None or value is np.ma.masked or str(value) in ("nan", "NaN", "NaT", "<NA>"):
        return None
    if hasattr(value, "closed"):  # One of pandas' intervals, as `cut` makes them.
        return str(value)
    return float(value) if isinstance(value, Decimal) else value


def as_number(value: object, decimal: str | None = None) -> float | None:
    """Return the number in a plain cell, or None. Thousands separators need a `decimal` mark."""
    if not isinstance(value, str):
        return float(value) if isinstance(value, numbers.Real) else None
    text = value.replace("\u2212", "-")
    if decimal:
        if _GROUPED[decimal].fullmatch(text):
            text = re.sub(_THOUSANDS[decimal], "", text)
        if decimal == "," and "." in text:
            return None
        text = text.replace(decimal, ".")
    return float(text) if _NUMBER.fullmatch(text) else None


def as_truth(value: object) -> bool | None:
    """Return what a word such as yes or off means, or None for any other cell."""
    return _TRUTH.get(value.lower()) if isinstance(value, str) else None


def is_code(value: object) -> bool:
    """Return whether a cell is digits with a leading zero, which a number would lose."""
    return isinstance(value, str) and bool(_CODE.fullmatch(value))


def is_missing_marker(text: str) -> bool:
    """Return whether text is what programs write for a missing number, such as n/a or #DIV/0!."""
    return bool(_MISSING_MARKERS.fullmatch(text.lower()))


def needs_decimal(text: str) -> bool:
    """Return whether text would be a number with one decimal mark or the other, such as 1,5."""
    return bool(_WITH_MARKS.fullmatch(text)) and any(as_number(text, x) is not None for x in ".,")


def is_formatted(text: str) -> bool:
    """Return whether text is a number, a list of numbers or a date that is not written plainly."""
    return bool(_FORMATTED.fullmatch(text))


def has_unit(text: str) -> bool:
    return bool(_WITH_UNIT.fullmatch(text))


def is_range(text: str) -> bool:
    """Return whether text names a range of counts, such as 3+ or 10-19."""
    return bool(_RANGE.fullmatch(text))
