"""From settings to the parts of a run."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.vector import VectorEnv

from rl_toolkit.agents import building
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.autodiff.variable import RandomStream
from rl_toolkit.envs.blueprints import Blueprint
from rl_toolkit.envs.inspection import blueprint_of, stack_size
from rl_toolkit.envs.kinds import EnvLike, SomeEnv
from rl_toolkit.envs.lanes import vectorize
from rl_toolkit.envs.making import factory_of, open_env, spaces_of
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.errors import InputError
from rl_toolkit.optim.description import constant_rate, schedule_of, update_count
from rl_toolkit.replay.priorities import Priorities
from rl_toolkit.replay.samplers import Sampler, open_table
from rl_toolkit.replay.table import RowFormat
from rl_toolkit.replay.writers import RewardRule, VectorWriter, Writer
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.storage.archive import Document
from rl_toolkit.training import decay
from rl_toolkit.training.exploration import Explorer, Rule, SingleExplorer, Strategy, VectorExplorer
from rl_toolkit.training.learners.base import Learner
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.learners.rollouts import RolloutLearner
from rl_toolkit.training.monitor import Monitor
from rl_toolkit.training.plan import Horizon, Plan
from rl_toolkit.training.seeds import TRAINING, derive_seeds
from rl_toolkit.training.selection import Selector, evaluation_env
from rl_toolkit.training.sources.base import Source
from rl_toolkit.training.sources.single import SingleSource
from rl_toolkit.training.sources.vector import VectorSource


@dataclass(frozen=True, kw_only=True)
class Passed:
    """What a trainer is given besides an agent and settings."""

    env: EnvLike
    eval_env: EnvLike | None
    exploration: Rule | None


@dataclass(frozen=True, kw_only=True)
class Parts:
    agent: DQNAgent
    plan: Plan
    origin: Document
    """A recipe's names for the preset, the model and the environment, as far as it has any."""
    env: SomeEnv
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

    @property
    def step(self) -> int:
        return self.source.now.count

    @property
    def finished(self) -> bool:
        return self.step >= self.plan.steps or self.selector.solved


def assemble(
    agent: DQNAgent, plan: Plan, passed: Passed, owned: ExitStack, *, recorded: bool
) -> Parts:
    """`owned` gets the environments that are made here. A `recorded` run can be saved."""
    config, horizon = plan.config, Horizon(plan.steps)
    env_seed, explorer_seed, replay_seed = derive_seeds(3, plan.seed, TRAINING)
    env = _training_env(passed.env, config, owned)
    building.fit(agent, spaces_of(env))
    source = _source(env, agent, env_seed, recorded)
    now, origin = source.now, _origin(agent, passed.env, env)
    masked = agent.spec.masked or now.mask is not None
    agent.spec = replace(agent.spec, masked=masked, origin=origin)

    sampler = _sampler(now, config, config.stacked_frames or stack_size(env), replay_seed)
    learner: Learner
    if config.q_lambda is None:
        learner, warm_up = ReplayLearner(agent, sampler, config, horizon), config.learning_starts
    else:
        learner, warm_up = RolloutLearner(agent, sampler, config), 0
    decay.start(agent.optimizer, config.final_learning_rate, learner.updates_in(plan.steps))

    table, rewards = sampler.table, RewardRule(config.reward_scale, config.reward_clip or math.inf)
    strategy = Strategy(config, horizon, warm_up, passed.exploration)
    explorer: Explorer
    writer: Writer | VectorWriter
    if isinstance(env, VectorEnv):
        explorer = VectorExplorer(agent, now, strategy, explorer_seed)
        writer = VectorWriter(table, rewards, now.lanes)
    else:
        explorer = SingleExplorer(agent, now, strategy, explorer_seed)
        writer = Writer(table, rewards)

    eval_source = factory_of(passed.env) if passed.eval_env is None else passed.eval_env
    eval_env = evaluation_env(eval_source, env, owned) if config.eval_every else None
    return Parts(
        agent=agent,
        plan=plan,
        origin=origin,
        env=env,
        horizon=horizon,
        explorer=explorer,
        source=source,
        writer=writer,
        users_writer=Writer(table, rewards),
        sampler=sampler,
        learner=learner,
        selector=Selector(agent, env, eval_env, config, plan.seed),
        monitor=Monitor(config.log_every or max(1000, plan.steps // 1000)),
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


def _training_env(source: EnvLike, config: TrainConfig, owned: ExitStack) -> SomeEnv:
    factory = factory_of(source)
    if config.n_envs > 1 and factory:
        env: SomeEnv = vectorize(factory, config.n_envs, config.vectorization)
    else:
        env = open_env(source)
    if factory:
        owned.callback(env.close)
    if config.n_envs not in (1, env.num_envs if isinstance(env, VectorEnv) else 1):
        raise InputError(
            f"`n_envs` is {config.n_envs}, so pass an id, a factory, or a vector environment of "
            "that size."
        )
    return env


def _source(env: SomeEnv, agent: DQNAgent, seed: int, recorded: bool) -> Source:
    if isinstance(env, VectorEnv):
        return VectorSource(env, seed)
    # Weight noise is drawn anew for each choice, so a step cannot be chosen twice alike.
    return SingleSource(env, seed, recorded=recorded, can_retry=not building.has_noise(agent.model))


def _sampler(now: Stepper, config: TrainConfig, stack: int, seed: int) -> Sampler:
    mask = None if now.mask is None else np.ones(now.actions.n, bool)
    form = RowFormat.like(now.space.outline, now.space.zeros(), now.actions.table[0], mask)
    capacity = config.buffer_size if config.q_lambda is None else config.train_freq + now.lanes
    priorities = Priorities(config.priority_alpha) if config.prioritized else None
    return open_table(form, capacity, stack, RandomStream(seed), priorities)


def _origin(agent: DQNAgent, source: EnvLike, env: SomeEnv) -> Document:
    own = {name: value for name, value in agent.spec.origin.items() if name in ("algo", "model")}
    if update_count(agent.optimizer):
        own.pop("algo", None)  # That was the preset of an earlier run.
    factory = factory_of(source)
    blueprint = factory if isinstance(factory, Blueprint) else blueprint_of(env)
    try:
        return own | json.loads(json.dumps(vars(blueprint))) if blueprint else own
    except (TypeError, ValueError):
        return own  # Plain data cannot name this environment.
