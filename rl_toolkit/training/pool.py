"""The earlier clones that an agent plays against."""

from collections.abc import Collection

import numpy as np

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.plan import Horizon

_RENEWALS = 100  # In a run.
# Careless opponents lead into positions that careful ones never do.
_EPSILONS = 0.0, 0.1, 0.25, 0.5


class Pool:
    """It has one clone more than are drawn. That one, the oldest, is renewed once no game has it.

    So no opponent changes in the middle of a game, and a resumed run can play that game again.
    """

    def __init__(self, agent: DQNAgent, size: int, horizon: Horizon, seed: int) -> None:
        self._agent, self._horizon = agent, horizon
        self.clones = [agent.clone(seed + i) for i in range(size + 1)]
        self._generator = np.random.default_rng(seed)
        self._oldest = self._renewed_at = 0

    def draw(self) -> tuple[int, float]:
        """A clone's number, and its chance of a random move."""
        age, care = self._generator.integers([len(self.clones) - 1, len(_EPSILONS)]).tolist()
        return (self._oldest + 1 + age) % len(self.clones), _EPSILONS[care]

    def renew(self, step: int, playing: Collection[int]) -> None:
        if self._oldest in playing or (step - self._renewed_at) * _RENEWALS < self._horizon.state():
            return
        self.clones[self._oldest].to(self._agent.device).sync(self._agent)
        self._oldest, self._renewed_at = (self._oldest + 1) % len(self.clones), step

    def state(self) -> Document:
        return {
            "clones": [_but_the_optimizer(x.state_dict()) for x in self.clones],
            "generator": self._generator.bit_generator.state,
            "oldest": self._oldest,
            "renewed_at": self._renewed_at,
        }

    def load(self, state: Document) -> None:
        for clone, saved in zip(self.clones, state["clones"], strict=True):
            clone.load_state_dict(clone.state_dict() | saved)
        self._generator.bit_generator.state = state["generator"]
        self._oldest, self._renewed_at = state["oldest"], state["renewed_at"]


def _but_the_optimizer(state: Document) -> Document:
    return {path: x for path, x in state.items() if not path.startswith("optimizer.")}
