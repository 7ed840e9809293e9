"""From settings to the parts of a run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.vector import VectorEnv

from rl_toolkit.agents import building
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.encoding import require_clear_layouts
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.envs.inspection import note_left_out, stack_size
from rl_toolkit.envs.kinds import SomeEnv
from rl_toolkit.envs.making import spaces_of
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.optim.description import constant_rate, schedule_of, update_count
from rl_toolkit.replay.priorities import Priorities
from rl_toolkit.replay.samplers import Sampler, open_table
from rl_toolkit.replay.table import RowFormat
from rl_toolkit.replay.writers import RewardRule, VectorWriter, Writer
from rl_toolkit.runs.config import TrainConfig, asked_keys
from rl_toolkit.storage.archive import Document
from rl_toolkit.training import decay
from rl_toolkit.training.environments import Environments
from rl_toolkit.training.exploration import (
    BranchedExplorer,
    Explorer,
    Rule,
    SingleExplorer,
    Strategy,
    VectorExplorer,
)
from rl_toolkit.training.footprint import footprint
from rl_toolkit.training.learners.base import Learner
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.learners.rollouts import RolloutLearner
from rl_toolkit.training.monitor import Monitor
from rl_toolkit.training.plan import Horizon, Plan
from rl_toolkit.training.seeds import TRAINING, derive_seeds
from rl_toolkit.training.selection import Selector
from rl_toolkit.training.sources.base import Source
from rl_toolkit.training.sources.single import SingleSource
from rl_toolkit.training.sources.vector import VectorSource
from rl_toolkit.training.vitals import Vitals


@dataclass(frozen=True, kw_only=True)
class Parts:
    agent: DQNAgent
    plan: Plan
    origin: Document
    """A recipe's names for the preset, the model and the environment, as far as it has any."""
    envs: Environments
    horizon: Horizon
    explorer: Explorer
    source: Source
    writer: Writer | VectorWriter
    users_writer: Writer
    """The lane of the steps that are added by hand."""
    sampler: Sampler
    learner: Learner
    selector: Selector
    monitor: Monitor
    vitals: Vitals

    @property
    def step(self) -> int:
        return self.source.now.count

    @property
    def finished(self) -> bool:
        return self.step >= self.plan.steps or self.selector.solved


def assemble(
    agent: DQNAgent, plan: Plan, envs: Environments, exploration: Rule | None, *, recorded: bool
) -> Parts:
    """A `recorded` run can be saved."""
    config, horizon, env = plan.config, Horizon(plan.steps), envs.training
    env_seed, explorer_seed, replay_seed = derive_seeds(3, plan.seed, TRAINING)
    if agent.spec.spaces is None:
        note_left_out(env)
        require_clear_layouts(spaces_of(env).observations, agent.config)
    building.fit(agent, spaces_of(env))
    eval_env = envs.for_evaluation() if config.eval_every else None
    selector = Selector(agent, env, eval_env, config, plan.seed)
    source = _source(env, agent, env_seed, recorded or selector.takes_turns)
    now, origin = source.now, _origin(agent, config) | envs.origin(env_seed, in_folder=recorded)
    masked = agent.spec.masked or now.mask is not None
    agent.spec = replace(agent.spec, masked=masked, origin=origin)

    sampler = _sampler(now, config, config.stacked_frames or stack_size(env), replay_seed)
    used = min(1, plan.steps / sampler.table.capacity)  # Rows take memory once they are written.
    footprint(agent, config, used * sampler.table.nbytes).require(config)
    learner: Learner
    if config.q_lambda is None:
        learner, warm_up = ReplayLearner(agent, sampler, config, horizon), config.learning_starts
    else:
        learner, warm_up = RolloutLearner(agent, sampler, config), 0
    decay.start(agent.optimizer, config.final_learning_rate, learner.updates_in(plan.steps))

    table, rewards = sampler.table, RewardRule(config.reward_scale, config.reward_clip or math.inf)
    strategy = Strategy(config, horizon, warm_up, exploration)
    explorer: Explorer
    writer: Writer | VectorWriter
    if isinstance(env, VectorEnv):
        explorer = VectorExplorer(agent, now, strategy, explorer_seed)
        writer = VectorWriter(table, rewards, now.lanes)
    else:
        kind = BranchedExplorer if now.actions.shape else SingleExplorer
        explorer = kind(agent, now, strategy, explorer_seed)
        writer = Writer(table, rewards)

    return Parts(
        agent=agent,
        plan=plan,
        origin=origin,
        envs=envs,
        horizon=horizon,
        explorer=explorer,
        source=source,
        writer=writer,
        users_writer=Writer(table, rewards),
        sampler=sampler,
        learner=learner,
        selector=selector,
        monitor=Monitor(config.log_every or max(1000, plan.steps // 1000), asked_keys(config)),
        vitals=Vitals(agent, table, now.lanes),
    )


@contextmanager
def undone_on_failure(agent: DQNAgent) -> Iterator[None]:
    """A trainer that is refused leaves the agent's spaces, masks and rate as they were."""
    spec, encoder, optimizer = agent.spec, agent.encoder, agent.optimizer
    rate, schedule = constant_rate(optimizer), schedule_of(optimizer)
    try:
        yield
    except BaseException:
        agent.spec, agent.encoder, optimizer.lr = spec, encoder, rate
        if schedule:
            optimizer.lr = schedule
        raise


def _source(env: SomeEnv, agent: DQNAgent, seed: int, recorded: bool) -> Source:
    branching = agent.config.branching
    if isinstance(env, VectorEnv):
        return VectorSource(env, seed, branching)
    # Weight noise is drawn anew for each choice, so a step cannot be chosen twice alike.
    can_retry = not building.has_noise(agent.model)
    return SingleSource(env, seed, recorded=recorded, can_retry=can_retry, branching=branching)


def _sampler(now: Stepper, config: TrainConfig, stack: int, seed: int) -> Sampler:
    mask = None if now.mask is None else np.ones(now.actions.n, bool)
    action = np.zeros(now.actions.space.shape, int)
    form = RowFormat.like(now.space.outline, now.space.zeros(), action, mask)
    form = replace(form, cuts=config.cut_traces)
    capacity = config.buffer_size if config.q_lambda is None else config.train_freq + now.lanes
    priorities = Priorities(config.priority_alpha) if config.prioritized else None
    return open_table(form, capacity, stack, RandomStream(seed), priorities)


def _origin(agent: DQNAgent, config: TrainConfig) -> Document:
    """What a saved agent tells of its run, besides the environment."""
    own = {name: value for name, value in agent.spec.origin.items() if name in ("algo", "model")}
    if update_count(agent.optimizer):
        own.pop("algo", None)  # That was the preset of an earlier run.
    evaluation = {"eval_epsilon": config.eval_epsilon, "info_keys": list(asked_keys(config))}
    return own | {name: value for name, value in evaluation.items() if value}
