"""PQN, which learns from each rollout in turn, without replay or a target network.

Gallici et al., "Simplifying deep temporal difference learning", 2025.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from rl_toolkit.agents.action_selection import forward, next_rnn_state
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import indexer_of, legal_actions
from rl_toolkit.agents.dqn_loss import discount_of
from rl_toolkit.agents.independent import player_batch
from rl_toolkit.agents.losses import greedy_policy, lambda_returns
from rl_toolkit.agents.update import UpdateTensors, to_device, update_from_replay
from rl_toolkit.autodiff.functions import maximum
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.routines import LoopStep, LoopSteps
from rl_toolkit.autodiff.tensor import Tensor, arange, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.envs.codecs.discrete import BranchedIndexer
from rl_toolkit.program.ir import FLOAT32, FLOAT64, INT64
from rl_toolkit.recipes.config import TrainConfig, check_together
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.players import with_own_returns
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.schema import PLAYER_REWARDS, RNN_STATE
from rl_toolkit.replay.storage import OLDEST, TOTAL
from rl_toolkit.replay.transforms import BonusFunction, add_bonus, next_in_return, transformed_batch
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Collector
from rl_toolkit.training.learners.base import (
    Learner,
    OnUpdate,
    UpdateCounters,
    scaling_of,
    sequences_for,
    trace_cutter,
)


class RolloutLearner(Learner):
    """Fits minibatches of one rollout to its Q(lambda) returns, then clears the storage.

    Resets make the size of a rollout vary, so its returns are padded to the storage's capacity.
    With a compiled collector, even the minibatch order is drawn without Python. Other runs shuffle
    in NumPy, which stored runs depend on.
    """

    def __init__(
        self,
        agent: Agent,
        sampler: Sampler,
        config: TrainConfig,
        collector: Collector,
        bonus: BonusFunction | None,
    ) -> None:
        size, step, n_envs = config.train_freq, collector.current.count, collector.current.n_envs
        super().__init__(agent, sampler, config, UpdateCounters(step, size, size))
        self._storage, self._shuffle_on_device = sampler.storage, collector.is_compiled
        self._longest, self._sequences = size // n_envs + 2, sequences_for(agent, config, 1)
        self.bonus = bonus
        self._epoch = size // config.batch_size, config.batch_size
        players = self._storage.schema.extra(PLAYER_REWARDS)
        shape = self._storage.capacity, *(players.shape if players else ())
        self._returns = Variable(np.zeros(shape), FLOAT32)
        # One row of positions in the rollout for each update of each epoch.
        updates = config.n_epochs * self._epoch[0]
        self._order = Variable(np.zeros((updates, config.batch_size)), INT64)

    def updates_in(self, steps: int) -> int:
        return steps // self.config.train_freq * len(self._order)

    def build_steps(self, on_update: OnUpdate) -> LoopSteps:
        shuffle: LoopStep = self._shuffle_in_numpy
        if self._shuffle_on_device:
            shuffle = PreparedCall(RolloutLearner._shuffle, self)
        due = PreparedCall(UpdateCounters.round_is_due, self.counters)
        owes = PreparedCall(UpdateCounters.owes_update, self.counters)
        return [
            If(due, [shuffle, PreparedCall(RolloutLearner._begin_round, self)]),
            While(owes, self._build_update(RolloutLearner._fit, on_update)),
        ]

    def _count(self) -> Tensor:
        return self._storage.cursors[TOTAL] - self._storage.cursors[OLDEST]

    def _rows(self, positions: Tensor) -> Tensor:
        return (self._storage.cursors[OLDEST] + positions) % self._storage.capacity

    def _shuffle_in_numpy(self) -> None:
        key, _ = self.sampler.stream.numpy()
        generator, count = np.random.default_rng([key, int(self.step)]), len(self._storage.stored)
        epochs = range(self.config.n_epochs)
        orders = [np.resize(generator.permutation(count), self._epoch) for _ in epochs]
        self._order.assign(np.concatenate(orders))

    def _shuffle(self) -> None:
        count, device, (updates, size) = self._count(), self.step.device, self._epoch
        keys = self.sampler.stream.uniform((self.config.n_epochs, self._storage.capacity))
        order = where(arange(self._storage.capacity, device) < count, keys, 1).argsort(1)
        wrapped = arange(updates * size, device) % maximum(count, 1)
        self._order.assign(take_rows(order.T, wrapped).T.reshape(self._order.shape))

    def _by_player(self, steps: Batch) -> Batch:
        return with_own_returns(steps, self._storage, [1.0], scaling_of(self.config))

    def _begin_round(self) -> None:
        config, counters, storage, count = self.config, self.counters, self._storage, self._count()
        check_together(self.agent.config, config)  # The agent's config may have been replaced.
        positions = arange(storage.capacity, self.step.device)
        rows = self._rows(where(positions < count, positions, 0))  # Unused rows hold anything.
        steps = call(transformed_batch, self.sampler, rows, [])
        steps = self._by_player(add_bonus(self.bonus, steps, storage, [1.0]))
        following = next_in_return(storage, rows, trace_cutter(config))
        value_next = call(_max_next_q, self.agent, to_device(steps, self.agent))
        returns = lambda_returns(
            reward=steps.reward.astype(FLOAT64),
            discount=self.agent.config.gamma * (~steps.terminated).astype(FLOAT64),
            value_next=value_next.to(self.step.device),
            following=where(following < 0, -1, (following - rows[0]) % storage.capacity),
            q_lambda=config.q_lambda or 0.0,
            longest=self._longest,
        )
        self._returns.assign(returns)
        counters.next_round.assign(counters.next_multiple(config.train_freq))
        counters.owed.assign(where(count > 0, len(self._order), 0))

    def _fit(self, with_policy: bool) -> UpdateTensors:
        positions = take_rows(self._order, len(self._order) - self.counters.owed)
        transforms = [self._sequences] if self._sequences else []
        if self._sequences:
            positions = positions[: math.ceil(len(positions) / self._sequences.length)]
        steps = call(transformed_batch, self.sampler, self._rows(positions), transforms)
        positions = (steps.index - self._storage.cursors[OLDEST]) % self._storage.capacity
        # With no `next_obs`, the returns are the whole target.
        returns = take_rows(self._returns, positions)
        batch = replace(self._by_player(steps), reward=returns, next_obs=None)
        result = update_from_replay(self.agent, batch, self.agent, self.metrics, with_policy)
        self.counters.count_update()
        self._storage.clear_if(self.counters.owed == 0)
        return result

    def state_dict(self) -> Document:
        rollout = [self._returns.numpy(), self._order.numpy()] if self.counters.owed else None
        return super().state_dict() | {"rollout": rollout}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if rollout := state.get("rollout"):
            self._returns.assign(rollout[0])
            self._order.assign(rollout[1])


def _max_next_q(agent: Agent, steps: Batch) -> Tensor:
    """Return the largest legal Q(s', a) for each transition, in the shape of its reward.

    The stored recurrent states are still exact, since no update has happened during the rollout.
    """
    space, actions = agent.spec.observations, indexer_of(agent)
    assert space
    rnn_state = (steps.extras or {}).get(RNN_STATE)
    if rnn_state is not None:
        _, state = forward(agent, space.split(steps.obs), rnn_state)
        rnn_state = next_rnn_state(agent, state, actions.encode(steps.action))
    q = forward(agent, space.split(steps.next_obs), rnn_state)[0].q
    mask = legal_actions(agent, steps.next_obs, steps.next_mask, len(q))
    by_branch = actions.split_branches(q, mask)
    if steps.reward.ndim == 2:  # Each player has its own value.
        best = (greedy_policy(*by_branch) * by_branch[0]).sum(1).reshape(steps.reward.shape)
        steps = player_batch(steps, cast(BranchedIndexer, actions))
    else:
        best = (actions.merge_branches(greedy_policy(*by_branch)) * q).sum(1)
    agent.units.observe_rewards(steps.reward, discount_of(agent, steps))
    return agent.units.bound(agent.units.denormalize_target(best))
