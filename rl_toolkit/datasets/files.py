"""Opens CSV, Excel and Parquet files, and finds the named columns in them."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.datasets.cells import as_number
from rl_toolkit.datasets.columns import DECIMAL_ADVICE, Column, Origin
from rl_toolkit.datasets.findings import Findings, listing
from rl_toolkit.datasets.in_memory import Name, find_name, frame_column
from rl_toolkit.datasets.labels import fold
from rl_toolkit.errors import FileError, InputError, ToolkitError, import_optional, short_repr

_TEXT, _SHEETS = (".csv", ".tsv", ".txt"), (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*_TEXT, *_SHEETS, ".parquet")
_HEADER_LINES = 100  # The header must be among this many lines.
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 300, 2**17
_THOUSANDS_BY_POINTS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


class Line(NamedTuple):
    number: int
    cells: Sequence[str]


def file_columns(
    path: Path, names: list[Name], decimal: str | None, encoding: str | None, findings: Findings
) -> list[Column | None]:
    """Return the named columns of a file, with None for one that has a problem."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise FileError(f"There is no file '{path}'.")
    if suffix not in SUFFIXES:
        raise FileError(
            f"'{path}' is not a table that can be opened: those end in {', '.join(SUFFIXES)}. Read "
            "any other with pandas or Polars, and pass the data frame."
        )
    with _reading(path):
        if suffix in _TEXT:
            return _text_columns(path, names, decimal, encoding, findings)
        if suffix in _SHEETS:
            lines = _sheet_lines(path, names, decimal or ".", findings)
            return _columns_under_header(lines, path, names, decimal, findings)
        table = import_optional("pyarrow.parquet", "tables", "Reading Parquet").read_table(path)
    return [findings.attempt(frame_column, table, x, decimal) for x in names]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ToolkitError:
        raise
    except UnicodeError as error:
        raise FileError(
            f"'{path}' is not in the expected text encoding ({error}). Set `encoding` to the one "
            "that it was saved in. For Excel's plain CSV in western languages, that is cp1252."
        ) from error
    except Exception as error:  # Each library has errors of its own.
        raise FileError(f"Cannot read '{path}' as a {path.suffix} file: {error}") from error


def _text_columns(
    path: Path, names: list[Name], decimal: str | None, encoding: str | None, findings: Findings
) -> list[Column | None]:
    sniffer = import_optional("clevercsv", "tables", "Reading CSV").Sniffer()
    with path.open("rb") as raw:
        encoding = encoding or json.detect_encoding(raw.read(4))  # UTF-8, 16 or 32, and any BOM.
    with path.open(encoding=encoding, newline="") as file:
        sample = "".join(itertools.islice(file, _SAMPLE_LINES))[:_SAMPLE_CHARACTERS]
        dialect = sniffer.sniff(sample, delimiters=list(",;\t|"))
        separator = (dialect and dialect.delimiter) or ","
        file.seek(0)
        lines = _records(csv.reader(file, delimiter=separator, skipinitialspace=True), path)
        columns = _columns_under_header(lines, path, names, decimal, findings)
    if decimal is None and separator != "," and _has_decimal_commas(filter(None, columns)):
        findings.notices.append(f"The commas in the numbers of '{path}' are read as decimal marks.")
        return [x and Column(x.name, x.cells, x.origin._replace(decimal=",")) for x in columns]
    if separator == ";" and decimal is None:
        for column in filter(None, columns):
            findings.attempt(_require_clear_points, column)
    return columns


def _records(reader: Any, path: Path) -> Iterator[Line]:
    """Number each record by its first line, since a quoted cell may span several."""
    first = 1
    try:
        for cells in reader:
            yield Line(first, cells)
            first = reader.line_num + 1
    except csv.Error as error:
        raise FileError(f"Line {first} of '{path}' may have an unclosed quote: {error}.") from error


def _has_decimal_commas(columns: Iterable[Column]) -> bool:
    """Return whether some comma cannot separate thousands, and no number has only a point."""
    texts = [x for column in columns for x in column.distinct.values if x]
    has_one = any(as_number(x, ".") is None for x in texts if "," in x and as_number(x, ","))
    return has_one and not any("." in x and as_number(x) is not None for x in texts)


def _require_clear_points(column: Column) -> None:
    """Refuse numbers such as 1.234, where semicolons suggest that points separate thousands."""
    dotted = [x for x in column.distinct.values if x and "." in x]
    if dotted and all(map(_THOUSANDS_BY_POINTS.fullmatch, dotted)):
        fine = column.by_value([not (x and "." in x) for x in column.distinct.values])
        column.require(fine, "has a point that may mark decimals or thousands", DECIMAL_ADVICE)


def _sheet_lines(path: Path, names: list[Name], decimal: str, findings: Findings) -> Iterator[Line]:
    """Return the rows of the sheet that has the columns, with cells as a CSV file has them."""
    calamine = import_optional("python_calamine", "tables", "Reading Excel files")

    def lines_of(sheet: Any, most: int | None = None) -> Iterator[Line]:
        rows = sheet.to_python(skip_empty_area=False, nrows=most)
        return (Line(i, [_text(x, decimal) for x in row]) for i, row in enumerate(rows, 1))

    with calamine.CalamineWorkbook.from_path(path) as book:
        sheets = [book.get_sheet_by_name(x, load_merged_cells=False) for x in book.sheet_names]
    scores = [
        max((_matches(line, names) for line in lines_of(x, _HEADER_LINES)), default=-1)
        for x in sheets
    ]
    best, *others = (x for x, score in zip(sheets, scores, strict=True) if score == max(scores))
    if others:
        findings.notices.append(
            f"Only the sheet {short_repr(best.name)} is read, though the columns are also in "
            f"{listing(x.name for x in others)}."
        )
    return lines_of(best)


def _text(cell: object, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    return str(cell)


def _matches(line: Line, names: list[Name]) -> int:
    return len({fold(str(x)) for x in names} & set(map(fold, line.cells)))


def _columns_under_header(
    lines: Iterable[Line], path: Path, names: list[Name], decimal: str | None, findings: Findings
) -> list[Column | None]:
    """Read the columns from the first line that has most of their names. Skip empty lines."""
    filled = (x for x in lines if "".join(x.cells).strip())
    top = list(itertools.islice(filled, _HEADER_LINES))
    if not top:
        raise InputError(f"'{path}' is empty.")
    header = max(top, key=lambda x: _matches(x, names))
    if not _matches(header, names):
        header = max(top[:10], key=lambda x: sum(map(bool, x.cells)))  # For the error's list.
    titles, where = [x.strip() for x in header.cells], f"line {header.number} of '{path}'"
    places = [findings.attempt(find_name, x, titles, where) for x in names]
    found: dict[int, list[str]] = {i: [] for i in places if i is not None}

    numbers, too_long, width = [], [], len(titles)
    for number, cells in itertools.chain(top[top.index(header) + 1 :], filled):
        if len(cells) != width:
            too_long += [number] if "".join(cells[width:]).strip() else []
            cells = [*cells, *[""] * width]
        numbers.append(number)
        for i, column in found.items():
            column.append(cells[i])
    if too_long:
        findings.problems.append(
            f"These lines have more cells than the header's {width}: {listing(too_long)}. A cell "
            "that holds the separator must be in double quotes."
        )
    origin = Origin(np.array(numbers), decimal)
    return [
        None if i is None else Column(name, np.array(found[i], object), origin)
        for name, i in zip(names, places, strict=True)
    ]
