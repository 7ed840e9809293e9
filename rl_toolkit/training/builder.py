"""Builds the components of a run. There is one builder for each regime of training."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import cast

import numpy as np
from gymnasium.vector import VectorEnv

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseActorCritic, codec_of
from rl_toolkit.agents.builder import bind_spaces, has_noise, require_same_actions
from rl_toolkit.agents.encoders import check_layouts
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.datasets.conversion import convert_to_spaces, refuse_labels
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.storage import mask_columns_of, storage_of
from rl_toolkit.datasets.support import Support
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.goals import goals_of
from rl_toolkit.envs.inspection import stack_size, time_limit, warn_of_ignored_parts
from rl_toolkit.envs.spaces import ACHIEVED_GOAL, DESIRED_GOAL, Spaces
from rl_toolkit.envs.tensor.adapters import tensor_task_of
from rl_toolkit.envs.types import AnyEnv, num_envs_of
from rl_toolkit.envs.vectorize import SequentialVectorEnv, game_envs_in
from rl_toolkit.errors import InputError, logger
from rl_toolkit.evaluation.evaluate import TRAINING_SEEDS, derive_seeds
from rl_toolkit.names import refers_to
from rl_toolkit.optim.serialization import update_count
from rl_toolkit.program.ir import FLOAT64, Type
from rl_toolkit.recipes.config import NO_DATASET_IN_PQN, logged_info_keys
from rl_toolkit.replay.hindsight import MAX_STEPS_AHEAD, HindsightRelabeling
from rl_toolkit.replay.samplers import Sampler, new_storage, sampler_for
from rl_toolkit.replay.schema import INFO_PREFIX, MASK, RowSchema
from rl_toolkit.replay.storage import Storage
from rl_toolkit.replay.sum_tree import Priorities
from rl_toolkit.replay.transforms import BonusFunction
from rl_toolkit.replay.writer import SingleWriter, Writer
from rl_toolkit.settings import conflict
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Collector
from rl_toolkit.training.collectors.self_play import OpponentPool, SelfPlayCollector
from rl_toolkit.training.collectors.sync import SyncCollector
from rl_toolkit.training.collectors.tensor import TensorCollector
from rl_toolkit.training.collectors.vector import VectorCollector
from rl_toolkit.training.components import Components, DatasetCheckpoint
from rl_toolkit.training.diagnostics import Diagnostics
from rl_toolkit.training.directed_exploration import DirectedExploration, obstacle_to_exploring
from rl_toolkit.training.environments import Environments
from rl_toolkit.training.exploration import ExplorationRule, Explorer, policy_spec
from rl_toolkit.training.gamma_tuner import GammaTuner
from rl_toolkit.training.learners.base import Learner, scaling_of
from rl_toolkit.training.learners.demonstrations import DemonstrationLearner
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.learners.rollout import RolloutLearner
from rl_toolkit.training.loop import DataCollection
from rl_toolkit.training.memory import require_run_memory
from rl_toolkit.training.metrics import MetricsLogger
from rl_toolkit.training.noise import ExplorationNoise
from rl_toolkit.training.overlap import Overlap
from rl_toolkit.training.schedules import EpsilonSchedule, Plan, ScheduleLength, start_lr_decay
from rl_toolkit.training.selection import GameSelector, Selector
from rl_toolkit.training.step_state import PolicySpec, StepCounter


class Builder(ABC):
    """Builds what all regimes share. A subclass adds its data source and its learner."""

    def __init__(
        self, agent: Agent, plan: Plan, episodes: EpisodeData | None, bonus: BonusFunction | None
    ) -> None:
        self.agent, self.plan, self.episodes, self.bonus = agent, plan, episodes, bonus
        self.config = config = plan.config
        self.length, self.policy = ScheduleLength(plan.steps), policy_spec(agent, plan.config)
        seeds = derive_seeds(4, plan.seed, TRAINING_SEEDS)
        self.env_seed, self.noise_seed, self.replay_seed, self.dataset_seed = seeds
        self.rewards = scaling_of(config)
        self.priorities = Priorities(config.priority_alpha) if config.prioritized else None
        self.dataset = DatasetCheckpoint()
        self.hindsight: HindsightRelabeling | None = None

    def build(
        self, envs: Environments, rule: ExplorationRule | None, has_folder: bool
    ) -> Components:
        agent, config, env, steps = self.agent, self.config, envs.training, self.plan.steps
        self._bind(env, envs.playable)
        self._prepare_hindsight(env)
        explores = self._may_explore(env, rule)
        eval_env = envs.for_evaluation() if config.eval_every and envs.playable else None
        kind = GameSelector if env is not None and game_envs_in(env) else Selector
        selector = kind(agent, env, eval_env, config, self.plan.seed)
        collector = self._make_collector(env, recorded=has_folder or selector.takes_turns)
        counter, n_envs, masked = StepCounter(), 1, self._data_has_masks()
        if collector:
            counter = current = collector.current
            n_envs, masked = current.n_envs, current.mask is not None
        origin = self._origin(rule) | envs.origin(self.env_seed, in_folder=has_folder)
        agent.spec = replace(agent.spec, masked=agent.spec.masked or masked, origin=origin)

        sampler = self._make_sampler(env, masked, n_envs)
        self._require_memory(sampler.storage)
        overlap = None
        if config.overlap and collector:
            overlap = Overlap(agent, collector.current, sampler.storage, config.train_freq)
        learner = self._make_learner(
            sampler, (overlap.counter if overlap else counter).count, collector
        )
        start_lr_decay(agent.optimizer, config.final_learning_rate, learner.updates_in(steps))
        log_every = config.log_every or max(1000, steps // 1000)
        actor = overlap.actor if overlap else agent
        collection = self._make_collection(actor, collector, learner, rule) if collector else None
        return Components(
            agent=agent,
            plan=self.plan,
            origin=origin,
            envs=envs,
            length=self.length,
            counter=counter,
            collection=collection,
            dataset=self.dataset,
            learner=learner,
            overlap=overlap,
            gamma_tuner=self._make_gamma_tuner(collection, learner),
            directed=self._make_directed(collection, learner) if collection and explores else None,
            selector=selector,
            metrics_logger=MetricsLogger(log_every, logged_info_keys(config)),
            diagnostics=Diagnostics(agent, sampler.storage, n_envs),
        )

    def dry_run(self, env: AnyEnv | None) -> float:
        """Raise what would keep the run from starting, and return the least bytes that it needs."""
        self._bind(env, env is not None)
        self._prepare_hindsight(env)
        self._may_explore(env, None)
        sampler = self._make_sampler(env, self._data_has_masks(), self.config.n_envs)
        return self._require_memory(sampler.storage)

    def _data_has_masks(self) -> bool:
        return self.episodes is not None and self.episodes.masks is not None

    def _make_collector(self, env: AnyEnv | None, recorded: bool) -> Collector | None:
        """Return the collector, reset and ready. Only a `recorded` one can be checkpointed."""
        agent, seed, policy = self.agent, self.env_seed, self.policy
        if env is None:
            raise InputError("Training on a dataset without an environment needs `offline`.")
        if game_envs_in(env):
            pool = OpponentPool(agent, self.config.opponents, self.length, seed)
            return SelfPlayCollector(env, pool, seed, policy)
        if task := tensor_task_of(env):
            return TensorCollector(agent, task, num_envs_of(env), seed, policy)
        if isinstance(env, VectorEnv) and not isinstance(env, SequentialVectorEnv):
            return VectorCollector(env, seed, policy)
        # Noisy layers draw new noise for each action, so a failed step cannot be repeated exactly.
        can_retry = not has_noise(agent.model)
        return SyncCollector(env, seed, policy, recorded=recorded, can_retry=can_retry)

    @abstractmethod
    def _make_sampler(self, env: AnyEnv | None, masked: bool, n_envs: int) -> Sampler: ...

    @abstractmethod
    def _make_learner(
        self, sampler: Sampler, step: Variable, source: Collector | None
    ) -> Learner: ...

    def _make_collection(
        self, actor: Agent, collector: Collector, learner: Learner, rule: ExplorationRule | None
    ) -> DataCollection:
        current, storage, config = collector.current, learner.sampler.storage, self.config
        schedule = EpsilonSchedule(config, self.length, self.agent.config.max_entropy)
        noise = ExplorationNoise(current.action.shape, config.exploration_hold, self.noise_seed)
        explorer = Explorer(actor, current, schedule, noise, warm_up=self._warm_up, rule=rule)
        writers = Writer(storage, self.rewards, current.n_envs), SingleWriter(storage, self.rewards)
        has_replay = learner.target is not None
        return DataCollection(collector, explorer, *writers, learns_from_opponents=has_replay)

    def _make_gamma_tuner(
        self, collection: DataCollection | None, learner: Learner
    ) -> GammaTuner | None:
        plays_alone = collection and not isinstance(collection.collector, SelfPlayCollector)
        if not (self.config.auto_gamma and collection and plays_alone):
            return None
        return GammaTuner(cast(ReplayLearner, learner), collection.writer, self.length)

    def _may_explore(self, env: AnyEnv | None, rule: ExplorationRule | None) -> bool:
        """Return whether the run may use directed exploration. Raise if it must but cannot."""
        config = self.config
        if config.offline or not (config.explore or config.auto_explore):
            return False
        if (obstacle := obstacle_to_exploring(self.agent, env, rule)) and config.explore:
            raise conflict(obstacle, explore=True)
        return not obstacle

    def _make_directed(self, collection: DataCollection, learner: Learner) -> DirectedExploration:
        seed = derive_seeds(5, self.plan.seed, TRAINING_SEEDS)[4]
        return DirectedExploration(cast(ReplayLearner, learner), collection, self.length, seed)

    @property
    def _warm_up(self) -> int:
        """The number of steps that take only random actions."""
        return 0

    def _bind(self, env: AnyEnv | None, playable: bool) -> None:
        """Check the agent against the environment's spaces, and convert the dataset to them."""
        agent, episodes = self.agent, self.episodes
        if agent.config.set_obs and (episodes or (env is not None and game_envs_in(env))):
            reason = "self-play and datasets take observations of fixed columns."
            raise conflict(reason, set_obs=agent.config.set_obs)
        spaces = agent.spec.spaces if env is None else spaces_of(env, self.policy.sets)
        spaces = spaces or cast(EpisodeData, episodes).spaces
        if spaces.actions.players and episodes:
            raise InputError("A dataset holds the steps of one player, so a team cannot use it.")
        is_new = agent.spec.spaces is None
        if is_new:
            if env is not None:
                warn_of_ignored_parts(env, spaces.observations)
            check_layouts(spaces.observations, agent.config)
        bind_spaces(agent, spaces)
        if agent.config.set_obs:  # Replay holds sets of this environment's size.
            agent.spec = replace(agent.spec, spaces=spaces)
        if not self.config.offline:
            require_same_actions(agent, spaces.actions)
        if episodes:
            if playable:
                refuse_labels(episodes.table_schema)
            table = agent.spec.table_schema
            self.episodes = convert_to_spaces(episodes, agent.spec.spaces or spaces, table)
            agent.spec = replace(agent.spec, table_schema=table or self.episodes.table_schema)
        support = None  # An environment has all of its actions, and inputs of any range.
        if env is None and (is_new or agent.spec.support):
            data = cast(EpisodeData, self.episodes)
            support = replace(Support.of(data), digest=data.digest, holdout=self.config.holdout)
            support |= agent.spec.support or support
        agent.spec = replace(agent.spec, support=support)

    def _prepare_hindsight(self, env: AnyEnv | None) -> None:
        """Make the transform of `her`, and declare the entries of `info` that it needs."""
        if not self.config.her:
            return
        if is_recurrent(self.agent.model):
            reason = "a recurrent agent's stored states belong to the real goal."
            raise conflict(reason, her=True)
        if env is None:
            raise conflict("relabelling needs an environment's `compute_reward`.", her=True)
        goals = goals_of(env)
        if goals.info_types and self.episodes:
            reason = "the environment's rewards need `info`, which a dataset does not hold."
            raise conflict(reason, her=True)
        columns = {INFO_PREFIX + k: Type(x.shape, FLOAT64) for k, x in goals.info_types.items()}
        self.policy = replace(self.policy, extras={**self.policy.extras, **columns})
        keys, steps_ahead = (ACHIEVED_GOAL, DESIRED_GOAL), time_limit(env) or MAX_STEPS_AHEAD
        self.hindsight = HindsightRelabeling(
            goals, keys, self.rewards, steps_ahead, self.bonus, self.agent
        )

    def _schema(self, masked: bool) -> RowSchema:
        return self.policy.schema(cast(Spaces, self.agent.spec.spaces), masked)

    def _new_sampler(self, env: AnyEnv | None, masked: bool, capacity: int) -> Sampler:
        stack = None  # A frame ring needs Python at every step, which a compiled loop avoids.
        if env is not None and not tensor_task_of(env):
            stack = self.config.stacked_frames or stack_size(env)
        storage = new_storage(self._schema(masked), capacity, stack, self.config.prioritized)
        return sampler_for(storage, RandomStream(self.replay_seed), self.priorities)

    def _load_dataset(self, schema: RowSchema) -> Sampler:
        episodes = whole = cast(EpisodeData, self.episodes)
        if self.config.holdout:
            episodes = whole.subset(~whole.held_out(self.config.holdout))
        legal, column = masks_for(codec_of(self.agent), episodes.masks), schema.extra(MASK)
        if legal is not None and column is None:
            raise InputError("The data has action masks, but the environment has none.")
        if legal is None and column is not None:
            logger.warning(
                "The environment has action masks, but the data has none. In the data's steps, "
                "every action counts as legal."
            )
            legal = np.ones((len(episodes.episode_of_state), *column.shape), bool)
        storage = storage_of(episodes, schema, self.rewards, mask_columns_of(episodes, legal))
        sampler = sampler_for(storage, RandomStream(self.dataset_seed), self.priorities)
        self.dataset = DatasetCheckpoint(sampler, whole.digest, whole.file)
        return sampler

    def _require_memory(self, storage: Storage) -> float:
        # Rows of replay take up memory only once they are written.
        share = 1 if self.config.offline else min(1, self.plan.steps / storage.capacity)
        return require_run_memory(self.agent, self.config, share * storage.nbytes)

    def _origin(self, rule: ExplorationRule | None) -> Document:
        """Return what a saved agent records about its run, apart from the environment."""
        named = self.agent.spec.origin
        origin = {k: v for k, v in named.items() if k in ("algo", "model", "features")}
        in_use = {"loss_fn": self.agent.loss_fn, "exploration": rule, "reward_bonus": self.bonus}
        origin |= {k: named[k] for k, x in in_use.items() if refers_to(named.get(k), x)}
        if update_count(self.agent.optimizer):
            origin.pop("algo", None)  # That was the preset of an earlier run.
        keys = list(logged_info_keys(self.config))
        optional: Document = {"eval_epsilon": self.config.eval_epsilon, "info_keys": keys}
        optional["dataset"] = self.episodes and self.episodes.file
        return origin | {name: value for name, value in optional.items() if value}


