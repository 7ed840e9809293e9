"""Decides whether a column holds labels or numbers, and finds labels among those of a schema."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from rl_toolkit.datasets import cells
from rl_toolkit.datasets.cells import Label
from rl_toolkit.datasets.columns import DECIMAL_ADVICE, Column, Fault
from rl_toolkit.datasets.findings import Findings, listing
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array

LABELS_ADVICE = "If the column holds categories, name it in `labels`."
_FEW = 12  # A column with more different numbers than this is not a list of categories.


def holds_labels(column: Column, findings: Findings, is_action: bool = False) -> bool:
    """Return whether a column holds labels.

    The table's library decides for typed columns. Text is labels unless it is plain numbers or a
    pair of words such as yes and no. Text that may be meant as numbers gets a notice or an error.
    """
    if column.is_typed and not column.origin.is_categorical:
        return False
    if boolean_words(column):
        return False
    pairs = [x for x in zip(column.distinct.values, column.parsed, strict=True) if x[0] is not None]
    if column.origin.is_categorical or any(cells.is_code(x) for x, _ in pairs):
        return True
    numbers = [number for _, number in pairs if number is not None]
    words = [x for x, number in pairs if number is None and isinstance(x, str)]
    words = words if _has_no_numbers(numbers, words) else _without_markers(words)
    if not words or (_pair_of(words) and set(numbers) <= {0, 1}):
        return False
    if doubtful := _like_numbers(words):
        return _doubt(column, doubtful, findings, is_action)
    if len(words) >= len(numbers):
        return True
    return _few_counts_among_words(column, numbers, words, findings)


def _without_markers(words: list[str]) -> list[str]:
    return [x for x in words if not cells.is_missing_marker(x)]


def _has_no_numbers(numbers: list[float], words: list[str]) -> bool:
    """Return whether a marker such as NA is a label like the others, and not a missing number."""
    others = _without_markers(words)
    are_words = bool(others) and not _pair_of(others) and not _like_numbers(others)
    return are_words and not numbers


def _like_numbers(words: list[str]) -> list[str]:
    """Return the words that look like formatted numbers, if those are all of them or many."""
    formatted = list(filter(cells.is_formatted, words))
    if len(formatted) == len(words) or len(formatted) > _FEW:
        return formatted
    with_units = list(filter(cells.has_unit, words))
    return with_units if len(with_units) > _FEW else []


def _doubt(column: Column, doubtful: list[str], findings: Findings, is_action: bool) -> bool:
    """Refuse formatted numbers, or give a notice where they can well be meant as labels."""
    needs_decimal, unread = any(map(cells.needs_decimal, doubtful)), set(doubtful)
    advice = DECIMAL_ADVICE if needs_decimal else "Write plain numbers, one to a cell."
    fine = column.by_value([x not in unread for x in column.distinct.values])
    fault = Fault(fine, "is not a plain number", f"{advice} {LABELS_ADVICE}")
    mostly_plain = 2 * sum(x is not None for x in column.parsed) > len(column.parsed)
    in_file = column.origin.lines is not None
    if mostly_plain or (in_file and (needs_decimal or not is_action)):
        column.require_all(column.empty_cells, fault)
    findings.notices.append(
        f"{column} is read as labels, though its text looks like numbers: {listing(doubtful, 3)}. "
        f"{fault.advice}"
    )
    return True


def _few_counts_among_words(
    column: Column, numbers: list[float], words: list[str], findings: Findings
) -> bool:
    """Tell labels such as 1, 2 and 3+ from numbers with a typing error, which occurs only once."""
    if len(numbers) > _FEW or any(x % 1 for x in numbers):
        return False
    if all(map(cells.is_range, words)):
        return True
    values, codes = column.distinct
    counts = dict(zip(values, np.bincount(codes.ravel()), strict=True))
    if any(counts[x] == 1 for x in words):
        return False
    findings.notices.append(
        f"{column} is read as labels, since it has {listing(words, 3)} among its numbers."
    )
    return True


def boolean_words(column: Column) -> tuple[Label, Label] | None:
    """Return the cells for false and true, if the column has only booleans or one pair of words."""
    if column.is_typed:
        return (False, True) if column.cells.dtype == bool else None
    values = [x for x in column.distinct.values if x is not None]
    if values and all(isinstance(x, bool) for x in values):
        return False, True
    return _pair_of([x for x in values if x not in (0, 1, "0", "1")])


def _pair_of(words: list[Any]) -> tuple[Label, Label] | None:
    spelled = {str(x).lower(): x for x in reversed(words)}
    for false, true in cells.BOOLEAN_PAIRS:
        if spelled and spelled.keys() <= {false, true}:
            return spelled.get(false, false), spelled.get(true, true)
    return None


def labels_of(column: Column, limit: int, findings: Findings) -> tuple[Label, ...]:
    """Return a column's labels in sorted order, with numbers before text."""
    column = column.single()
    values = column.factorized.values
    if len(values) > limit:
        raise InputError(
            f"{column} has {len(values):,} different values, such as {short_repr(values[0])}, and "
            f"the limit for labels is {limit:,}. Put them in groups."
        )
    usable = column.by_value([isinstance(x, str | int | float) for x in values])
    column.require(usable & (column.cells.dtype.kind not in "mM"), "is neither a number nor text")
    notice_lookalikes(column, findings)
    values = values if column.origin.lines is None else _typed(column)
    return tuple(sorted(values, key=lambda x: (isinstance(x, str), x)))


