"""The clients of experiment trackers: MLflow, and Weights & Biases."""

import os
import re
import secrets
import tempfile
import time
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Literal

import filelock

from rl_toolkit.errors import import_optional
from rl_toolkit.runs.metrics import MetricsRow
from rl_toolkit.storage.archive import Document

Outcome = Literal["finished", "paused", "failed"]
_PROJECT = "rl-toolkit"


class Tracker(ABC):
    """One run in a tracker. Any of its methods may fail, or take long.

    Attributes:
        title: The tracker's name in messages.
    """

    title: ClassVar[str]

    @abstractmethod
    def open(self, address: Document, name: str, settings: Document) -> Document:
        """Continue the run at `address`, or start one if that is empty. Return its address."""

    @abstractmethod
    def log(self, rows: list[MetricsRow]) -> None:
        """Add rows of metrics."""

    @abstractmethod
    def log_agent(self, file: Path) -> None:
        """Attach the final agent's file."""

    @abstractmethod
    def close(self, outcome: Outcome, results: MetricsRow) -> None:
        """Record the final `results`, which have at least the step, and end the run."""


class MLflow(Tracker):
    """Logs through a client of its own, so a run that the user has active is left alone."""

    title = "MLflow"
    _STATUS: ClassVar = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED"}

    def __init__(self) -> None:
        self._mlflow = import_optional("mlflow", "mlflow", "`track`")
        self._is_default_store = not self._mlflow.is_tracking_uri_set()
        self._store = self._mlflow.get_tracking_uri()
        self._id = ""
        self._client: Any = None

    def open(self, address: Document, name: str, settings: Document) -> Document:
        if self._is_default_store:  # It is in the working folder, which may now be another.
            self._store = address.get("store", self._store)
        # The runs of a sweep would otherwise all create the store and the experiment at once.
        key = zlib.crc32(f"{Path.home()} {self._store}".encode())
        with filelock.FileLock(Path(tempfile.gettempdir(), f"rl-toolkit-mlflow-{key:x}.lock")):
            self._client = client = self._mlflow.MlflowClient(self._store)
            if address:
                client.update_run(address["id"], "RUNNING")
                run = client.get_run(address["id"])
            else:
                run = client.create_run(self._experiment(), run_name=name)
        self._id, known = run.info.run_id, run.data.params
        entities, texts = self._mlflow.entities, {k: str(x) for k, x in settings.items()}
        # A parameter cannot change, so the new value of a resumed run's `steps` becomes a tag.
        new = [entities.Param(k, x) for k, x in texts.items() if k not in known]
        changed = [entities.RunTag(k, x) for k, x in texts.items() if known.get(k, x) != x]
        client.log_batch(self._id, params=new, tags=changed)
        # A store that the user names may have a password in its address.
        return {"id": self._id} | ({"store": self._store} if self._is_default_store else {})

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def log(self, rows: list[MetricsRow]) -> None:
        metric, now = self._mlflow.entities.Metric, int(time.time() * 1000)
        metrics = [
            metric(_mlflow_name(name), float(value), now, int(row["step"]))
            for row in rows
            for name, value in row.items()
            if name != "step"
        ]
        self._client.log_batch(self._id, metrics)

    def log_agent(self, file: Path) -> None:
        self._client.log_artifact(self._id, str(file))

    def close(self, outcome: Outcome, results: MetricsRow) -> None:
        self.log([results])
        self._client.set_terminated(self._id, self._STATUS[outcome])


def _mlflow_name(name: str) -> str:
    """Replace what MLflow refuses in a metric's name, which it treats as a relative path."""
    parts = (re.sub(r"[^\w .-]|^\.|[ .]$", "_", part) or "_" for part in name.split("/"))
    return "/".join(parts)


class WeightsAndBiases(Tracker):
    title = "Weights & Biases"

    def __init__(self) -> None:
        self._wandb = import_optional("wandb", "wandb", "`track`")
        self._run: Any = None

    def open(self, address: Document, name: str, settings: Document) -> Document:
        own = self._wandb.setup().settings  # From the user's variables and `wandb init`.
        where = {"id": own.run_id or secrets.token_hex(4), "project": own.project or _PROJECT}
        where |= address
        self._run = self._wandb.init(
            id=where["id"],
            project=where["project"],
            name=own.run_name or name,
            config=settings,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",  # A run that the user has active is left alone.
            settings=self._wandb.Settings(console="off"),
        )
        return where

    def log(self, rows: list[MetricsRow]) -> None:
        for row in rows:
            self._run.log(row, step=int(row["step"]), commit=True)

    def log_agent(self, file: Path) -> None:
        self._run.log_artifact(str(file), name=f"agent-{self._run.id}", type="model")

    def close(self, outcome: Outcome, results: MetricsRow) -> None:
        self._run.summary.update(results)
        self._run.finish(exit_code=int(outcome == "failed"))


TRACKERS: dict[str, type[Tracker]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}
