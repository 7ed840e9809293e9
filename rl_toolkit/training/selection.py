"""Evaluates the agent during training, and keeps the best one."""

import math
from collections.abc import Callable
from dataclasses import replace

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import sets_of
from rl_toolkit.agents.builder import bind_spaces
from rl_toolkit.envs import infos
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.games import MARGIN_KEY
from rl_toolkit.envs.inspection import sharing_statistics
from rl_toolkit.envs.tensor.adapters import tensor_task_of
from rl_toolkit.envs.types import AnyEnv, innermost
from rl_toolkit.errors import InputError
from rl_toolkit.evaluation.evaluate import (
    SELECTION_SEEDS,
    Evaluation,
    ReturnSample,
    derive_seeds,
    play,
)
from rl_toolkit.evaluation.rollout import Rollouts
from rl_toolkit.recipes.config import TrainConfig, criterion_of
from rl_toolkit.runs.metrics import MetricsRow
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Collector
from rl_toolkit.training.gamma_tuner import set_gamma


class Selector:
    """Evaluates the agent on `env` every `eval_every` steps, and keeps a clone of the best.

    Attributes:
        takes_turns: Whether evaluation shares the training environment, between its episodes.
        rollouts: The evaluation in progress, or None.
        extra_metrics: Further metrics of the last evaluation.
    """

    def __init__(
        self,
        agent: Agent,
        training: AnyEnv | None,
        env: AnyEnv | None,
        config: TrainConfig,
        seed: int,
    ) -> None:
        self._agent, self._training_env, self._config, self._seed = agent, training, config, seed
        self.env = env
        self.takes_turns = False
        if env is not None and training is not None and not tensor_task_of(training):
            self.takes_turns = innermost(env) is innermost(training)
        self.best: Agent | None = None
        self._best_score = -math.inf, -math.inf  # Compared by `select_by`, then by return.
        self._highest_return = -math.inf
        self.due = math.inf if env is None else config.eval_every
        self.rollouts: Rollouts | None = None
        self.extra_metrics: MetricsRow = {}
        if env is not None:
            bind_spaces(agent, spaces_of(env, sets_of(agent.config)))
        elif config.target_return is not None:
            raise InputError("`target_return` needs evaluations, so `eval_every` cannot be 0.")

    @property
    def solved(self) -> bool:
        goal = self._config.target_return
        return goal is not None and self._highest_return >= goal

    def is_ready(self, step: int, collector: Collector | None) -> bool:
        """Return whether to evaluate now. On a shared environment, episodes must end first."""
        waited = step - self.due
        if waited < 0 or not (self.takes_turns and collector):
            return waited >= 0
        n_envs = collector.current.n_envs
        return collector.longest_episode * n_envs <= (waited if n_envs > 1 else 0)

    def evaluate(self, step: int, before_step: Callable[[], None]) -> Evaluation:
        config = self._config
        count = max(config.eval_episodes, config.eval_min_steps)
        seeds = derive_seeds(count, self._seed, SELECTION_SEEDS, 0 if config.eval_paired else step)
        rollouts = Rollouts(
            seeds=seeds[: config.eval_episodes],
            spare_seeds=seeds[config.eval_episodes :],
            min_steps=config.eval_min_steps,
            max_steps=config.eval_max_steps,
            epsilon=config.eval_epsilon,
            before_step=before_step,
        )
        result = self._play(rollouts)
        if self._is_the_best(result, rollouts):
            self.best = self._agent.clone()
            self._best_score = self._by_criterion(result), result.mean
        self._highest_return = max(self._highest_return, result.mean)
        self.due = (step // config.eval_every + 1) * config.eval_every
        return result

    def _play(self, rollouts: Rollouts) -> Evaluation:
        assert self.env is not None
        self.rollouts = rollouts
        try:
            with sharing_statistics(self._training_env, self.env):
                return play(self._agent, self.env, rollouts)
        finally:
            self.rollouts = None

    def _is_the_best(self, result: Evaluation, rollouts: Rollouts) -> bool:
        return (self._by_criterion(result), result.mean) >= self._best_score

    def _by_criterion(self, result: Evaluation) -> float:
        """Return the score by `select_by`, or minus infinity if no episode gave that key."""
        if self._config.select_by is None:
            return -math.inf
        key, sign = criterion_of(self._config.select_by)
        mean = infos.means(result.infos, [key]).get(key, 0.0 if key == infos.SUCCESS else None)
        return -math.inf if mean is None else sign * mean

    def state_dict(self) -> Document:
        return {
            "due": None if self.env is None else self.due,
            "mean": self.best and self._best_score[1],
            "best": self.best and self.best.state_dict(),
            "gamma": self.best and self.best.config.gamma,
            "criterion": self._best_score[0],
            "highest": self.best and self._highest_return,
        }

    def load_state_dict(self, state: Document) -> None:
        if self.env is not None and state["due"] is not None:
            self.due = state["due"]
        if state["best"]:
            self._best_score = state.get("criterion", -math.inf), state["mean"]
            self._highest_return = state["highest" if "highest" in state else "mean"]
            self.best = self._agent.clone()
            self.best.load_state_dict(state["best"])
            set_gamma(self.best, state.get("gamma", self.best.config.gamma))


_EPSILON = 0.1  # For both agents, which would otherwise play the same two games every time.


class GameSelector(Selector):
    """Evaluates against a random player, an anchor and the best agent so far, in that order.

    The anchor is the agent as it was at the first evaluation.
    """

    _anchor: Agent | None = None

    def _is_the_best(self, result: Evaluation, rollouts: Rollouts) -> bool:
        def against(opponent: Agent) -> Evaluation:
            fresh = replace(rollouts, episodes=0, steps=0)
            return self._play(replace(fresh, opponent=opponent, epsilon=_EPSILON))

        anchor = self._anchor or self._agent.clone()
        rates = _outcome_rates("random", result) | _outcome_rates("anchor", against(anchor))
        holds = True
        if self.best:
            margins = ReturnSample.of([x.get(MARGIN_KEY, 0.0) for x in against(self.best).infos])
            rates["vs_best/margin"] = margins.mean
            # It has learned for longer, so it needs only to be no worse, within the noise.
            holds = margins.mean >= -math.sqrt(margins.variance / margins.size)
        self._anchor, self.extra_metrics = anchor, rates
        return super()._is_the_best(result, rollouts) if self._config.select_by else holds

    def state_dict(self) -> Document:
        return super().state_dict() | {"anchor": self._anchor and self._anchor.state_dict()}

    def load_state_dict(self, state: Document) -> None:
        super().load_state_dict(state)
        if state["anchor"]:
            self._anchor = self._agent.clone()
            self._anchor.load_state_dict(state["anchor"])


def _outcome_rates(opponent: str, result: Evaluation) -> MetricsRow:
    return {
        f"vs_{opponent}/{seat}/{outcome}": count / sum(counts.values())
        for seat, counts in result.outcomes.items()
        for outcome, count in counts.items()
    }
