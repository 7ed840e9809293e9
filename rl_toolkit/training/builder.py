"""From settings to the parts of a run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from rl_toolkit import resources
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.base import BaseAgent
from rl_toolkit.agents.builder import bind_spaces, has_noise
from rl_toolkit.agents.encoders import Encoded, require_clear_layouts
from rl_toolkit.agents.heads import head_of
from rl_toolkit.agents.recurrent import initial_state, is_recurrent, zero_rnn_state
from rl_toolkit.agents.unroll import step_model
from rl_toolkit.autodiff.prepared import as_tensors
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.stateful import variables_in
from rl_toolkit.autodiff.tape import bytes_saved
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.datasets.episodes import EpisodeData, convert_to_spaces, refuse_labels
from rl_toolkit.datasets.storage import table_of
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.inspection import stack_size, warn_of_ignored_parts
from rl_toolkit.envs.tensor.adapters import tensor_task_of
from rl_toolkit.envs.types import AnyEnv, num_envs_of
from rl_toolkit.envs.unplayable import Unplayable
from rl_toolkit.envs.vectorize import SequentialVectorEnv, game_envs_in
from rl_toolkit.errors import InputError
from rl_toolkit.evaluation.evaluate import TRAINING_SEEDS, derive_seeds
from rl_toolkit.nn.module import differentiable_inference
from rl_toolkit.optim.serialization import constant_rate, schedule_of, update_count
from rl_toolkit.recipes.config import NO_LOGS_IN_PQN, TrainConfig, logged_info_keys
from rl_toolkit.replay.samplers import Sampler, open_table, sampler_for
from rl_toolkit.replay.storage import RowSchema
from rl_toolkit.replay.sum_tree import Priorities
from rl_toolkit.replay.transforms import Sequencing
from rl_toolkit.replay.writer import LaneWriter, RewardScaling, Writer
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Collector, Needs
from rl_toolkit.training.collectors.offline import OfflineSource
from rl_toolkit.training.collectors.self_play import OpponentPool, SelfPlayCollector
from rl_toolkit.training.collectors.sync import SyncCollector
from rl_toolkit.training.collectors.tensor import TensorCollector
from rl_toolkit.training.collectors.vector import VectorCollector
from rl_toolkit.training.diagnostics import Diagnostics
from rl_toolkit.training.environments import Environments
from rl_toolkit.training.exploration import ExplorationNoise, ExplorationRule, Explorer
from rl_toolkit.training.learners.base import Learner
from rl_toolkit.training.learners.demonstrations import DemonstrationLearner
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.learners.rollout import RolloutLearner
from rl_toolkit.training.metrics import MetricsLogger
from rl_toolkit.training.schedules import EpsilonSchedule, Horizon, Plan, start_lr_decay
from rl_toolkit.training.selection import GameSelector, Selector
from rl_toolkit.training.step_state import StepState


@dataclass(frozen=True, kw_only=True)
class Components:
    agent: DQNAgent
    plan: Plan
    origin: Document
    """A recipe's names for the preset, the model and the environment, as far as it has any."""
    envs: Environments
    horizon: Horizon
    explorer: Explorer
    collector: Collector
    writer: LaneWriter
    users_writer: Writer
    """The lane of the steps that are added by hand."""
    sampler: Sampler
    logged: Logged
    learner: Learner
    selector: Selector
    logger: MetricsLogger
    diagnostics: Diagnostics

    @property
    def step(self) -> int:
        return self.collector.current.step

    @property
    def epsilon(self) -> float:
        return (
            float(self.explorer.epsilon.at(self.collector.current.count))
            if self.collector.acts
            else 0.0
        )

    def follow_agent(self) -> None:
        """It may have been moved to another device. A compiled source goes along, with replay."""
        self.learner.follow_agent()
        if self.collector.is_compiled:
            tables = [x.table for x in (self.sampler, self.logged.sampler) if x]
            for part in *tables, self.writer, self.explorer, self.learner:
                part.to(self.agent.device)
            self.collector.follow(self.agent.device)

    @property
    def finished(self) -> bool:
        return self.step >= self.plan.steps or self.selector.solved


