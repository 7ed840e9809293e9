"""Writes and reads a run's metrics, as CSV and as TensorBoard events."""

import csv
import io
import time
from pathlib import Path

from rl_toolkit.errors import FileError, import_optional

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


def as_csv(rows: list[MetricsRow]) -> str:
    names = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_cell, names))
    writer.writerows([row.get(name, "") for name in names] for row in rows)
    return text.getvalue()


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
