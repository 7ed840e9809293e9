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
from rl_toolkit.agents.memory import blank_memory
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.data.log import Log
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.inspection import note_left_out, stack_size
from rl_toolkit.envs.kinds import SomeEnv, lanes_of
from rl_toolkit.envs.lanes import InTurn, seats_in
from rl_toolkit.envs.tensors.adapters import tensor_rules
from rl_toolkit.envs.unplayable import Unplayable
from rl_toolkit.optim.serialization import constant_rate, schedule_of, update_count
from rl_toolkit.replay.priorities import Priorities
from rl_toolkit.replay.samplers import Sampler, open_table
from rl_toolkit.replay.sequences import Sequencing
from rl_toolkit.replay.table import RowFormat
from rl_toolkit.replay.writers import LaneWriter, RewardRule, Writer
from rl_toolkit.runs.config import TrainConfig, asked_keys
from rl_toolkit.storage.archive import Document
from rl_toolkit.training import decay, logs
from rl_toolkit.training.draws import Draws
from rl_toolkit.training.environments import Environments
from rl_toolkit.training.epsilon import Epsilon
from rl_toolkit.training.exploration import Explorer, Rule
from rl_toolkit.training.footprint import footprint
from rl_toolkit.training.judging import GameSelector
from rl_toolkit.training.learners.base import Learner
from rl_toolkit.training.learners.guided import GuidedLearner
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.learners.rollouts import RolloutLearner
from rl_toolkit.training.logs import Logged
from rl_toolkit.training.monitor import Monitor
from rl_toolkit.training.plan import Horizon, Plan
from rl_toolkit.training.pool import Pool
from rl_toolkit.training.present import Present
from rl_toolkit.training.seeds import TRAINING, derive_seeds
from rl_toolkit.training.selection import Selector
from rl_toolkit.training.sources.base import Needs, Source
from rl_toolkit.training.sources.in_turn import InTurnSource
from rl_toolkit.training.sources.offline import OfflineSource
from rl_toolkit.training.sources.self_play import SelfPlaySource
from rl_toolkit.training.sources.tensors import TensorSource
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
    writer: LaneWriter
    users_writer: Writer
    """The lane of the steps that are added by hand."""
    sampler: Sampler
    logged: Logged
    learner: Learner
    selector: Selector
    monitor: Monitor
    vitals: Vitals

    @property
    def step(self) -> int:
        return self.source.now.step

    @property
    def epsilon(self) -> float:
        return float(self.explorer.epsilon.at(self.source.now.count)) if self.source.acts else 0.0

    def follow_agent(self) -> None:
        """It may have been moved to another device. A compiled source goes along, with replay."""
        self.learner.follow_agent()
        if self.source.is_compiled:
            tables = [x.table for x in (self.sampler, self.logged.sampler) if x]
            for part in *tables, self.writer, self.explorer, self.learner:
                part.to(self.agent.device)
            self.source.follow(self.agent.device)

    @property
    def finished(self) -> bool:
        return self.step >= self.plan.steps or self.selector.solved