def assemble(
    agent: DQNAgent,
    plan: Plan,
    envs: Environments,
    exploration: ExplorationRule | None,
    log: EpisodeData | None,
    *,
    recorded: bool,
) -> Components:
    """A `recorded` run can be saved."""
    config, horizon, env = plan.config, Horizon(plan.steps), envs.training
    env_seed, explorer_seed, replay_seed, log_seed = derive_seeds(4, plan.seed, TRAINING_SEEDS)
    if isinstance(env, Unplayable) and not config.offline:
        env.reset()  # It says why it cannot.
    if agent.spec.spaces is None:
        warn_of_ignored_parts(env)
        require_clear_layouts(spaces_of(env).observations, agent.config)
    bind_spaces(agent, spaces_of(env))
    log = log and take_on(agent, log, envs.playable)
    eval_env = envs.for_evaluation() if config.eval_every and envs.playable else None
    selector = (GameSelector if game_envs_in(env) else Selector)(
        agent, env, eval_env, config, plan.seed
    )
    offline = log if config.offline else None
    if game_envs_in(env) and not offline:
        pool = OpponentPool(agent, config.opponents, horizon, env_seed)
        collector: Collector = SelfPlayCollector(env, pool, env_seed, needs=_needs_of(agent))
    else:
        collector = _source(env, agent, env_seed, recorded or selector.takes_turns, offline)
    current, origin = (
        collector.current,
        _origin(agent, config) | envs.origin(env_seed, in_folder=recorded),
    )
    origin |= {"dataset": log.file} if log and log.file else {}
    masked = agent.spec.masked or current.mask is not None
    agent.spec = replace(agent.spec, masked=masked, origin=origin)

    stack = None if collector.is_compiled else config.stacked_frames or stack_size(env)
    sampler = _sampler(current, config, stack, replay_seed)
    used = min(1, plan.steps / sampler.table.capacity)  # Rows take memory once they are written.
    footprint(agent, config, used * sampler.table.nbytes).require(config)
    rewards = RewardScaling(config.reward_scale, config.reward_clip or math.inf)
    logged = opened(log, current, sampler, rewards, config, log_seed) if log else Logged()
    learner = _learner(agent, collector, sampler, logged.sampler, config, horizon)
    start_lr_decay(agent.optimizer, config.final_learning_rate, learner.updates_in(plan.steps))

    table = sampler.table
    explorer = Explorer(
        agent,
        current,
        EpsilonSchedule(config, horizon),
        ExplorationNoise(current.numbers.shape, config.exploration_hold, explorer_seed),
        warm_up=config.learning_starts if config.q_lambda is None and not log else 0,
        rule=exploration,
    )
    return Components(
        agent=agent,
        plan=plan,
        origin=origin,
        envs=envs,
        horizon=horizon,
        explorer=explorer,
        collector=collector,
        writer=LaneWriter(table, rewards, current.n_envs),
        users_writer=Writer(LaneWriter(table, rewards, 1), 0),
        sampler=sampler,
        logged=logged,
        learner=learner,
        selector=selector,
        logger=MetricsLogger(
            config.log_every or max(1000, plan.steps // 1000), logged_info_keys(config)
        ),
        diagnostics=Diagnostics(agent, learner.sampler.table, current.n_envs),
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
    memory = zero_rnn_state(agent.model, 1)
    return Needs(agent.config.branching, 0 if memory is None else memory.size)


def _source(
    env: AnyEnv, agent: DQNAgent, seed: int, recorded: bool, offline: EpisodeData | None
) -> Collector:
    needs = _needs_of(agent)
    if offline:
        return OfflineSource(offline.spaces, offline.masks is not None, needs)
    if task := tensor_task_of(env):
        return TensorCollector(agent, task, num_envs_of(env), seed, needs)
    if isinstance(env, VectorEnv) and not isinstance(env, SequentialVectorEnv):
        return VectorCollector(env, seed, needs)
    sub_envs = env.sub_envs if isinstance(env, SequentialVectorEnv) else [env]
    # Weight noise is drawn anew for each choice, so a step cannot be chosen twice alike.
    can_retry = not has_noise(agent.model)
    return SyncCollector(env, sub_envs, seed, recorded=recorded, can_retry=can_retry, needs=needs)


def _learner(
    agent: DQNAgent,
    collector: Collector,
    sampler: Sampler,
    logged: Sampler | None,
    config: TrainConfig,
    horizon: Horizon,
) -> Learner:
    current = collector.current
    if logged and config.offline:
        each_step = replace(config, learning_starts=0, train_freq=1, gradient_steps=1)
        return ReplayLearner(agent, logged, each_step, current.count, horizon)
    if logged:
        return DemonstrationLearner(agent, sampler, config, current.count, horizon, logged)
    if config.q_lambda is None:
        return ReplayLearner(agent, sampler, config, current.count, horizon)
    return RolloutLearner(
        agent,
        sampler,
        config,
        current.count,
        n_envs=current.n_envs,
        stays_compiled=collector.is_compiled,
    )


def _sampler(current: StepState, config: TrainConfig, stack: int | None, seed: int) -> Sampler:
    mask = None if current.mask is None else np.ones(current.actions.n, bool)
    action = np.zeros(current.actions.space.shape, int)
    form = RowSchema.like(current.space.treedef, current.space.zeros(), action, mask)
    width = 0 if current.memory is None else current.memory.shape[1]
    form = replace(form, cuts=config.cut_traces, memory=width)
    sequencing = Sequencing(config.sequence_length, config.burn_in) if width else None
    capacity = config.buffer_size if config.q_lambda is None else config.train_freq + current.n_envs
    priorities = Priorities(config.priority_alpha) if config.prioritized else None
    rows = 1 if config.offline else capacity
    return open_table(form, rows, stack, RandomStream(seed), priorities, sequencing)


def _origin(agent: DQNAgent, config: TrainConfig) -> Document:
    """What a saved agent tells of its run, besides the environment."""
    own = {name: value for name, value in agent.spec.origin.items() if name in ("algo", "model")}
    if update_count(agent.optimizer):
        own.pop("algo", None)  # That was the preset of an earlier run.
    evaluation = {"eval_epsilon": config.eval_epsilon, "info_keys": list(logged_info_keys(config))}
    return own | {name: value for name, value in evaluation.items() if value}


_SMALL = 2e8  # No batch is measured if one copy of the weights for each of its rows is below this.


class Footprint(NamedTuple):
    """In bytes."""

    replay: float
    network: float
    batch: float

    def require(self, config: TrainConfig) -> None:
        rows = "buffer_size" if config.q_lambda is None else "train_freq"
        parts = {rows: self.replay, "net_arch": self.network, "batch_size": self.batch}
        largest = max(parts, key=parts.__getitem__)
        remedy = f"Lower `{largest}`, which accounts for {parts[largest] / 1e9:,.1f} GB."
        resources.require_memory(sum(self), "This run", remedy)


def footprint(agent: BaseAgent, config: TrainConfig, replay_bytes: float) -> Footprint:
    state = sum(x.size * x.dtype.itemsize for x in variables_in(agent).values())
    # The agent, an update's new values, and the clones that are the target and the best.
    copies = 2 + (config.q_lambda is None) + bool(config.eval_every)
    by_sequences = is_recurrent(agent.model) and config.q_lambda is None
    size = config.batch_size * (config.sequence_length + config.n_steps if by_sequences else 1)
    return Footprint(replay_bytes, copies * state, _batch_bytes(agent, size, state))


def _batch_bytes(agent: BaseAgent, size: int, state: int) -> float:
    """The rows, and what a forward pass saves of them for the backward one."""
    space = agent.spec.observations
    assert space
    rows = 2 * size * sum(np.asarray(part).nbytes for part in space.zeros())
    if size * state < _SMALL:
        return rows

    def saved(n: int) -> int:
        def first_step(x: Encoded, *fractions: Tensor) -> Tensor:
            return step_model(agent.model, x, initial_state(agent.model, n), *fractions)[0]

        network = first_step if is_recurrent(agent.model) else agent.model
        with differentiable_inference():
            x = agent.encoder(space.join(as_tensors(space.zeros(n), agent.device)))
            return bytes_saved(head_of(agent.config).predict(network, x).q)

    return rows + size * (saved(3) - saved(2))


@dataclass(frozen=True)
class Logged:
    """As a part of a checkpoint, it refuses to resume a run on other data."""

    sampler: Sampler | None = None
    """None in a run without a dataset."""
    digest: str | None = None
    file: str | None = None

    def state_dict(self) -> Document | None:
        return self.sampler.state_dict() | {"digest": self.digest} if self.sampler else None

    def load_state_dict(self, state: Document | None) -> None:
        if state and not self.sampler:
            raise InputError("The run began with a dataset. Pass it again as `dataset`.")
        if (state and state["digest"]) != self.digest:
            where = f" in '{self.file}'" if self.file else ""
            raise InputError(
                f"The data{where} is not what the run began with: it has changed. To go on from "
                "the agent with this data, start a new run with --init-from."
            )
        if state and self.sampler:
            self.sampler.load_state_dict(state)


def require_use_for(log: EpisodeData | None, config: TrainConfig) -> None:
    if config.offline and not log:
        raise InputError("`offline` needs logged steps to learn from. Give them as `dataset`.")
    if log and config.q_lambda is not None:
        raise InputError(NO_LOGS_IN_PQN)
    if log and not config.offline and config.batch_size < 2:
        raise InputError("A batch has demonstrations and other steps, so `batch_size` cannot be 1.")


def take_on(agent: BaseAgent, log: EpisodeData, playable: bool) -> EpisodeData:
    """The log in the agent's spaces. An agent for a table comes to know its columns and labels."""
    assert agent.spec.spaces
    if playable:
        refuse_labels(log.table_schema)
    log = convert_to_spaces(log, agent.spec.spaces, agent.spec.table_schema)
    agent.spec = replace(agent.spec, table_schema=agent.spec.table_schema or log.table_schema)
    return log


def opened(
    log: EpisodeData,
    current: StepState,
    replay: Sampler,
    rewards: RewardScaling,
    config: TrainConfig,
    seed: int,
) -> Logged:
    """Its batches are of the kind that replay gives."""
    if (log.masks is None) != (current.mask is None):
        has, lacks = ("environment", "data") if log.masks is None else ("data", "environment")
        raise InputError(f"The {has} has action masks, but the {lacks} has none.")
    legal = None if log.masks is None else masks_for(current.actions, log.masks)
    memory = 0 if config.offline else replay.table.form.memory
    table = table_of(log, current.actions, legal, rewards, memory)
    priorities = Priorities(config.priority_alpha) if config.prioritized else None
    sampler = sampler_for(table, RandomStream(seed), priorities, replay.sequencing)
    return Logged(sampler, log.digest, log.file)
