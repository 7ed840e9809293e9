"""`estimate`: fitted Q evaluation. Le, Voloshin and Yue, 2019.

Give each logged state a mask that allows only the agent's action. Q-learning on that log then has
the target r + gamma Q(s', agent(s')), so the usual update fits the agent's own values.
While the log acts as the agent would, a target takes in several of its rewards.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np

from rl_toolkit.agents import building
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.branches import branches_of
from rl_toolkit.agents.memory import is_recurrent
from rl_toolkit.agents.parts import actions_for
from rl_toolkit.agents.spec import Spec
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.routines import Routine
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.data import masks
from rl_toolkit.data.dataset import Dataset, log_of
from rl_toolkit.data.fitting import fitted_to
from rl_toolkit.data.log import Log
from rl_toolkit.data.replaying import table_of
from rl_toolkit.devices.control_flow import While
from rl_toolkit.errors import InputError, expect_instance, format_number
from rl_toolkit.optim import AdamW
from rl_toolkit.program.ir import FLOAT32, Array
from rl_toolkit.replay.samplers import Uniform
from rl_toolkit.replay.sequences import Sequencing
from rl_toolkit.replay.table import Table
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.runs.coverage import UNIT_FREE, coverage_of
from rl_toolkit.settings import as_seed, parse_number
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training import decay
from rl_toolkit.training.hindsight import values_along, values_in
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.plan import Horizon
from rl_toolkit.training.players import fitted
from rl_toolkit.training.present import Present
from rl_toolkit.training.sources.base import Needs
from rl_toolkit.training.sources.offline import OfflineSource

UPDATES = 10_000
_FITS, _T_975 = 5, 2.776  # Student's t for one degree of freedom fewer than the fits.
_SYNCS = 500  # In a fit. Each carries values at least one step further back.
_DEPARTING = 0.25  # The weight of a step with another action, whose value no target uses.
_NOTABLE = 0.05
_SEQUENCES = Sequencing(16, 16)
_NEW_CRITIC = replace(UNIT_FREE, normalize_returns=True, dueling=True, double=False)


@dataclass(frozen=True)
class Estimate:
    """The `mean` discounted return for `gamma`, from where the log's episodes begin.

    `ci` and `uncovered` say how far to trust it.
    """

    mean: float
    ci: tuple[float, float]
    """A 95% interval for the chance in the log and in the fitting, but not for any bias."""
    gamma: float
    uncovered: float
    """The share of logged steps where the agent chooses what the log hardly ever does there."""

    def __str__(self) -> str:
        low, high = map(format_number, self.ci)
        return (
            f"estimated discounted return {format_number(self.mean)} (95% interval {low} to {high}) with "
            f"gamma {self.gamma:g}, from the log alone"
        )


def estimate(
    agent: DQNAgent, data: Dataset | PathLike, seed: int = 0, *, updates: int = UPDATES
) -> Estimate:
    """Value the greedy policy of `agent` from `data` alone, a dataset or its file.

    Gives an `Estimate`, and leaves the agent as it was. It makes five fits of `updates` updates,
    each with the steps weighted at random by `seed`, and warns if the agent chooses actions that
    the log does not cover.
    """
    expect_instance("agent", agent, DQNAgent)
    updates, generator = (
        parse_number("updates", updates, int, 1),
        np.random.default_rng(as_seed(seed)),
    )
    log = log_of(data)
    agent = agent if agent.spec.spaces else fitted(agent, log.spaces)
    actions = actions_for(agent)
    assert agent.spec.spaces and actions
    log = fitted_to(log, agent.spec.spaces, agent.spec.legend)
    if agent.spec.masked and log.masks is None:
        raise InputError("This agent was trained with action masks, but the data has none.")
    legal = None if log.masks is None else masks.over(actions, log.masks)
    chosen = _choices(agent, log, legal)

    taken = actions.numbers_of(log.action).reshape(len(log), -1)
    departs = np.asarray(~np.take_along_axis(chosen[log.before], taken, 1).all(1))
    table, firsts = table_of(log, actions, chosen, explored=departs), log.before[log.firsts]
    means, values = [], []
    for _ in range(_FITS):
        critic = _critic(agent, int(generator.integers(2**63)))
        _fit(critic, table, generator.exponential(np.where(departs, _DEPARTING, 1)), updates)
        each = (values_in(critic, log, firsts) * chosen[firsts]).sum(1) / len(actions.branches)
        means.append(each.mean(dtype=float))
        values.append(np.average(each, weights=generator.exponential(size=len(each))))
    # A fit that has diverged widens the interval, but does not move the estimate.
    mean, half = float(np.median(means)), _T_975 * float(np.std(values, ddof=1))

    covered = coverage_of(log, agent.config)
    uncovered = float((covered.rare & chosen[covered.states]).any(1).mean())
    if uncovered > _NOTABLE:
        logging.getLogger("rl_toolkit").warning(
            "In %.0f%% of the logged steps, the agent chooses an action that the log does not "
            "cover. Its value there is a guess, so the estimate may be far outside its interval.",
            100 * uncovered,
        )
    return Estimate(mean, (mean - half, mean + half), agent.config.gamma, uncovered)


def _choices(agent: DQNAgent, log: Log, legal: Array | None) -> Array:
    """For each state, a mask that allows only the agent's action."""
    q = values_along(agent, log)
    best = branches_of(actions_for(agent)).best(tensor(q), None if legal is None else tensor(legal))
    chosen = np.zeros(q.shape, bool)
    np.put_along_axis(chosen, best.numpy().reshape(len(q), -1), True, 1)
    return chosen