def assemble(
    agent: DQNAgent,
    plan: Plan,
    envs: Environments,
    exploration: Rule | None,
    log: Log | None,
    *,
    recorded: bool,
) -> Parts:
    """A `recorded` run can be saved."""
    config, horizon, env = plan.config, Horizon(plan.steps), envs.training
    env_seed, explorer_seed, replay_seed, log_seed = derive_seeds(4, plan.seed, TRAINING)
    if isinstance(env, Unplayable) and not config.offline:
        env.reset()  # It says why it cannot.
    if agent.spec.spaces is None:
        note_left_out(env)
        require_clear_layouts(spaces_of(env).observations, agent.config)
    building.fit(agent, spaces_of(env))
    log = log and logs.take_on(agent, log, envs.playable)
    eval_env = envs.for_evaluation() if config.eval_every and envs.playable else None
    selector = (GameSelector if seats_in(env) else Selector)(
        agent, env, eval_env, config, plan.seed
    )
    offline = log if config.offline else None
    if seats_in(env) and not offline:
        pool = Pool(agent, config.opponents, horizon, env_seed)
        source: Source = SelfPlaySource(env, pool, env_seed, needs=_needs_of(agent))
    else:
        source = _source(env, agent, env_seed, recorded or selector.takes_turns, offline)
    now, origin = source.now, _origin(agent, config) | envs.origin(env_seed, in_folder=recorded)
    origin |= {"dataset": log.file} if log and log.file else {}
    masked = agent.spec.masked or now.mask is not None
    agent.spec = replace(agent.spec, masked=masked, origin=origin)

    stack = None if source.is_compiled else config.stacked_frames or stack_size(env)
    sampler = _sampler(now, config, stack, replay_seed)
    used = min(1, plan.steps / sampler.table.capacity)  # Rows take memory once they are written.
    footprint(agent, config, used * sampler.table.nbytes).require(config)
    rewards = RewardRule(config.reward_scale, config.reward_clip or math.inf)
    logged = logs.opened(log, now, sampler, rewards, config, log_seed) if log else Logged()
    learner = _learner(agent, source, sampler, logged.sampler, config, horizon)
    decay.start(agent.optimizer, config.final_learning_rate, learner.updates_in(plan.steps))

    table = sampler.table
    explorer = Explorer(
        agent,
        now,
        Epsilon(config, horizon),
        Draws(now.numbers.shape, config.exploration_hold, explorer_seed),
        warm_up=config.learning_starts if config.q_lambda is None and not log else 0,
        rule=exploration,
    )
    return Parts(
        agent=agent,
        plan=plan,
        origin=origin,
        envs=envs,
        horizon=horizon,
        explorer=explorer,
        source=source,
        writer=LaneWriter(table, rewards, now.lanes),
        users_writer=Writer(LaneWriter(table, rewards, 1), 0),
        sampler=sampler,
        logged=logged,
        learner=learner,
        selector=selector,
        monitor=Monitor(config.log_every or max(1000, plan.steps // 1000), asked_keys(config)),
        vitals=Vitals(agent, learner.sampler.table, now.lanes),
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


def _needs_of(agent: DQNAgent) -> Needs:
    memory = blank_memory(agent.model, 1)
    return Needs(agent.config.branching, 0 if memory is None else memory.size)


def _source(
    env: SomeEnv, agent: DQNAgent, seed: int, recorded: bool, offline: Log | None
) -> Source:
    needs = _needs_of(agent)
    if offline:
        return OfflineSource(offline.spaces, offline.masks is not None, needs)
    if rules := tensor_rules(env):
        return TensorSource(agent, rules, lanes_of(env), seed, needs)
    if isinstance(env, VectorEnv) and not isinstance(env, InTurn):
        return VectorSource(env, seed, needs)
    members = env.members if isinstance(env, InTurn) else [env]
    # Weight noise is drawn anew for each choice, so a step cannot be chosen twice alike.
    can_retry = not building.has_noise(agent.model)
    return InTurnSource(env, members, seed, recorded=recorded, can_retry=can_retry, needs=needs)


def _learner(
    agent: DQNAgent,
    source: Source,
    sampler: Sampler,
    logged: Sampler | None,
    config: TrainConfig,
    horizon: Horizon,
) -> Learner:
    now = source.now
    if logged and config.offline:
        each_step = replace(config, learning_starts=0, train_freq=1, gradient_steps=1)
        return ReplayLearner(agent, logged, each_step, now.count, horizon)
    if logged:
        return GuidedLearner(agent, sampler, config, now.count, horizon, logged)
    if config.q_lambda is None:
        return ReplayLearner(agent, sampler, config, now.count, horizon)
    return RolloutLearner(
        agent, sampler, config, now.count, lanes=now.lanes, stays_compiled=source.is_compiled
    )


def _sampler(now: Present, config: TrainConfig, stack: int | None, seed: int) -> Sampler:
    mask = None if now.mask is None else np.ones(now.actions.n, bool)
    action = np.zeros(now.actions.space.shape, int)
    form = RowFormat.like(now.space.treedef, now.space.zeros(), action, mask)
    width = 0 if now.memory is None else now.memory.shape[1]
    form = replace(form, cuts=config.cut_traces, memory=width)
    sequencing = Sequencing(config.sequence_length, config.burn_in) if width else None
    capacity = config.buffer_size if config.q_lambda is None else config.train_freq + now.lanes
    priorities = Priorities(config.priority_alpha) if config.prioritized else None
    rows = 1 if config.offline else capacity
    return open_table(form, rows, stack, RandomStream(seed), priorities, sequencing)


def _origin(agent: DQNAgent, config: TrainConfig) -> Document:
    """What a saved agent tells of its run, besides the environment."""
    own = {name: value for name, value in agent.spec.origin.items() if name in ("algo", "model")}
    if update_count(agent.optimizer):
        own.pop("algo", None)  # That was the preset of an earlier run.
    evaluation = {"eval_epsilon": config.eval_epsilon, "info_keys": list(asked_keys(config))}
    return own | {name: value for name, value in evaluation.items() if value}
