"""What a run was asked to do."""

from dataclasses import dataclass

from rl_toolkit.runs.config import TrainConfig


@dataclass
class Plan:
    steps: int
    seed: int
    config: TrainConfig


@dataclass
class Horizon:
    """The steps that schedules span. It stays as the run began, however that is extended."""

    steps: int

    def state(self) -> int:
        return self.steps

    def load(self, state: int) -> None:
        self.steps = state
