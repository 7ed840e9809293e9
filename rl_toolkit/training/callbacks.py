"""`Callback`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_toolkit.agents.learning import UpdateResult
from rl_toolkit.training.evaluation import Evaluation
from rl_toolkit.training.sources.base import Episode
from rl_toolkit.training.steps import Step

if TYPE_CHECKING:
    from rl_toolkit.training.trainer import Trainer


class Callback:
    """Override the hooks that you need. Any may call `trainer.stop()` or `trainer.log(...)`."""

    def on_start(self, trainer: Trainer) -> None:
        """`run` is starting."""

    def on_step(self, trainer: Trainer, transition: Step) -> None:
        """An environment has taken a training step. With several, this is called for each."""

    def on_episode_end(self, trainer: Trainer, episode: Episode) -> None:
        """A training episode has ended."""

    def on_update(self, trainer: Trainer, result: UpdateResult) -> None:
        """The agent has learned from one batch."""

    def on_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        """The agent has been evaluated."""

    def on_log(self, trainer: Trainer, row: dict[str, float]) -> None:
        """A row has been added to `trainer.history`."""

    def on_end(self, trainer: Trainer) -> None:
        """`run` is ending, for whatever reason."""


def overrides(callback: Callback, hook: str) -> bool:
    return hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook)
