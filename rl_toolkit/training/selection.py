"""Evaluates the agent during training, and keeps the best one."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack

import gymnasium as gym

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.building import fit
from rl_toolkit.envs.inspection import twin_factory
from rl_toolkit.envs.kinds import EnvLike, SomeEnv
from rl_toolkit.envs.making import open_env, spaces_of
from rl_toolkit.envs.normalizers import statistics_of
from rl_toolkit.errors import InputError
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.evaluation import Evaluation, play
from rl_toolkit.training.seeds import SELECTION, derive_seeds


def evaluation_env(source: EnvLike | None, training: SomeEnv, owned: ExitStack) -> SomeEnv | None:
    """From `source`, or else from the training environment's spec. `owned` gets a new one."""
    env = _twin(training) if source is None else open_env(source)
    if env is None:
        logging.getLogger("rl_toolkit").warning(
            "Training without evaluation, since a second environment like this one cannot be "
            "made from its spec. Pass `eval_env`, or set eval_every=0."
        )
        return None
    if env.unwrapped is training.unwrapped:
        raise InputError(
            "Evaluation would disturb training: `eval_env`, or a factory, must give a second "
            "environment."
        )
    if env is not source:
        owned.callback(env.close)
    return env


def _twin(env: SomeEnv) -> SomeEnv | None:
    try:
        return factory() if (factory := twin_factory(env)) else None
    except (gym.error.Error, TypeError, ValueError, AttributeError):
        return None  # The spec names something that cannot be made again, such as a local wrapper.


class Selector:
    def __init__(
        self,
        agent: DQNAgent,
        training: SomeEnv,
        env: SomeEnv | None,
        config: TrainConfig,
        seed: int,
    ) -> None:
        """It evaluates on `env`, and without one never."""
        self._agent, self._training_env, self._config, self._seed = agent, training, config, seed
        self.env = env
        self.best: DQNAgent | None = None
        self.best_mean = -math.inf
        self.due = math.inf if env is None else config.eval_every
        if env is not None:
            fit(agent, spaces_of(env))
        elif config.target_return is not None:
            raise InputError(
                "`target_return` needs evaluations: set `eval_every`, and pass `eval_env` if asked."
            )

    @property
    def solved(self) -> bool:
        goal = self._config.target_return
        return goal is not None and self.best_mean >= goal

    def evaluate(self, step: int, each_step: Callable[[], None]) -> Evaluation:
        config = self._config
        assert self.env is not None
        seeds = derive_seeds(config.eval_episodes, self._seed, SELECTION, step)
        with statistics_of(self._training_env, self.env):
            result = play(self._agent, self.env, seeds, config.eval_max_steps, each_step)
        if result.mean >= self.best_mean:
            self.best, self.best_mean = self._agent.clone(), result.mean
        self.due = (step // config.eval_every + 1) * config.eval_every
        return result

    def state(self) -> Document:
        due = None if self.env is None else self.due
        return {
            "due": due,
            "mean": self.best and self.best_mean,
            "best": self.best and self.best.state_dict(),
        }

    def load(self, state: Document) -> None:
        if self.env is not None and state["due"] is not None:
            self.due = state["due"]
        if state["best"]:
            self.best, self.best_mean = self._agent.clone(), state["mean"]
            self.best.load_state_dict(state["best"])