def _typed(column: Column) -> list[Label]:
    """Return a file's labels as numbers or booleans, if that keeps them all apart."""
    values, parsed = column.factorized.values, column.parsed
    if {x.lower() for x in values} <= {"false", "true"}:
        typed: list[Label] = [x.lower() == "true" for x in values]
    elif None in parsed or any(map(cells.is_code, values)):
        return values
    else:
        whole = all(x is not None and x % 1 == 0 and abs(x) < 2**53 for x in parsed)
        typed = np.array(parsed).astype(int if whole else float).tolist()
    return typed if len(set(typed)) == len(values) else values


def fold(text: str) -> str:
    """Return text without its letter case, spaces, invisible marks and Unicode form."""
    return re.sub(r"[\s\u200b-\u200f\ufeff]", "", unicodedata.normalize("NFKC", text).casefold())


def notice_lookalikes(column: Column, findings: Findings) -> None:
    """Give a notice of values that differ only in letter case, spaces or Unicode form."""
    if column.is_typed:
        return
    groups = defaultdict(list)
    for text in dict.fromkeys(column.cells.ravel().tolist()):
        if isinstance(text, str):
            groups[fold(text)].append(text)
    if alike := [x for x in groups.values() if len(x) > 1]:
        apart = [x for x in alike if len(set(map(str.strip, x))) > 1]
        example = " and ".join(ascii(x[:40]) for x in (apart or alike)[0][:3])
        outcome = "They are kept apart. If they mean the same, write them alike."
        findings.notices.append(
            f"{column} has values that differ only in letter case, spaces or Unicode form, such as "
            f"{example}. {outcome if apart else 'They are read as one.'}"
        )


def label_indices(column: Column, labels: tuple[Label, ...]) -> Array:
    """Return the index of each cell among the labels, or raise if one is not there."""
    indices = find_labels(column, labels)
    column.require(indices >= 0, f"is none of the labels {short_repr(labels)}")
    return indices


def find_labels(column: Column, labels: tuple[Label, ...]) -> Array:
    """Return the index of each cell among the labels, or -1.

    A table's library may have read the label "12" as a number, or 12 as text. Either is found.
    """
    places: dict[object, int] = {label: i for i, label in enumerate(labels)}
    values = column.factorized.values
    if unknown := [x for x in values if x not in places]:
        places |= _equivalents(unknown, labels, column.origin.decimal)
    return column.by_value([places.get(x, -1) for x in values])


def _equivalents(
    values: list[object], labels: tuple[Label, ...], decimal: str | None
) -> dict[object, int]:
    def number(x: object) -> float | None:
        return truth if (truth := cells.as_truth(x)) is not None else cells.as_number(x, decimal)

    def composed(x: object) -> str:
        return unicodedata.normalize("NFC", str(x))

    def unique(key: Callable[[object], Hashable], kind: Iterable[int]) -> dict[Hashable, int]:
        keys = {i: key(labels[i]) for i in kind}
        counts = Counter(keys.values())
        return {x: i for i, x in keys.items() if x is not None and counts[x] == 1}

    text = [i for i, x in enumerate(labels) if isinstance(x, str)]
    by_form, text_by_number = unique(composed, text), unique(number, text)
    by_number = unique(number, set(range(len(labels))) - set(text))
    return {
        x: by_form.get(composed(x), by_number.get(number(x), -1))
        if isinstance(x, str)
        else text_by_number.get(number(x), -1)
        for x in values
    }
