"""`Callback`, through which user code observes and steers a run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_toolkit.agents.update import UpdateResult
from rl_toolkit.evaluation.evaluate import Evaluation
from rl_toolkit.evaluation.rollout import Step
from rl_toolkit.training.collectors.base import Episode

if TYPE_CHECKING:
    from rl_toolkit.training.trainer import Trainer


class Callback:
    """The base class of callbacks. Override the hooks that you need.

    Each hook is given the trainer, so it can read `trainer.step`, or call `stop` and `log`.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Respond to the start of a call of `trainer.run`."""

    def on_step(self, trainer: Trainer, transition: Step) -> None:
        """Respond to one training `transition`, a `Step`. Each sub-environment's gets a call."""

    def on_episode_end(self, trainer: Trainer, episode: Episode) -> None:
        """Respond to the end of a training `episode`, which has `total_reward`, `length` and
        `info`.
        """

    def on_update(self, trainer: Trainer, result: UpdateResult) -> None:
        """Respond to one gradient step, whose `result` is an `UpdateResult`."""

    def on_evaluation(self, trainer: Trainer, evaluation: Evaluation) -> None:
        """Respond to an `evaluation` of the agent, which is an `Evaluation`."""

    def on_log(self, trainer: Trainer, row: dict[str, float]) -> None:
        """Respond to a new `row` of metrics, a dict that was just added to `trainer.history`."""

    def on_end(self, trainer: Trainer) -> None:
        """Respond to the end of a call of `trainer.run`, whatever its reason."""


def overrides(callback: Callback, hook: str) -> bool:
    return hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook)
