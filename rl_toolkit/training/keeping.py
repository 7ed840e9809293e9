"""Keeps a run's folder: its checkpoints, and the files for people that follow from them."""

import logging

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.files import AGENT_FILE, frozen_paths
from rl_toolkit.autodiff.stateful import members_in
from rl_toolkit.nn import Module, Parameter
from rl_toolkit.optim.serialization import describe_optimizer, restore_optimizer
from rl_toolkit.replay.chunks import StoredReplay
from rl_toolkit.runs import metrics
from rl_toolkit.runs.checkpoints import Checkpoints, Part
from rl_toolkit.runs.folder import LAST_FILE, METRICS_FILE, RECIPE_FILE, RunFolder
from rl_toolkit.runs.machine import Machine
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import as_bytes, write_text
from rl_toolkit.training.assemble import Parts
from rl_toolkit.training.own_code import OwnCode
from rl_toolkit.training.provenance import Provenance


class _Weights:
    def __init__(self, agent: DQNAgent) -> None:
        self.state, self.load = agent.state_dict, agent.load_state_dict


class _Trainable:
    """Which parameters are frozen, and which modules are in eval mode."""

    def __init__(self, agent: DQNAgent) -> None:
        self._agent = agent

    def state(self) -> Document:
        resting = [
            x
            for x, part in members_in(self._agent)
            if isinstance(part, Module) and not part.training
        ]
        return {"frozen": frozen_paths(self._agent), "resting": resting}

    def load(self, state: Document | None) -> None:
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

    def state(self) -> Document:
        return describe_optimizer(self._agent.optimizer)

    def load(self, state: Document) -> None:
        restore_optimizer(self._agent.optimizer, state)


class Keeper:
    def __init__(self, folder: RunFolder, parts: Parts) -> None:
        self.folder, self._parts = folder, parts
        self._provenance = Provenance(parts, folder.path)
        self._held_open: set[str] = set()
        self._events = metrics.EventFile(folder.path / "tensorboard")
        named: dict[str, Part] = {
            "settings": self._provenance,
            "dataset": parts.logged,
            "machine": Machine(parts.agent),
            "horizon": parts.horizon,
            "collector": parts.source,
            "agent": _Weights(parts.agent),
            "optimizer": _OptimizerSettings(parts.agent),
            "trainable": _Trainable(parts.agent),
            "code": OwnCode(parts.agent, parts.explorer.rule),
            "learner": parts.learner,
            "monitor": parts.monitor,
            "selector": parts.selector,
            "lull": parts.explorer.epsilon.lull,
            "vitals": parts.vitals,
            "replay": StoredReplay(folder.replay, parts.sampler, parts.writer, parts.users_writer),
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
        path, rows = self.folder.path, as_bytes(metrics.as_csv(self._parts.monitor.history))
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
        config, history = parts.plan.config, parts.monitor.history
        kept = parts.selector.best if config.keep == "best" else None
        (kept or parts.agent).save(path / AGENT_FILE)
        parts.agent.save(path / LAST_FILE)
        self._write_recipe()
        if config.tensorboard and history:
            self._events.write(history)
        self._write_for_people(METRICS_FILE, metrics.as_csv(history))
