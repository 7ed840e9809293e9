"""Connects a trainer to the experiment tracker that the setting `track` names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rl_toolkit.runs.metrics import MetricsRow
from rl_toolkit.runs.trackers import Outcome
from rl_toolkit.runs.tracking import Tracking
from rl_toolkit.training.callbacks import Callback
from rl_toolkit.training.components import Components
from rl_toolkit.training.run_settings import RunSettings


class TrackedRun(Callback):
    """Passes each row of metrics on to the tracker, within a `span`."""

    def __init__(self, tracking: Tracking, components: Components, folder: Path | None) -> None:
        self._tracking, self._components, self._folder = tracking, components, folder
        self._in_span = False

    def on_start(self, trainer: object) -> None:
        settings = RunSettings(self._components, self._folder or Path()).applied()
        name = f"{settings.get('env', 'run')}-seed-{settings['seed']}"
        if self._folder:  # In a sweep, the parent folder is the variant.
            depth = 2 if self._folder.name.startswith("seed-") else 1
            name = "/".join(self._folder.parts[-depth:])
        self._tracking.begin(name, settings)
        self._tracking.write(self._components.metrics_logger.history)

    def on_log(self, trainer: object, row: MetricsRow) -> None:
        self._tracking.write(self._components.metrics_logger.history)

    @contextmanager
    def span(self) -> Iterator[MetricsRow]:
        """Yield a dict for final results. The end of the outermost span ends the tracked run."""
        run, results = self._components, MetricsRow()
        was_in_span, self._in_span = self._in_span, True
        outcome: Outcome = "paused"
        try:
            yield results
            outcome = "finished" if run.finished else "paused"
        except Exception:
            outcome = "failed"
            raise
        finally:
            self._in_span = was_in_span
            if not was_in_span:
                agent = run.kept_agent if outcome == "finished" else None
                self._tracking.end(outcome, agent, results | {"step": run.step})
