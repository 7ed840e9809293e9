"""What a run was asked to do."""

from dataclasses import dataclass

from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import FLOAT64
from rl_toolkit.runs.config import TrainConfig


@dataclass
class Plan:
    steps: int
    seed: int
    config: TrainConfig


class Horizon(Stateful):
    """The steps that schedules span. It stays as the run began, however that is extended."""

    def __init__(self, steps: int) -> None:
        self.steps = Variable(steps, FLOAT64)

    def state(self) -> int:
        return int(self.steps)

    def load(self, state: int) -> None:
        self.steps.assign(state)