class ReplayBuilder(Builder):
    """Learning from experience replay, and with demonstrations if there is a dataset."""

    def _make_sampler(self, env: AnyEnv | None, masked: bool, n_envs: int) -> Sampler:
        if self.episodes and self.config.batch_size < 2:
            raise InputError("With demonstrations, `batch_size` must be at least 2.")
        if self.config.overlap and env is not None and game_envs_in(env):
            reason = "self-play clones its opponents from the agent, which must not be mid-update."
            raise conflict(reason, overlap=True)
        return self._new_sampler(env, masked, self.config.buffer_size)

    def _make_learner(self, sampler: Sampler, step: Variable, source: Collector | None) -> Learner:
        arguments = self.agent, sampler, self.config, step, self.length, self.hindsight, self.bonus
        if self.episodes:
            return DemonstrationLearner(self._load_dataset(sampler.storage.schema), *arguments)
        return ReplayLearner(*arguments)

    @property
    def _warm_up(self) -> int:
        return 0 if self.episodes else self.config.learning_starts


class RolloutBuilder(Builder):
    """PQN, whose storage holds one rollout."""

    def _make_sampler(self, env: AnyEnv | None, masked: bool, n_envs: int) -> Sampler:
        return self._new_sampler(env, masked, self.config.train_freq + n_envs)

    def _make_learner(self, sampler: Sampler, step: Variable, source: Collector | None) -> Learner:
        return RolloutLearner(self.agent, sampler, self.config, cast(Collector, source), self.bonus)


