"""Writes and reads a run's metrics, as CSV and as TensorBoard events."""

import csv
import io
import time
from collections.abc import Iterable
from pathlib import Path

from rl_toolkit.errors import FileError, import_optional
from rl_toolkit.storage.atomic import as_bytes, write_text

MetricsRow = dict[str, float]
COLUMNS = (
    "step",
    "seconds",
    "steps_per_second",
    "episodes",
    "updates",
    "episode_return",
    "episode_length",
    "epsilon",
    "learning_rate",
    "loss",
    "q",
    "grad_norm",
    "eval_return",
)
INFO, EVAL_INFO = "info/", "eval_info/"  # The prefixes of the columns for keys of `info`.
_FORMULA_STARTS = tuple("=+-@\t\r")


def as_cell(text: str) -> str:
    """Prefix a quote to text that a spreadsheet would otherwise run as a formula."""
    return "'" + text if text.startswith(_FORMULA_STARTS) else text


def _names_in(rows: list[MetricsRow]) -> list[str]:
    return list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))


def _lines(cells: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(cells)
    return text.getvalue()


def _rows_as_csv(rows: list[MetricsRow], names: list[str]) -> str:
    return _lines([row.get(name, "") for name in names] for row in rows)


def as_csv(rows: list[MetricsRow]) -> str:
    names = _names_in(rows)
    return _lines([map(as_cell, names)]) + _rows_as_csv(rows, names)


class CsvFile:
    """A run's metrics.csv. Its first write replaces any rows that a killed run left behind."""

    def __init__(self, path: Path) -> None:
        self._path, self._written = path, 0
        self._names: list[str] = []  # It is empty unless the file is known to be whole.

    def write(self, history: list[MetricsRow]) -> None:
        """Append the rows of `history` that the file lacks, or rewrite it for a new column."""
        rows, names = history[self._written :], self._names
        if not (set(_names_in(rows)) <= set(names) and self._path.exists()):
            self.rewrite(history)
        elif rows:
            self._names = []
            with self._path.open("ab") as file:
                file.write(as_bytes(_rows_as_csv(rows, names)))
            self._names, self._written = names, len(history)

    def rewrite(self, history: list[MetricsRow]) -> None:
        self._names = []
        write_text(self._path, as_csv(history))
        self._names, self._written = _names_in(history), len(history)


def read_csv(path: Path) -> list[MetricsRow]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        return [
            {"step": float(row["step"])} | {k: float(v) for k, v in row.items() if v}
            for row in rows
        ]
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        raise FileError(f"Cannot read '{path}' as a run's metrics: {error!r}") from error


def require_tensorboard() -> None:
    import_optional("tensorboard.compat.proto.event_pb2", "tensorboard", "`tensorboard`")


class EventFile:
    """A TensorBoard event file. It replaces those of earlier starts, so no row is repeated."""

    def __init__(self, folder: Path) -> None:
        # A TensorBoard that is already open moves on only to a file whose name sorts later.
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.rl-toolkit"
        self._written = 0

    def write(self, history: list[MetricsRow]) -> None:
        """Append the rows of `history` that the file does not have yet."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        now, events = time.time(), []
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            for old in self._path.parent.glob("events.out.tfevents.*.rl-toolkit"):
                old.unlink()
            self._written, events = 0, [Event(wall_time=now, file_version="brain.Event:2")]
        for row in history[self._written :]:
            values = [Summary.Value(tag=k, simple_value=v) for k, v in row.items() if k != "step"]
            when = now - history[-1]["seconds"] + row["seconds"]
            summary = Summary(value=values)
            events.append(Event(wall_time=when, step=int(row["step"]), summary=summary))
        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
        self._written = len(history)
