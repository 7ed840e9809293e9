"""Saves everything that a trainer knows, and brings it back."""

from __future__ import annotations

import json
import logging
import math
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rl_toolkit.agents.files import AGENT_FILE
from rl_toolkit.errors import FileError, InputError
from rl_toolkit.optim import description
from rl_toolkit.runs import metrics
from rl_toolkit.runs.folder import LAST_FILE, METRICS_FILE, RECIPE_FILE, RunFolder, machine
from rl_toolkit.runs.recipe import as_toml
from rl_toolkit.storage.atomic import PathLike, write_text

if TYPE_CHECKING:
    from rl_toolkit.training.trainer import Trainer

_MAY_CHANGE = (
    "steps",
    "device",
    "threads",
    "jit",
    "time_budget",
    "checkpoint_every",
    "tensorboard",
)
_SECONDS_APART = 30
_COST_FACTOR = 40  # Training runs at least this many times as long as the last save took.
_log = logging.getLogger("rl_toolkit")


class Checkpointer:
    def __init__(self, trainer: Trainer, out: PathLike, resume: bool) -> None:
        self.folder = RunFolder(out)
        self.folder.claim(resume)
        self._published = 0  # How many rows TensorBoard has been given.
        self._not_before = time.monotonic() + _SECONDS_APART
        self._machine = machine(trainer.agent.device, trainer.agent.config.threads)
        with self.folder.locked():
            self.folder.claim(resume)
            if state := self.folder.latest():
                self._restore(trainer, state)
            else:
                self._write_recipe(trainer)
        self._every = trainer.config.checkpoint_every
        self._schedule(trainer.step)

    @staticmethod
    def _settings(trainer: Trainer) -> dict[str, Any]:
        agent = trainer.agent
        run = {"steps": trainer.steps, "seed": trainer.seed, "device": str(agent.device)}
        return agent.spec.origin | run | asdict(agent.config) | asdict(trainer.config)

    def _write_recipe(self, trainer: Trainer) -> None:
        write_text(self.folder.path / RECIPE_FILE, as_toml(self._settings(trainer)))

    def _schedule(self, step: int) -> None:
        self.due = (step // self._every + 1) * self._every if self._every else math.inf

    def is_due(self, step: int) -> bool:
        return time.monotonic() >= self._not_before if self._every is None else step >= self.due

    def save(self, trainer: Trainer) -> None:
        start, agent, monitor = time.monotonic(), trainer.agent, trainer._monitor
        state = {
            "settings": json.dumps(self._settings(trainer)),
            "machine": self._machine,
            "horizon": trainer._learner.horizon,
            "agent": agent.state_dict(),
            "optimizer": description.describe(agent.optimizer),
            "learner": trainer._learner.state(),
            "collector": trainer._collector.state(),
            "monitor": monitor.state(),
            "selector": trainer._selector.state(),
        }
        self.folder.save(state, trainer._collector.replay)
        self._publish(trainer)
        self._schedule(trainer.step)
        end = time.monotonic()
        self._not_before = end + max(_SECONDS_APART, _COST_FACTOR * (end - start))

    def repair(self, trainer: Trainer) -> None:
        """Publish again if the run was killed between its last checkpoint and those files."""
        path = self.folder.path
        rows = path / METRICS_FILE
        current = rows.is_file() and rows.read_bytes() == metrics.as_csv(trainer.history).encode(
            errors="backslashreplace"
        )
        if not (current and (path / AGENT_FILE).is_file() and (path / LAST_FILE).is_file()):
            self._publish(trainer)

    def _publish(self, trainer: Trainer) -> None:
        """Write the files that follow from the latest checkpoint."""
        path, history = self.folder.path, trainer.history
        (trainer.best if trainer.config.keep == "best" else trainer.agent).save(path / AGENT_FILE)
        trainer.agent.save(path / LAST_FILE)
        self._write_recipe(trainer)
        if trainer.config.tensorboard and history[self._published :]:
            events = path / "tensorboard"
            stale = [] if self._published else list(events.glob("events.out.tfevents.*.rl-toolkit"))
            for old in stale:
                old.unlink()
            metrics.write_events(events, history[self._published :])
            self._published = len(history)
        write_text(path / METRICS_FILE, metrics.as_csv(history))

    def _restore(self, trainer: Trainer, state: dict[str, Any]) -> None:
        before, now = json.loads(state["settings"]), json.loads(json.dumps(self._settings(trainer)))
        changes = [
            f"`{name}` was {value!r}, now {now[name]!r}"
            for name, value in before.items()
            if now.get(name, value) != value
            and (name not in _MAY_CHANGE or (name == "steps" and now[name] < value))
        ]
        if changes:
            raise InputError(
                f"The run in '{self.folder.path}' has other settings: {'; '.join(changes)}. A "
                "resumed run may only get more `steps`. For other changes, start a new run with "
                "--init-from."
            )
        unlike = [
            f"{k} was {v}, now {self._machine.get(k)}"
            for k, v in state["machine"].items()
            if v != self._machine.get(k)
        ]
        try:
            trainer.agent.load_state_dict(state["agent"])
            description.restore(trainer.agent.optimizer, state["optimizer"])
            trainer._learner.load(state["learner"])
            trainer._learner.horizon = trainer._collector.explorer.horizon = state["horizon"]
            trainer._monitor.load(state["monitor"])
            trainer._selector.load(state["selector"])
            self.folder.load_replay(trainer._collector.replay, state)
        except (LookupError, TypeError) as error:
            raise FileError(
                f"The checkpoint in '{self.folder.path}' does not fit this run: {error!r}"
            ) from error
        problem = trainer._collector.load(state["collector"])
        if unlike and not trainer.finished:
            _log.warning(
                "The run goes on, but not bit for bit as it would have: %s.", "; ".join(unlike)
            )
        if problem and not trainer.finished:
            _log.warning(
                "The environment cannot be restored exactly: %s. Going on from a new episode.",
                problem,
            )
