"""Saves and restores a run's checkpoints, and writes the other files of its folder."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.serialization import AGENT_FILE, frozen_paths
from rl_toolkit.autodiff.stateful import members_in
from rl_toolkit.errors import FileError, logger
from rl_toolkit.nn import Module, Parameter
from rl_toolkit.optim.serialization import describe_optimizer, restore_optimizer
from rl_toolkit.replay.checkpoint import ReplayCheckpoint
from rl_toolkit.runs import metrics
from rl_toolkit.runs.folder import LAST_FILE, METRICS_FILE, RECIPE_FILE, RunFolder
from rl_toolkit.runs.provenance import CodeFingerprint, PlatformInfo
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import as_bytes, write_text
from rl_toolkit.training.components import Components
from rl_toolkit.training.run_settings import RunSettings

_OPTIONAL = ("vitals", "lull", "trainable", "code", "dataset")  # Older checkpoints may lack these.
_SECONDS_APART = 30
_COST_FACTOR = 40  # Training runs at least this many times as long as the last save took.


class Checkpointable(Protocol):
    """A component that owns some state, and so is one part of a checkpoint."""

    def state_dict(self) -> object:
        """Return the state as plain data and arrays."""

    def load_state_dict(self, state: Any, /) -> str | None:
        """Restore the state.

        Return a notice if the run cannot continue exactly as it would have.
        """


class _Part(NamedTuple):
    """Makes a part of a checkpoint from two functions."""

    state_dict: Callable[[], object]
    load_state_dict: Callable[[Any], str | None]


class _Trainable:
    """Saves which parameters are frozen, and which modules are in eval mode."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def state_dict(self) -> Document:
        modules = ((path, x) for path, x in members_in(self._agent) if isinstance(x, Module))
        in_eval_mode = [path for path, x in modules if not x.training]
        return {"frozen": frozen_paths(self._agent), "resting": in_eval_mode}

    def load_state_dict(self, state: Document | None) -> None:
        if state is None:
            return
        for path, part in members_in(self._agent):
            if isinstance(part, Parameter):
                part.requires_grad = path not in state["frozen"]
            elif isinstance(part, Module):
                part.training = path not in state["resting"]


class Checkpointer:
    def __init__(self, folder: RunFolder, components: Components) -> None:
        self.folder, self._components = folder, components
        agent, collection = components.agent, components.collection
        self._settings, self._held_open = RunSettings(components, folder.path), set[str]()
        self._table = metrics.CsvFile(folder.path / METRICS_FILE)
        self._events = metrics.EventFile(folder.path / "tensorboard")
        self._every = components.plan.config.checkpoint_every
        self._not_before = time.monotonic() + _SECONDS_APART
        # The names are keys in stored checkpoints. The parts are restored in this order.
        self._parts: dict[str, Checkpointable] = {
            "settings": self._settings,
            "dataset": components.dataset,
            "machine": PlatformInfo(agent),
            "horizon": components.length,
            "collector": components.collector or components.counter,
            "agent": agent,
            "optimizer": _Part(
                lambda: describe_optimizer(agent.optimizer),
                lambda x: restore_optimizer(agent.optimizer, x),
            ),
            "trainable": _Trainable(agent),
            "code": CodeFingerprint(
                agent,
                exploration=collection and collection.explorer.rule,
                reward_bonus=components.learner.bonus,
            ),
            "learner": components.learner,
            "monitor": components.metrics_logger,
            "selector": components.selector,
            "vitals": components.diagnostics,
            **components.tuners,
        }
        if hindsight := components.learner.hindsight:
            self._parts["hindsight"] = hindsight
        if components.overlap:
            self._parts["overlap"] = components.overlap
        if collection:
            writers = collection.writer, collection.user_writer
            sampler = components.learner.sampler
            self._parts["lull"] = collection.explorer.schedule.plateau
            self._parts["replay"] = ReplayCheckpoint(folder.replay, sampler, *writers)

    def next_after(self, step: int) -> float:
        """Return the next step at which `checkpoint_every` asks for a checkpoint."""
        return (step // self._every + 1) * self._every if self._every else math.inf

    def is_due(self, last_pause: int, step: int) -> bool:
        if self._every is None:
            return time.monotonic() >= self._not_before
        return step >= self.next_after(last_pause)

    def open(self, resume: bool) -> None:
        """Restore the latest checkpoint, or start the folder if it has none."""
        with self.folder.locked():
            self.folder.claim(resume)
            self.folder.remove_unfinished()
            if (state := self.folder.latest()) is None:
                self.folder.begin()
                self._write_recipe()
                return
            try:
                state = dict.fromkeys(_OPTIONAL) | state
                notices = [part.load_state_dict(state[name]) for name, part in self._parts.items()]
            except (LookupError, TypeError) as error:
                raise FileError(
                    f"The checkpoint in '{self.folder.path}' does not fit this run: {error!r}"
                ) from error
            for notice in () if self._components.finished else filter(None, notices):
                logger.warning("%s", notice)

    def save(self) -> None:
        start = time.monotonic()
        self.folder.save({name: part.state_dict() for name, part in self._parts.items()})
        self._publish()
        end = time.monotonic()
        self._not_before = end + max(_SECONDS_APART, _COST_FACTOR * (end - start))

    def repair(self) -> None:
        """Rewrite the agent files and metrics if a kill came just after the last checkpoint."""
        path, history = self.folder.path, self._components.metrics_logger.history
        rows = as_bytes(metrics.as_csv(history))
        present = all((path / name).is_file() for name in (AGENT_FILE, LAST_FILE, METRICS_FILE))
        if not (present and (path / METRICS_FILE).read_bytes() == rows):
            self._publish()

    def write_metrics(self) -> None:
        """Bring the metrics files up to date, whether or not a checkpoint holds their rows."""
        history = self._components.metrics_logger.history
        if self._components.plan.config.tensorboard:
            self._events.write(history)
        if METRICS_FILE not in self._held_open:
            with self._unless_held_open(METRICS_FILE):
                self._table.write(history)

    def _write_recipe(self) -> None:
        with self._unless_held_open(RECIPE_FILE):
            write_text(self.folder.path / RECIPE_FILE, self._settings.recipe_text())

    @contextmanager
    def _unless_held_open(self, name: str) -> Iterator[None]:
        """Only warn if the block cannot write a file that Excel, say, holds open on Windows."""
        path = self.folder.path / name
        try:
            yield
            self._held_open.discard(name)
        except PermissionError:
            if not path.exists():
                raise
            if name not in self._held_open:
                self._held_open.add(name)
                logger.warning(
                    "'%s' cannot be replaced while another program has it open. The run continues. "
                    "Once you close it, the next checkpoint or --resume brings it up to date.",
                    path,
                )

    def _publish(self) -> None:
        """Write the files that users read: the agents, the recipe and the metrics."""
        path, components = self.folder.path, self._components
        config, history = components.plan.config, components.metrics_logger.history
        components.kept_agent.save(path / AGENT_FILE)
        components.agent.save(path / LAST_FILE)
        self._write_recipe()
        if config.tensorboard:
            self._events.write(history)
        with self._unless_held_open(METRICS_FILE):
            self._table.rewrite(history)
