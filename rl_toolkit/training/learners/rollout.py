"""Parallelised Q-learning: learns from each rollout in turn, with no replay and no target."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rl_toolkit.agents.action_selection import forward, next_rnn_state
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.base import indexer_of
from rl_toolkit.agents.losses import greedy_policy
from rl_toolkit.agents.update import UpdateTensors, lambda_returns
from rl_toolkit.autodiff.functions import maximum
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.routines import LoopStep, LoopSteps
from rl_toolkit.autodiff.tensor import Tensor, arange, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.program.ir import FLOAT32, FLOAT64, INT64
from rl_toolkit.recipes.config import TrainConfig, check_together
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.storage import OLDEST, TOTAL
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.learners.base import Counters, Learner, OnUpdate


class RolloutLearner(Learner):
    """The table holds one rollout, and is emptied after each.

    Resets make rollouts uneven, so what is worked out for one is padded to the table's size.
    """

    def __init__(
        self,
        agent: DQNAgent,
        sampler: Sampler,
        config: TrainConfig,
        step: Variable,
        *,
        n_envs: int,
        stays_compiled: bool,
    ) -> None:
        """With `stays_compiled`, even the order of the minibatches is drawn without Python."""
        size = config.train_freq
        super().__init__(agent, sampler, config, step, first_round=size, first_sync=size)
        self._table, self._stays_compiled = sampler.table, stays_compiled
        self._longest = size // n_envs + 2
        self._epoch = size // config.batch_size, config.batch_size
        self._returns = Variable(np.zeros(self._table.capacity), FLOAT32)
        self._order = Variable(
            np.zeros((config.n_epochs * self._epoch[0], config.batch_size)), INT64
        )
        """For each update of every epoch, positions in the rollout."""

    def updates_in(self, steps: int) -> int:
        return steps // self.config.train_freq * len(self._order)

    def build_update_steps(self, on_update: OnUpdate) -> LoopSteps:
        shuffle: LoopStep = self._shuffle_in_numpy
        if self._stays_compiled:
            shuffle = PreparedCall(RolloutLearner._shuffle, self)
        due = PreparedCall(Counters.round_is_due, self.counters)
        owes = PreparedCall(Counters.owes_update, self.counters)
        return [
            If(due, [shuffle, PreparedCall(RolloutLearner._begin_round, self)]),
            While(owes, self._build_update(RolloutLearner._fit, on_update)),
        ]

    def _count(self) -> Tensor:
        return self._table.cursors[TOTAL] - self._table.cursors[OLDEST]

    def _rows(self, positions: Tensor) -> Tensor:
        return (self._table.cursors[OLDEST] + positions) % self._table.capacity

    def _shuffle_in_numpy(self) -> None:
        key, _ = self.sampler.stream.numpy()
        generator, count = np.random.default_rng([key, int(self.step)]), len(self._table.held)
        epochs = range(self.config.n_epochs)
        orders = [np.resize(generator.permutation(count), self._epoch) for _ in epochs]
        self._order.assign(np.concatenate(orders))

    def _shuffle(self) -> None:
        count, device, (updates, size) = self._count(), self.step.device, self._epoch
        keys = self.sampler.stream.uniform((self.config.n_epochs, self._table.capacity))
        order = where(arange(self._table.capacity, device) < count, keys, 1).argsort(1)
        wrapped = arange(updates * size, device) % maximum(count, 1)
        self._order.assign(take_rows(order.T, wrapped).T.reshape(self._order.shape))

    def _begin_round(self) -> None:
        config, counters, table, count = self.config, self.counters, self._table, self._count()
        check_together(self.agent.config, config)  # The agent's may have been replaced.
        positions = arange(table.capacity, self.step.device)
        rows = self._rows(where(positions < count, positions, 0))  # Others may hold anything.
        steps, memory = call(_read, self.sampler, rows)
        moved = self._for_agent((steps, memory))
        following = table.following(rows)
        returns = lambda_returns(
            reward=steps.reward.astype(FLOAT64),
            discount=self.agent.config.gamma * (~steps.terminated).astype(FLOAT64),
            value_next=call(_max_next_q, self.agent, *moved).to(self.step.device),
            following=where(following < 0, -1, (following - rows[0]) % table.capacity),
            q_lambda=config.q_lambda or 0.0,
            longest=self._longest,
        )
        self._returns.assign(returns)
        counters.next_round.assign(counters.next_multiple(config.train_freq))
        counters.owed.assign(where(count > 0, len(self._order), 0))

    def _fit(self) -> UpdateTensors:
        positions = take_rows(self._order, len(self._order) - self.counters.owed)
        if sequencing := self.sampler.sequencing:
            positions = positions[: math.ceil(len(positions) / sequencing.length)]
        steps = call(type(self.sampler).read, self.sampler, self._rows(positions), [1.0])
        positions = (steps.index - self._table.cursors[OLDEST]) % self._table.capacity
        # With no `next_obs`, the returns are the whole target.
        batch = replace(steps, reward=take_rows(self._returns, positions), next_obs=None)
        summary = self._update(batch, self.agent)
        self._table.clear(self.counters.owed == 0)
        return summary

    def state_dict(self) -> Document:
        rollout = [self._returns.numpy(), self._order.numpy()] if self.counters.owed else None
        return super().state_dict() | {"rollout": rollout}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if rollout := state.get("rollout"):
            self._returns.assign(rollout[0])
            self._order.assign(rollout[1])


def _read(sampler: Sampler, rows: Tensor) -> tuple[Batch, Tensor | None]:
    table = sampler.table
    return table.gather(rows, [1.0]), table.read("memory", rows) if table.form.memory else None


def _max_next_q(agent: DQNAgent, steps: Batch, rnn_state: Tensor | None) -> Tensor:
    """Return the largest legal Q(s', a) for each transition, shape (batch,).

    The stored recurrent states are still exact, since no update has happened during the rollout.
    """
    space, actions = agent.spec.observations, indexer_of(agent)
    assert space
    if rnn_state is not None:
        _, state = forward(agent, space.split(steps.obs), rnn_state)
        rnn_state = next_rnn_state(agent, state, actions.to_index(steps.action))
    q = forward(agent, space.split(steps.next_obs), rnn_state)[0].q
    weights = actions.merge_branches(greedy_policy(*actions.split_branches(q, steps.next_mask)))
    return agent.units.denormalize_target((weights * q).sum(1))
