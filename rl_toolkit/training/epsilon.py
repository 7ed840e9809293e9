"""The chance of a random action, as a run goes on."""

from rl_toolkit.autodiff.functions import maximum
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import BOOL, FLOAT64, INT64
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.plan import Horizon

_FEW = 20


class Lull(Stateful):
    """Until when episodes have had nearly all one return, and so little to teach."""

    def __init__(self, matters: bool) -> None:
        self.matters = matters
        self.blank, self.scant = Variable(0, INT64), Variable(0, INT64)
        """In whole thousands of steps: until no return had differed from the first, or few had."""
        self._begun, self._first = Variable(False, BOOL), Variable(0, FLOAT64)
        self._others = Variable(0, INT64)

    def hear(self, returns: Tensor, ended: Tensor, step: Tensor) -> None:
        """Of the episodes that have ended, lane by lane."""
        leads = ended & (ended.cumsum(0) == 1) & ~self._begun
        first = where(self._begun, self._first, where(leads, returns, 0).sum())
        differs = ended & (returns != first)
        others = self._others + differs.cumsum(0)
        repeats, thousands = ended & ~differs & ~leads, (step + 999) // 1000 * 1000
        self.scant.assign(where((repeats & (others < _FEW)).any(), thousands, self.scant))
        self.blank.assign(where((repeats & (others == 0)).any(), thousands, self.blank))
        self._begun.assign(self._begun | ended.any())
        self._first.assign(first)
        self._others.assign(others[-1])

    def state(self) -> Document:
        return {
            "steps": [self.blank.item(), self.scant.item()],
            "first": self._first.item() if self._begun else None,
            "others": self._others.item(),
        }

    def load(self, state: Document | None) -> None:
        if state:
            self.blank.assign(state["steps"][0])
            self.scant.assign(state["steps"][1])
            self._begun.assign(state["first"] is not None)
            self._first.assign(state["first"] or 0)
            self._others.assign(state["others"])


class Epsilon(Stateful):
    def __init__(self, config: TrainConfig, horizon: Horizon) -> None:
        self._start, self._end = config.exploration_initial_eps, config.exploration_final_eps
        self._fraction, self._horizon = config.exploration_fraction, horizon
        self.lull = Lull(config.exploration_waits)

    def at(self, step: Tensor) -> Tensor:
        decay, passed = self._fraction * self._horizon.steps, step.astype(FLOAT64)
        if self.lull.matters:  # After a first find, it goes halfway and waits again.
            passed = passed - maximum(self.lull.blank, self.lull.scant - decay / 2)
        progress = where(decay > 0, passed / decay, 1).clip(0, 1)
        return self._start * (1 - progress) + self._end * progress
