"""Evaluates the agent during training, and keeps the best one."""

import math
from collections.abc import Callable

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.building import fit
from rl_toolkit.envs import infos
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.kinds import SomeEnv
from rl_toolkit.envs.normalizers import statistics_of
from rl_toolkit.envs.tensors.adapters import tensor_rules
from rl_toolkit.errors import InputError
from rl_toolkit.runs.config import TrainConfig, criterion_of
from rl_toolkit.runs.metrics import Row
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.evaluation import Evaluation, play
from rl_toolkit.training.playing import Match
from rl_toolkit.training.seeds import SELECTION, derive_seeds
from rl_toolkit.training.sources.base import Source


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
        shared = env is not None and env.unwrapped is training.unwrapped
        self.takes_turns = shared and not tensor_rules(training)  # Those hold no episode.
        self.best: DQNAgent | None = None
        self._merit: tuple[float, float] = -math.inf, -math.inf
        """The best agent's: by `select_by`, then by return."""
        self._highest_return = -math.inf
        self.due = math.inf if env is None else config.eval_every
        self.match: Match | None = None
        """The evaluation in progress."""
        self.figures: Row = {}
        """Any further metrics of the last one."""
        if env is not None:
            fit(agent, spaces_of(env))
        elif config.target_return is not None:
            raise InputError("`target_return` needs evaluations, so `eval_every` cannot be 0.")

    @property
    def solved(self) -> bool:
        goal = self._config.target_return
        return goal is not None and self._highest_return >= goal

    def is_ready(self, source: Source) -> bool:
        """Taking turns, it waits until the episodes that were running when it fell due are over."""
        waited = source.now.step - self.due
        if waited < 0 or not self.takes_turns:
            return waited >= 0
        lanes = source.now.lanes
        return source.longest_episode * lanes <= (waited if lanes > 1 else 0)

    def evaluate(self, step: int, before_step: Callable[[], None]) -> Evaluation:
        config = self._config
        count = max(config.eval_episodes, config.eval_min_steps)
        seeds = derive_seeds(count, self._seed, SELECTION, 0 if config.eval_paired else step)
        match = Match(
            seeds=seeds[: config.eval_episodes],
            spare_seeds=seeds[config.eval_episodes :],
            min_steps=config.eval_min_steps,
            max_steps=config.eval_max_steps,
            epsilon=config.eval_epsilon,
            before_step=before_step,
        )
        result = self._play(match)
        if self._is_the_best(result, match):
            self.best, self._merit = self._agent.clone(), (self._by_criterion(result), result.mean)
        self._highest_return = max(self._highest_return, result.mean)
        self.due = (step // config.eval_every + 1) * config.eval_every
        return result

    def _play(self, match: Match) -> Evaluation:
        assert self.env is not None
        self.match = match
        try:
            with statistics_of(self._training_env, self.env):
                return play(self._agent, self.env, match)
        finally:
            self.match = None

    def _is_the_best(self, result: Evaluation, match: Match) -> bool:
        return (self._by_criterion(result), result.mean) >= self._merit

    def _by_criterion(self, result: Evaluation) -> float:
        """An evaluation in which no episode gave the value is behind any in which one did."""
        if self._config.select_by is None:
            return -math.inf
        key, sign = criterion_of(self._config.select_by)
        mean = infos.means(result.infos, [key]).get(key, 0.0 if key == infos.SUCCESS else None)
        return -math.inf if mean is None else sign * mean

    def state(self) -> Document:
        return {
            "due": None if self.env is None else self.due,
            "mean": self.best and self._merit[1],
            "best": self.best and self.best.state_dict(),
            "criterion": self._merit[0],
            "highest": self.best and self._highest_return,
        }

    def load(self, state: Document) -> None:
        if self.env is not None and state["due"] is not None:
            self.due = state["due"]
        if state["best"]:
            self._merit = state.get("criterion", -math.inf), state["mean"]
            self._highest_return = state["highest" if "highest" in state else "mean"]
            self.best = self._agent.clone()
            self.best.load_state_dict(state["best"])
