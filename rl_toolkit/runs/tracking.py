"""Feeds a tracker from a thread of its own, so that a slow or broken one never holds up a run."""

import json
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.serialization import AGENT_FILE
from rl_toolkit.errors import logger
from rl_toolkit.runs.metrics import MetricsRow
from rl_toolkit.runs.trackers import TRACKERS, Outcome
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import write_text

SECONDS_APART = 1.0
SECONDS_AFTER_FAILURE = 15.0
SECONDS_TO_END = 60.0
_ROWS_AT_ONCE = 200


class Tracking:
    """Sends a run's settings, metrics and final agent to the tracker that `kind` names.

    The file KIND.json in the run's `folder` has the address of the tracked run, and the last step
    that was sent. A resumed run repeats the rows that followed its checkpoint, and skips them here.
    """

    def __init__(self, kind: str, folder: Path | None) -> None:
        self._tracker, self._file = TRACKERS[kind](), folder and folder / f"{kind}.json"
        self._address: Document = {}
        self._name, self._settings = "", Document()
        self._sent_until = -1
        self._rows: list[MetricsRow] = []
        self._taken = 0
        self._is_open = self._has_warned = False
        self._ending = threading.Event()
        self._final: Callable[[], None] = self._send
        self._thread: threading.Thread | None = None

    def begin(self, name: str, settings: Document) -> None:
        """Start or continue the tracked run, unless it is under way."""
        if self._thread and self._thread.is_alive():
            return
        self._name, self._settings = name, settings
        self._ending.clear()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def write(self, history: list[MetricsRow]) -> None:
        """Queue the rows of `history` that are new."""
        self._rows.extend(map(dict, history[self._taken :]))
        self._taken = len(history)

    def end(self, outcome: Outcome, agent: Agent | None, results: MetricsRow) -> None:
        """Send what is left, and wait a limited time for that."""
        if (thread := self._thread) is None or self._ending.is_set():
            return
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            file = Path(scratch, AGENT_FILE)
            if agent:
                self._attempt(lambda: agent.save(file))
            self._final = lambda: self._close(outcome, file if agent else None, results)
            self._ending.set()
            thread.join(SECONDS_TO_END)
        if thread.is_alive():
            self._warn(f"no answer in {SECONDS_TO_END:g} seconds")

    def _work(self) -> None:
        while not self._ending.is_set():
            self._ending.wait(SECONDS_APART if self._attempt(self._send) else SECONDS_AFTER_FAILURE)
        self._attempt(self._final)

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:  # Trackers raise errors of many kinds.
            self._warn(f"{type(error).__name__}: {str(error)[:300]}")
            return False
        return True

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            later = " Resuming the run sends what is missing." if self._file else ""
            message = "Logging to %s failed (%s). Training is not affected.%s"
            logger.warning(message, self._tracker.title, reason, later)

    def _send(self) -> None:
        if not self._is_open:
            self._load()
            self._address = self._tracker.open(self._address, self._name, self._settings)
            self._is_open = True
            self._save()
        while batch := self._rows[:_ROWS_AT_ONCE]:
            if rows := [row for row in batch if row["step"] > self._sent_until]:
                self._tracker.log(rows)
                self._sent_until = int(rows[-1]["step"])
                self._save()
            del self._rows[: len(batch)]

    def _close(self, outcome: Outcome, agent: Path | None, results: MetricsRow) -> None:
        self._send()
        try:
            if agent:
                self._tracker.log_agent(agent)
        finally:
            self._is_open = False
            self._tracker.close(outcome, results)

    def _load(self) -> None:
        if self._file:
            with suppress(FileNotFoundError):
                saved = json.loads(self._file.read_bytes())
                self._address, self._sent_until = saved["address"], saved["step"]

    def _save(self) -> None:
        if self._file:
            write_text(self._file, json.dumps({"address": self._address, "step": self._sent_until}))
