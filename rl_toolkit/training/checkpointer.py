"""Saves the named parts of a run together, and brings them back."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.serialization import AGENT_FILE, frozen_paths
from rl_toolkit.autodiff.stateful import members_in
from rl_toolkit.errors import FileError
from rl_toolkit.nn import Module, Parameter
from rl_toolkit.optim.serialization import describe_optimizer, restore_optimizer
from rl_toolkit.replay.checkpoint import ReplayCheckpoint
from rl_toolkit.runs import metrics
from rl_toolkit.runs.folder import LAST_FILE, METRICS_FILE, RECIPE_FILE, RunFolder
from rl_toolkit.runs.provenance import CodeFingerprint, PlatformInfo
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import as_bytes, write_text
from rl_toolkit.training.builder import Components
from rl_toolkit.training.run_settings import RunSettings

_OPTIONAL = (
    "vitals",
    "lull",
    "trainable",
    "code",
    "dataset",
)  # Parts that format version 1 may lack.
_SECONDS_APART = 30
_COST_FACTOR = 40  # Training runs at least this many times as long as the last save took.


class Checkpointable(Protocol):
    """The one owner of some state."""

    def state_dict(self) -> object:
        """Plain data and arrays."""

    def load_state_dict(self, state: Any, /) -> str | None:
        """Gives a notice, if the run will not go on exactly as it would have."""


class Checkpoints:
    def __init__(
        self, folder: RunFolder, parts: Mapping[str, Checkpointable], every: int | None
    ) -> None:
        """Parts are loaded in order. `every` counts steps; None goes by the clock."""
        self._folder, self._parts, self._every = folder, parts, every
        self._not_before = time.monotonic() + _SECONDS_APART

    def next_after(self, step: int) -> float:
        """The next step that has a checkpoint whatever the time."""
        return (step // self._every + 1) * self._every if self._every else math.inf

    def is_due(self, last_look: int, step: int) -> bool:
        if self._every is None:
            return time.monotonic() >= self._not_before
        return step >= self.next_after(last_look)

    def save(self, publish: Callable[[], None]) -> None:
        """`publish` then writes the files that follow from it, and its time counts too."""
        start = time.monotonic()
        self._folder.save({name: part.state_dict() for name, part in self._parts.items()})
        publish()
        end = time.monotonic()
        self._not_before = end + max(_SECONDS_APART, _COST_FACTOR * (end - start))

    def restore(self) -> list[str] | None:
        """Load the latest, and give the parts' notices. None if there is no checkpoint."""
        if (state := self._folder.latest()) is None:
            return None
        try:
            state = dict.fromkeys(_OPTIONAL) | state
            notices = [part.load_state_dict(state[name]) for name, part in self._parts.items()]
        except (LookupError, TypeError) as error:
            raise FileError(
                f"The checkpoint in '{self._folder.path}' does not fit this run: {error!r}"
            ) from error
        return [notice for notice in notices if notice]


class _Weights:
    def __init__(self, agent: DQNAgent) -> None:
        self.state_dict, self.load_state_dict = agent.state_dict, agent.load_state_dict


class _Trainable:
    """Which parameters are frozen, and which modules are in eval mode."""

    def __init__(self, agent: DQNAgent) -> None:
        self._agent = agent

    def state_dict(self) -> Document:
        resting = [
            x
            for x, part in members_in(self._agent)
            if isinstance(part, Module) and not part.training
        ]
        return {"frozen": frozen_paths(self._agent), "resting": resting}

    def load_state_dict(self, state: Document | None) -> None:
        if state is None:
            return
        for path, part in members_in(self._agent):
            if isinstance(part, Parameter):
                part.requires_grad = path not in state["frozen"]
            elif isinstance(part, Module):
                part.training = path not in state["resting"]


class _OptimizerSettings:
    def __init__(self, agent: DQNAgent) -> None:
        self._agent = agent

    def state_dict(self) -> Document:
        return describe_optimizer(self._agent.optimizer)

    def load_state_dict(self, state: Document) -> None:
        restore_optimizer(self._agent.optimizer, state)


class Checkpointer:
    def __init__(self, folder: RunFolder, parts: Components) -> None:
        self.folder, self._parts = folder, parts
        self._provenance = RunSettings(parts, folder.path)
        self._held_open: set[str] = set()
        self._events = metrics.EventFile(folder.path / "tensorboard")
        named: dict[str, Checkpointable] = {
            "settings": self._provenance,
            "dataset": parts.logged,
            "machine": PlatformInfo(parts.agent),
            "horizon": parts.horizon,
            "collector": parts.collector,
            "agent": _Weights(parts.agent),
            "optimizer": _OptimizerSettings(parts.agent),
            "trainable": _Trainable(parts.agent),
            "code": CodeFingerprint(parts.agent, parts.explorer.rule),
            "learner": parts.learner,
            "monitor": parts.logger,
            "selector": parts.selector,
            "lull": parts.explorer.epsilon.lull,
            "vitals": parts.diagnostics,
            "replay": ReplayCheckpoint(
                folder.replay, parts.sampler, parts.writer, parts.users_writer
            ),
        }
        self.checkpoints = Checkpoints(folder, named, parts.plan.config.checkpoint_every)

    def open(self, resume: bool) -> None:
        """Go back to the latest checkpoint, or start the folder if there is none."""
        with self.folder.locked():
            self.folder.claim(resume)
            self.folder.remove_unfinished()
            notices = self.checkpoints.restore()
            if notices is None:
                self._write_recipe()
            elif not self._parts.finished:
                for notice in notices:
                    logging.getLogger("rl_toolkit").warning("%s", notice)

    def save(self) -> None:
        self.checkpoints.save(self._publish)

    def repair(self) -> None:
        """Publish again if the run was killed between its last checkpoint and those files."""
        path, rows = self.folder.path, as_bytes(metrics.as_csv(self._parts.logger.history))
        present = all((path / name).is_file() for name in (AGENT_FILE, LAST_FILE, METRICS_FILE))
        if not (present and (path / METRICS_FILE).read_bytes() == rows):
            self._publish()

    def _write_recipe(self) -> None:
        self._write_for_people(RECIPE_FILE, self._provenance.recipe_text())

    def _write_for_people(self, name: str, text: str) -> None:
        """Windows refuses to replace a file that is open, as in Excel."""
        path = self.folder.path / name
        try:
            write_text(path, text)
        except PermissionError:
            if not path.exists():
                raise
            if name not in self._held_open:
                self._held_open.add(name)
                logging.getLogger("rl_toolkit").warning(
                    "'%s' cannot be replaced while another program has it open. The run goes on. "
                    "Once you close it, the next checkpoint or --resume brings it up to date.",
                    path,
                )

    def _publish(self) -> None:
        path, parts = self.folder.path, self._parts
        config, history = parts.plan.config, parts.logger.history
        kept = parts.selector.best if config.keep == "best" else None
        (kept or parts.agent).save(path / AGENT_FILE)
        parts.agent.save(path / LAST_FILE)
        self._write_recipe()
        if config.tensorboard and history:
            self._events.write(history)
        self._write_for_people(METRICS_FILE, metrics.as_csv(history))