class OfflineBuilder(Builder):
    """Offline RL. There is no collector, and each step of the run is one update."""

    def _make_collector(self, env: AnyEnv | None, recorded: bool) -> None:
        return None

    def _make_sampler(self, env: AnyEnv | None, masked: bool, n_envs: int) -> Sampler:
        self.policy = PolicySpec(self.policy.branching)  # No policy acts, so it adds no columns.
        return self._load_dataset(self._schema(masked))

    def _make_learner(self, sampler: Sampler, step: Variable, source: Collector | None) -> Learner:
        every_step = replace(self.config, learning_starts=0, train_freq=1, gradient_steps=1)
        every_step = replace(every_step, cut_traces=False)  # A dataset marks no exploration.
        return ReplayLearner(
            self.agent, sampler, every_step, step, self.length, self.hindsight, self.bonus
        )


def builder_for(
    agent: Agent, plan: Plan, episodes: EpisodeData | None, bonus: BonusFunction | None = None
) -> Builder:
    if plan.config.offline and not episodes:
        raise InputError("`offline` needs data to learn from. Pass it as `dataset`.")
    if plan.config.q_lambda is None:
        return (OfflineBuilder if plan.config.offline else ReplayBuilder)(
            agent, plan, episodes, bonus
        )
    if isinstance(agent, BaseActorCritic):
        reason = "PQN takes a maximum over listed actions, and these are continuous."
        raise conflict(reason, q_lambda=plan.config.q_lambda)
    if episodes:
        raise conflict(NO_DATASET_IN_PQN, q_lambda=plan.config.q_lambda)
    return RolloutBuilder(agent, plan, episodes, bonus)
