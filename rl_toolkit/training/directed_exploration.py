"""Directed exploration: a second agent learns to reach what is new, and acts part of the time.

Both agents learn from the same replay, so the values of the run's own agent stay those of the
environment's rewards. This is decoupled RL: Schäfer et al., "Decoupled reinforcement learning to
stabilise intrinsically-motivated exploration", 2022.
"""

import math
from dataclasses import replace

import numpy as np

from rl_toolkit.agents.actor_critic.agent import ActorCriticAgent
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseActorCritic
from rl_toolkit.agents.builder import CustomParts, build_agent
from rl_toolkit.agents.dqn import DQNAgent
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.envs.types import AnyEnv
from rl_toolkit.envs.vectorize import game_envs_in
from rl_toolkit.errors import logger
from rl_toolkit.evaluation.evaluate import derive_seeds
from rl_toolkit.recipes.config import NO_RECURRENT_EXPLORING
from rl_toolkit.replay.samplers import UniformSampler
from rl_toolkit.runs.metrics import MetricsRow
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.exploration import ExplorationRule
from rl_toolkit.training.learners.intrinsic import IntrinsicLearner
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.loop import DataCollection
from rl_toolkit.training.novelty import VisitCounts
from rl_toolkit.training.novelty_seeker import NoveltySeeker
from rl_toolkit.training.schedules import ScheduleLength
from rl_toolkit.training.tuners import FEWEST_EPISODES, end_of_window, stored_episodes

_GAMMA, _N_STEPS = 0.97, 3  # Those of the exploration agent.
# `auto_explore` starts and stops at these shares of episodes whose return is not the usual one.
_RARE, _COMMON = 0.05, 0.25


class DirectedExploration:
    """Runs the exploration agent: always with `explore`, and while needed with `auto_explore`.

    Attributes:
        learner: The exploration agent's learner, or None while that agent is not in use.
    """

    def __init__(
        self, main: ReplayLearner, collection: DataCollection, length: ScheduleLength, seed: int
    ) -> None:
        self._main, self._collection, self._length, self._seed = main, collection, length, seed
        self.learner: IntrinsicLearner | None = None
        self._usual_return: float | None = None
        self._counted = 0  # Episodes that ended before this transition have been looked at.
        self.due = math.inf if main.config.explore else end_of_window(0, int(length.steps))
        if main.config.explore:
            self._start()

    def _start(self) -> None:
        main, current = self._main, self._collection.collector.current
        agent_seed, hash_seed, replay_seed, turn_seed = derive_seeds(4, self._seed)
        agent = _exploration_agent(main.agent, agent_seed)
        counts = VisitCounts(current.space, [x.numpy() for x in current.obs], hash_seed)
        config = replace(
            main.config,
            learning_starts=max(main.config.learning_starts, current.step),
            prioritized=False,
            cut_traces=False,
            log_layer_norms=False,
            n_steps=_N_STEPS,
        )
        sampler = UniformSampler(main.sampler.storage.without_hiding(), RandomStream(replay_seed))
        self.learner = IntrinsicLearner(agent, sampler, config, current.count, self._length, counts)
        seeker = NoveltySeeker(agent, counts, self._length, current.n_envs, turn_seed)
        self._collection.explorer.seeker = seeker

    def adjust(self, step: int) -> bool:
        """Start if nearly all returns are the same, and stop once many of them differ."""
        self.due = end_of_window(step, int(self._length.steps))
        episodes, ends = stored_episodes(self._collection.writer)
        if len(returns := episodes.returns()[ends >= self._counted]) < FEWEST_EPISODES:
            return False
        self._counted = self._collection.writer.storage.stored.stop
        if self._usual_return is None:
            self._usual_return = float(np.median(returns))
        unusual = 1 - np.isclose(returns, self._usual_return, rtol=1e-6, atol=0).mean()
        if self.learner is None and unusual <= _RARE:
            logger.warning("Episodes have had the same return, so directed exploration begins.")
            self._start()
            return True
        if self.learner and unusual < _COMMON:
            return False
        was_on, self.due = self.learner is not None, math.inf
        self.learner = self._collection.explorer.seeker = None
        return was_on

    def follow_agent(self) -> None:
        """Move the exploration agent to the device of the run's, and the counts to replay's."""
        if self.learner and (seeker := self._collection.explorer.seeker):
            seeker.to(self._main.step.device)
            self.learner.sampler.to(self._main.step.device)
            self.learner.counters.to(self._main.step.device)
            seeker.agent.to(self._main.agent.device)
            self.learner.follow_agent()

    def metrics(self) -> MetricsRow:
        return {"exploring": float(self.learner is not None)}

    def state_dict(self) -> Document:
        seeker, learner = self._collection.explorer.seeker, self.learner
        return {
            "due": None if self.due == math.inf else self.due,
            "usual_return": self._usual_return,
            "counted": self._counted,
            "seeker": seeker and seeker.state_dict(),
            "learner": learner and learner.state_dict(),
            "sampler": learner and learner.sampler.state_dict(),
        }

    def load_state_dict(self, state: Document) -> None:
        self.due = math.inf if state["due"] is None else state["due"]
        self._usual_return, self._counted = state["usual_return"], state["counted"]
        if state["seeker"]:
            self._start()
            assert self.learner and self._collection.explorer.seeker
            self._collection.explorer.seeker.load_state_dict(state["seeker"])
            self.learner.load_state_dict(state["learner"])
            self.learner.sampler.load_state_dict(state["sampler"])


def obstacle_to_exploring(
    agent: Agent, env: AnyEnv | None, rule: ExplorationRule | None
) -> str | None:
    """Return why a run cannot have directed exploration, or None if it can."""
    if is_recurrent(agent.model):
        return NO_RECURRENT_EXPLORING
    if env is not None and game_envs_in(env):
        return "in self-play, the opponents already vary the games."
    if rule:
        return "your `exploration` function chooses all actions."
    return None


def _exploration_agent(main: Agent, seed: int) -> Agent:
    """Return a clone with the built-in loss, and with settings that suit rewards of novelty."""
    config = replace(
        main.config,
        gamma=_GAMMA,
        normalize_returns=True,
        return_normalizer="bounded",
        v_min=None,
        v_max=None,
        conservative=0.0,
        learning_rate=main.config.learning_rate / 2,
    )
    kind: type[Agent] = ActorCriticAgent if isinstance(main, BaseActorCritic) else DQNAgent
    custom = CustomParts(model=main.model.clone())
    return build_agent(kind, main.spec, config, custom, device=str(main.device), seed=seed)
