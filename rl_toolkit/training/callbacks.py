"""`Callback`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_toolkit.agents.update import UpdateResult
from rl_toolkit.evaluation.evaluate import Evaluation
from rl_toolkit.evaluation.rollout import Step
from rl_toolkit.training.collectors.base import Episode

if TYPE_CHECKING:
    from rl_toolkit.training.trainer import Trainer


class Callback:
    """Override the hooks that you need. Each is given the `trainer`, to `stop` or `log` with."""

    def on_start(self, trainer: Trainer) -> None:
        """`run` is starting."""

    def on_step(self, trainer: Trainer, transition: Step) -> None:
        """An environment has taken a training step, `transition`. Each lane's gets a call."""

    def on_episode_end(self, trainer: Trainer, episode: Episode) -> None:
        """A training `episode` has ended. It has `total_reward`, `length` and `info`."""

    def on_update(self, trainer: Trainer, result: UpdateResult) -> None:
        """The agent has learned from one batch, and `result` is its `UpdateResult`."""

    def on_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        """The agent has been evaluated, and `evaluation` is the `Evaluation`."""

    def on_log(self, trainer: Trainer, row: dict[str, float]) -> None:
        """The dict `row` has been added to `trainer.history`."""

    def on_end(self, trainer: Trainer) -> None:
        """`run` is ending, for whatever reason."""


def overrides(callback: Callback, hook: str) -> bool:
    return hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook)