def _critic(agent: DQNAgent, seed: int) -> DQNAgent:
    """A clone, if its network can hold values of any size and shape, and else a new one."""
    config = agent.config
    free = config.normalize_returns and config.normalize_obs and config.head == "scalar"
    if free and agent.spec.network != "model":
        critic = agent.clone(seed)
        critic.config = replace(config, loss="mse", munchausen=False, double=False, conservative=0)
    else:
        kept = {x: getattr(config, x) for x in ("gamma", "branching", "image_layout", "threads")}
        memory = "gru" if is_recurrent(agent.model) else "none"
        config = replace(_NEW_CRITIC, recurrent=memory, **kept)  # type: ignore[arg-type]
        spec = Spec(agent.spec.spaces, network="built-in")
        critic = building.build(DQNAgent, spec, config, device=agent.device, seed=seed)
    # A slower fit blurs the states that the log seldom visits. In a faster one, or without decay,
    # the values of actions that were seldom taken feed on themselves.
    critic.optimizer, critic.loss_fn = AdamW(1e-3, weight_decay=0.03), None
    return critic


class _Reweighted(Uniform):
    def __init__(
        self, table: Table, seed: int, sequencing: Sequencing | None, weights: Array
    ) -> None:
        super().__init__(table, RandomStream(seed), sequencing)
        self._weights = Variable(weights, FLOAT32)

    def _pick(self, size: int, beta: Tensor | None) -> tuple[Tensor, Tensor]:
        rows, _ = super()._pick(size, beta)
        return rows, take_rows(self._weights, rows)


def _fit(model: DQNAgent, table: Table, weights: Array, updates: int) -> None:
    assert model.spec.spaces
    sequencing = _SEQUENCES if is_recurrent(model.model) else None
    sampler = _Reweighted(table, int(model.stream.numpy()[0] % 2**62), sequencing, weights)
    source = OfflineSource(model.spec.spaces, False, Needs(model.config.branching))
    config = TrainConfig(
        batch_size=16 if sequencing else 128,
        n_steps=8,
        learning_starts=0,
        train_freq=1,
        target_update_interval=max(1, updates // _SYNCS),
    )
    learner = ReplayLearner(model, sampler, config, source.now.count, Horizon(updates))
    decay.start(model.optimizer, 0.0, updates)
    passes = [*source.stepping(), *learner.syncing(), *learner.learning(None)]
    routine = Routine([*passes[1:], While(PreparedCall(Present.is_running, source.now), passes)])
    source.now.pause_at(updates)
    while not routine.run():
        pass
