"""What every learner provides, and the update that all of them make."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from rl_toolkit.agents import learning
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.autodiff.functions import stack
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import FLOAT64
from rl_toolkit.replay.batch import Batch
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.storage.archive import Document

OnUpdate = Callable[[learning.UpdateResult], None] | None
_COUNTERS = ("updates", "next_round", "next_sync", "due")


class UpdateLog(Stateful):
    """Sums the figures of updates inside their compiled call, so logging costs Python nothing."""

    def __init__(self, agent: DQNAgent, per_layer: bool) -> None:
        paths = [path for path, _ in agent.model.named_parameters()] if per_layer else []
        self.n_layers = len(paths)
        self.names = ("loss", "q", "grad_norm", *(f"grad_norm/{path}" for path in paths))
        self.totals = Variable(np.zeros(1 + len(self.names)), FLOAT64, agent.device)
        """The count of updates, then the sum for each name."""

    def averages(self) -> dict[str, float]:
        """The means over the updates since the last call."""
        count, *sums = self.totals.tolist()
        self.totals.assign(np.zeros(len(self.totals)))
        return {name: total / count for name, total in zip(self.names, sums, strict=True) if count}


def logged_update(
    agent: DQNAgent, batch: Batch, target: DQNAgent, log: UpdateLog
) -> learning.Summary:
    loss, norm, grads = learning.update(agent, batch, target)
    figures = [loss.value.reshape(()), loss.q.mean(), norm]
    for parameter in agent.model.parameters()[: log.n_layers]:
        figures.append((grads[parameter] ** 2).sum().sqrt() if parameter in grads else norm * 0)
    log.totals.assign(log.totals + stack([1.0, *figures]))
    return learning.summary(loss, norm)


class Learner(ABC):
    target: DQNAgent | None = None

    def __init__(
        self, agent: DQNAgent, config: TrainConfig, first_round: int, first_sync: int
    ) -> None:
        self.agent, self.config = agent, config
        self.log = UpdateLog(agent, config.log_layer_norms)
        self.updates = 0
        self.next_round, self.next_sync = first_round, first_sync
        self.due = min(first_round, first_sync)
        """The next step at which `sync` or `learn` has work."""

    @abstractmethod
    def sync(self, step: int) -> None:
        """Bring the target up to date, if that is due."""

    @abstractmethod
    def learn(self, step: int, on_update: OnUpdate) -> None:
        """Make the updates that are due, and move `due` on."""

    @abstractmethod
    def updates_in(self, steps: int) -> int:
        """How many updates a run of that length makes."""

    def follow_agent(self) -> None:
        """The agent may have been moved to another device."""
        self.log.to(self.agent.device)
        if self.target:
            self.target.to(self.agent.device)

    def state(self) -> Document:
        return {
            "counters": {name: getattr(self, name) for name in _COUNTERS},
            "totals": self.log.totals.numpy(),
            "target": self.target and self.target.state_dict(),
        }

    def load(self, state: Document) -> None:
        for name in _COUNTERS:
            setattr(self, name, int(state["counters"][name]))
        self.log.totals.assign(state["totals"])
        if self.target:
            self.target.load_state_dict(state["target"])
