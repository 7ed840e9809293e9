"""Learners turn stored steps into updates: from replay with a target, or from rollouts without."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_toolkit.agents import learning, policy
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.losses import greedy_policy
from rl_toolkit.autodiff.functions import stack
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.jit import Jit
from rl_toolkit.autodiff.prepared import Prepared, call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices import CPU
from rl_toolkit.program.ir import FLOAT32, FLOAT64, Array
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.buffer import ReplayBuffer
from rl_toolkit.replay.table import Table
from rl_toolkit.runs.config import TrainConfig


def _learn(agent: DQNAgent, batch: Batch, target: DQNAgent, totals: Variable) -> tuple[Tensor, ...]:
    """One update, whose figures are summed in `totals`, so that logging costs Python nothing."""
    loss, norm, grads = learning.update(agent, batch, target)
    figures = [loss.value.reshape(()), loss.q.mean(), norm]
    for parameter in agent.model.parameters()[: len(totals) - 4]:
        figures.append((grads[parameter] ** 2).sum().sqrt() if parameter in grads else norm * 0)
    totals.assign(totals + stack([1.0, *figures]))
    return learning.summary(loss, norm)


def _sample_and_learn(
    agent: DQNAgent, table: Table, size: int, target: DQNAgent, totals: Variable
) -> tuple[Tensor, ...]:
    batch = table.draw(size)
    results = _learn(agent, batch, target, totals)
    if table.tree:
        table.tree.update(batch.index, results[3])
    return results


class Learner(ABC):
    target: DQNAgent | None = None

    def __init__(self, agent: DQNAgent, replay: ReplayBuffer, config: TrainConfig) -> None:
        self.agent, self.replay, self.config = agent, replay, config
        self.horizon = 1
        self.updates = 0
        self.next_round = self.next_sync = self.due = config.train_freq
        self.on_update: Callable[[learning.UpdateResult], None] | None = None
        layers = [f"grad_norm/{path}" for path, _ in agent.model.named_parameters()]
        self._names = ["loss", "q", "grad_norm", *(layers if config.log_layer_norms else [])]
        self.totals = Variable(np.zeros(1 + len(self._names)), FLOAT64, agent.device)

    @abstractmethod
    def learn(self, step: int) -> None:
        """Do all that is due at `step`, and set `due` to the next step that needs it."""

    @abstractmethod
    def updates_in(self, steps: int) -> int: ...

    def follow_agent(self) -> None:
        """The agent may have been moved to another device."""
        self.totals._move(self.agent.device)
        if self.target and self.target.device != self.agent.device:
            self.target.to(self.agent.device)

    def averages(self) -> dict[str, float]:
        """The means over the updates since the last call."""
        count, *sums = self.totals.tolist()
        self.totals.assign(np.zeros(len(self.totals)))
        return {name: total / count for name, total in zip(self._names, sums, strict=True) if count}

    def _count(self, results: Any) -> None:
        self.updates += 1
        if self.on_update:
            self.on_update(learning.as_result(results))

    def state(self) -> dict[str, Any]:
        counters = {
            name: getattr(self, name) for name in ("updates", "next_round", "next_sync", "due")
        }
        return {
            "counters": counters,
            "totals": self.totals.numpy(),
            "target": self.target and self.target.state_dict(),
        }

    def load(self, state: dict[str, Any]) -> None:
        for name in ("updates", "next_round", "next_sync", "due"):
            setattr(self, name, int(state["counters"][name]))
        self.totals.assign(state["totals"])
        if self.target:
            self.target.load_state_dict(state["target"])


class ReplayLearner(Learner):
    target: DQNAgent

    def __init__(self, agent: DQNAgent, replay: ReplayBuffer, config: TrainConfig) -> None:
        super().__init__(agent, replay, config)
        self.target = agent.clone()
        self.next_round = (config.learning_starts // config.train_freq + 1) * config.train_freq
        self.next_sync = config.target_update_interval
        self.due = min(self.next_round, self.next_sync)
        self._per_round = config.train_freq if config.gradient_steps < 0 else config.gradient_steps
        self._step = Prepared(
            _sample_and_learn, agent, replay._table, config.batch_size, self.target, self.totals
        )
        tau = None if config.tau == 1 else np.array(config.tau, np.float32)
        self._sync = Prepared(learning.blend, self.target, agent, tau)

    def updates_in(self, steps: int) -> int:
        return (steps - self.config.learning_starts) // self.config.train_freq * self._per_round

    def learn(self, step: int) -> None:
        config, beta = self.config, 1.0
        if self.next_sync <= step:
            self._sync.run()
            interval = config.target_update_interval
            self.next_sync = (step // interval + 1) * interval
        while self.next_round <= step:
            if config.prioritized:
                beta = 1 - (1 - config.priority_beta) * max(0, 1 - step / self.horizon)
            self.next_round += config.train_freq
            self.replay._publish(beta)
            for _ in range(self._per_round):
                if self.agent.device is CPU:  # Sampling and learning are then one compiled call.
                    self._count(self._step.run())
                else:
                    self._update_in_steps(beta)
        self.due = self.next_round if self.next_round < self.next_sync else self.next_sync

    def _update_in_steps(self, beta: float) -> None:
        batch = self.replay.sample(self.config.batch_size, beta=beta)
        results = call(_learn, self.agent, batch, self.target, self.totals)
        if self.config.prioritized:
            self.replay.update_priorities(batch.index, results[3].numpy())
        self._count(results)


def _best_values(agent: DQNAgent, next_obs: Any, mask: Tensor | None) -> Tensor:
    assert agent.spec.observations
    q = policy.q_values(agent, agent.spec.observations.split(next_obs))
    return (greedy_policy(q, mask) * q).sum(1)


def _fit(agent: DQNAgent, rows: Tensor, rollout: Any, totals: Variable) -> tuple[Tensor, ...]:
    obs, action, returns = map_leaves(lambda x: take_rows(x, rows), rollout)
    return _learn(agent, Batch(obs, action, returns, None, rows < 0), agent, totals)


_gather = Jit(Table.gather)


class RolloutLearner(Learner):
    """Parallelised Q-learning. The buffer holds one rollout, and is emptied after each."""

    def updates_in(self, steps: int) -> int:
        config = self.config
        return (
            steps // config.train_freq * config.n_epochs * (config.train_freq // config.batch_size)
        )

    def learn(self, step: int) -> None:
        config, replay = self.config, self.replay
        if step < self.next_round:
            return
        self.next_round = self.due = (step // config.train_freq + 1) * config.train_freq
        if not (count := len(replay)):
            return
        # Padded to a fixed size, so that it compiles once although resets make rollouts uneven.
        rows = np.arange(replay._oldest, replay._oldest + replay.capacity) % replay.capacity
        batch = map_leaves(lambda x: getattr(x, "_data", x), _gather(replay._table, rows))
        following = replay._next[rows[:count]]
        returns = np.zeros(replay.capacity, FLOAT32)
        returns[:count] = learning.lambda_returns(
            reward=batch.reward[:count],
            discount=self.agent.config.gamma * ~batch.terminated[:count],
            value_next=call(
                _best_values, self.agent, self._padded(batch.next_obs, count), batch.next_mask
            ).numpy()[:count],
            following=np.where(following < 0, -1, (following - replay._oldest) % replay.capacity),
            q_lambda=config.q_lambda or 0.0,
        )
        replay._oldest = replay._total
        rollout: Any = batch.obs, batch.action, returns
        generator = np.random.default_rng([replay._stream.numpy()[0], step])
        shape = config.train_freq // config.batch_size, config.batch_size
        order = np.concatenate(
            [np.resize(generator.permutation(count), shape) for _ in range(config.n_epochs)]
        )
        fit = Prepared(_fit, self.agent, order[0], rollout, self.totals)
        for chosen in order:
            self._count(fit.run([chosen]))

    @staticmethod
    def _padded(obs: Any, count: int) -> Any:
        """Unused rows may hold anything, so they repeat the first."""

        def fill(part: Array) -> Array:
            part[count:] = part[0]
            return part

        return map_leaves(fill, obs)
