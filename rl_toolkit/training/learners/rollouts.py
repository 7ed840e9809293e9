"""Parallelised Q-learning: learns from each rollout in turn, with no replay and no target."""

from typing import NamedTuple

import numpy as np

from rl_toolkit.agents import learning, policy
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.branches import branches_of
from rl_toolkit.agents.losses import greedy_policy
from rl_toolkit.agents.parts import actions_for
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import Prepared, as_arrays, call
from rl_toolkit.autodiff.tensor import Tensor, full
from rl_toolkit.autodiff.trees import leaves_of, map_leaves
from rl_toolkit.program.ir import FLOAT32, Array
from rl_toolkit.replay.batch import Batch, Column
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.runs.config import TrainConfig, check_together
from rl_toolkit.training.learners.base import Learner, OnUpdate, UpdateLog, logged_update


class _Rollout(NamedTuple):
    obs: Column
    action: Column
    returns: Column


def _read(sampler: Sampler, rows: Tensor) -> Batch:
    return sampler.table.gather(rows, discounts=[1.0])


def _best_values(agent: DQNAgent, next_obs: Column, mask: Tensor | None) -> Tensor:
    assert agent.spec.observations
    q = policy.predict(agent, agent.spec.observations.split(next_obs)).q
    branches = branches_of(actions_for(agent))
    weights = branches.together(greedy_policy(*branches.apart(q, mask)))
    return agent.units.to_bootstrap((weights * q).sum(1))


def _fit(agent: DQNAgent, rows: Tensor, rollout: _Rollout, log: UpdateLog) -> learning.Summary:
    obs, action, returns = map_leaves(lambda x: take_rows(x, rows), rollout)
    # With no `next_obs`, the returns are the whole target.
    batch = Batch(
        obs, action, returns, next_obs=None, terminated=full(rows.shape, False, bool, rows.device)
    )
    return logged_update(agent, batch, agent, log)


class RolloutLearner(Learner):
    """The table holds one rollout, and is emptied after each."""

    def __init__(self, agent: DQNAgent, sampler: Sampler, config: TrainConfig) -> None:
        super().__init__(agent, config, config.train_freq, config.train_freq)
        self._sampler, self._table = sampler, sampler.table
        self._fit: Prepared | None = None

    def updates_in(self, steps: int) -> int:
        config = self.config
        per_rollout = config.n_epochs * (config.train_freq // config.batch_size)
        return steps // config.train_freq * per_rollout

    def sync(self, step: int) -> None:
        """There is no target."""

    def learn(self, step: int, on_update: OnUpdate) -> None:
        if step < self.next_round:
            return
        config = self.config
        check_together(self.agent.config, config)  # The agent's may have been replaced.
        self.next_round = self.due = (step // config.train_freq + 1) * config.train_freq
        if not (count := len(self._table.held)):
            return
        rollout = self._rollout()
        self._table.clear()
        first, *later = self._minibatches(count, step)
        if self._fit is None:
            self._fit = Prepared(_fit, self.agent, first, rollout, self.log)
        # The rollout is staged once, and stays for the later minibatches.
        for values in [first, *leaves_of(rollout)], *([rows] for rows in later):
            figures = self._fit.run(values)
            self.updates += 1
            if on_update:
                on_update(learning.as_result(figures))

    def _rollout(self) -> _Rollout:
        """Padded to a fixed size, so that it compiles once although resets make rollouts uneven."""
        table, held = self._table, self._table.held
        count, rows = len(held), (held.start + np.arange(table.capacity)) % table.capacity
        batch = as_arrays(call(_read, self._sampler, rows))
        for part in leaves_of(batch.next_obs):
            part[count:] = part[0]  # Unused rows may hold anything.
        value_next = call(_best_values, self.agent, batch.next_obs, batch.next_mask).numpy()
        following = table.arrays["next"][rows[:count]]
        if "explored" in table.arrays:
            following[table.arrays["explored"][following]] = -1
        returns = np.zeros(table.capacity, FLOAT32)
        returns[:count] = learning.lambda_returns(
            reward=batch.reward[:count],
            discount=self.agent.config.gamma * ~batch.terminated[:count],
            value_next=value_next[:count],
            following=np.where(following < 0, -1, (following - held.start) % table.capacity),
            q_lambda=self.config.q_lambda or 0.0,
        )
        return _Rollout(batch.obs, batch.action, returns)

    def _minibatches(self, count: int, step: int) -> Array:
        """One row of positions in the rollout for each update of every epoch."""
        config, (key, _) = self.config, self._sampler.stream.numpy()
        generator = np.random.default_rng([key, step])
        shape = config.train_freq // config.batch_size, config.batch_size
        epochs = [np.resize(generator.permutation(count), shape) for _ in range(config.n_epochs)]
        return np.concatenate(epochs)
