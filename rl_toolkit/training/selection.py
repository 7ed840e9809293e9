"""Evaluates the agent during training, and keeps the best one."""

import logging
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.building import fit
from rl_toolkit.envs.inspection import twin_factory
from rl_toolkit.envs.making import open_env, spaces_of
from rl_toolkit.envs.normalizers import statistics_of
from rl_toolkit.errors import InputError
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.training.evaluation import Evaluation, play
from rl_toolkit.training.seeds import SELECTION, derive_seeds


class Selector:
    def __init__(
        self, agent: DQNAgent, env: Any, source: Any, config: TrainConfig, seed: int
    ) -> None:
        """`source` is the environment to evaluate on, or what makes it; None asks `env`'s spec."""
        self._agent, self._training_env, self._config, self._seed = agent, env, config, seed
        self.best: DQNAgent | None = None
        self.best_mean = -math.inf
        self.env = self._open(source) if config.eval_every else None
        self.owns_env = self.env is not source
        self.due = config.eval_every if self.env else math.inf
        if self.env is None and config.target_return is not None:
            raise InputError(
                "`target_return` needs evaluations: set `eval_every`, and pass `eval_env` if asked."
            )
        if self.env is not None:
            if self.env.unwrapped is env.unwrapped:
                raise InputError(
                    "Evaluation would disturb training: `eval_env`, or a factory, must give a "
                    "second environment."
                )
            fit(agent, spaces_of(self.env))

    def _open(self, source: Any) -> Any:
        if source is not None:
            return open_env(source)
        try:
            if factory := twin_factory(self._training_env):
                return factory()
        except (gym.error.Error, TypeError, ValueError, AttributeError):
            pass  # The spec names something that cannot be made again, such as a local wrapper.
        logging.getLogger("rl_toolkit").warning(
            "Training without evaluation, since a second environment like this one cannot be "
            "made from its spec. Pass `eval_env`, or set eval_every=0."
        )
        return None

    @property
    def solved(self) -> bool:
        goal = self._config.target_return
        return goal is not None and self.best_mean >= goal

    def evaluate(self, step: int, each_step: Callable[[], None]) -> Evaluation:
        config = self._config
        seeds = derive_seeds(config.eval_episodes, self._seed, SELECTION, step)
        with statistics_of(self._training_env, self.env):
            result = play(self._agent, self.env, seeds, config.eval_max_steps, each_step)
        if result.mean >= self.best_mean:
            self.best, self.best_mean = self._agent.clone(), result.mean
        self.due = (step // config.eval_every + 1) * config.eval_every
        return result

    def state(self) -> dict[str, Any]:
        due = None if self.env is None else self.due
        return {
            "due": due,
            "mean": self.best and self.best_mean,
            "best": self.best and self.best.state_dict(),
        }

    def load(self, state: dict[str, Any]) -> None:
        if self.env is not None and state["due"] is not None:
            self.due = state["due"]
        if state["best"]:
            self.best, self.best_mean = self._agent.clone(), state["mean"]
            self.best.load_state_dict(state["best"])
