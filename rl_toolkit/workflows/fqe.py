"""Off-policy evaluation by fitted Q evaluation (FQE; Le, Voloshin and Yue, 2019).

Each state of the dataset gets a mask that allows only the agent's action. Q-learning on it then has
the target r + gamma Q(s', agent(s')), so the usual update fits the agent's own values. While the
data acts as the agent would, a target sums several of its rewards.
"""

from dataclasses import dataclass, replace

import numpy as np

from rl_toolkit.agents.action_selection import EXPLORED, forward, next_rnn_state
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.base import AgentSpec, BaseAgent, indexer_of
from rl_toolkit.agents.builder import build_agent
from rl_toolkit.agents.recurrent import is_recurrent, zero_rnn_state
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.datasets.episodes import EpisodeData, convert_to_spaces
from rl_toolkit.datasets.storage import mask_columns_of, storage_of
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.errors import InputError, expect_instance, format_number, logger
from rl_toolkit.evaluation.policies import with_spaces
from rl_toolkit.optim import AdamW
from rl_toolkit.program.ir import BOOL, FLOAT32, Array, Type
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.recipes.coverage import UNIT_FREE, coverage_of
from rl_toolkit.replay.samplers import UniformSampler
from rl_toolkit.replay.storage import Storage
from rl_toolkit.replay.writer import RewardScaling
from rl_toolkit.settings import as_seed, parse_number
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training.learners.replay import ReplayLearner
from rl_toolkit.training.loop import LoopHooks, training_loop
from rl_toolkit.training.schedules import ScheduleLength, start_lr_decay
from rl_toolkit.training.step_state import PolicySpec, StepCounter

UPDATES = 10_000
_FITS, _T_975 = 5, 2.776  # Student's t for one degree of freedom fewer than the fits.
_SYNCS = 500  # Target updates per fit. Each carries values at least one step further back.
_DEPARTING = 0.25  # The weight of a step with another action, whose value no target uses.
_NOTABLE = 0.05
_N_STEPS, _SEQUENCE_LENGTH, _BURN_IN = 8, 16, 16
_NEW_CRITIC = replace(UNIT_FREE, normalize_returns=True, dueling=True, double=False)


@dataclass(frozen=True)
class Estimate:
    """The result of off-policy evaluation with `estimate`.

    Attributes:
        mean: The estimated discounted return from the states where the dataset's episodes begin.
        ci: A 95% interval for the randomness of the data and the fit, which does not cover bias.
        gamma: The discount of the return.
        uncovered: The fraction of steps where the agent chooses an action that the data hardly has.
    """

    mean: float
    ci: tuple[float, float]
    gamma: float
    uncovered: float

    def __str__(self) -> str:
        low, high = map(format_number, self.ci)
        return (
            f"estimated discounted return {format_number(self.mean)} (95% interval {low} to "
            f"{high}) with gamma {self.gamma:g}, from the data alone"
        )


def estimate(
    agent: DQNAgent, data: Dataset | PathLike, seed: int = 0, *, updates: int = UPDATES
) -> Estimate:
    """Return an `Estimate` of the greedy policy's value from data alone (off-policy evaluation).

    This runs fitted Q evaluation (FQE) five times, each with randomly weighted steps, and leaves
    the agent unchanged. It warns if the agent chooses actions that the data does not cover.

    Args:
        agent: The agent whose policy is evaluated.
        data: A `Dataset`, or its file.
        seed: The seed of the fits.
        updates: The number of updates in each fit.
    """
    expect_instance("agent", agent, DQNAgent)
    updates = parse_number("updates", updates, int, 1)
    generator, episodes = np.random.default_rng(as_seed(seed)), episodes_of(data)
    agent = agent if agent.spec.spaces else with_spaces(agent, episodes.spaces)
    actions = indexer_of(agent)
    assert agent.spec.spaces
    episodes = convert_to_spaces(episodes, agent.spec.spaces, agent.spec.table_schema)
    if agent.spec.masked and episodes.masks is None:
        raise InputError("This agent was trained with action masks, but the data has none.")
    chosen = _choices(agent, episodes, masks_for(actions, episodes.masks))

    taken = actions.to_index(tensor(episodes.action)).numpy().reshape(len(episodes), -1)
    departs = np.asarray(~np.take_along_axis(chosen[episodes.before], taken, 1).all(1))
    policy = PolicySpec(agent.config.branching, {EXPLORED: Type((), BOOL)})
    columns = mask_columns_of(episodes, chosen) | {EXPLORED: departs}
    storage = storage_of(episodes, policy.schema(episodes.spaces, True), RewardScaling(), columns)
    starts = episodes.before[episodes.first_steps]
    means, values = [], []
    for _ in range(_FITS):
        critic = _critic(agent, int(generator.integers(2**63)))
        _fit(critic, storage, generator.exponential(np.where(departs, _DEPARTING, 1)), updates)
        q = q_values_of(critic, episodes, starts)
        each = (q * chosen[starts]).sum(1) / len(actions.branches)
        means.append(each.mean(dtype=float))
        values.append(np.average(each, weights=generator.exponential(size=len(each))))
    # A fit that has diverged widens the interval, but does not move the estimate.
    mean, half = float(np.median(means)), _T_975 * float(np.std(values, ddof=1))

    covered = coverage_of(episodes, agent.config)
    uncovered = float((covered.rare & chosen[covered.states]).any(1).mean())
    if uncovered > _NOTABLE:
        logger.warning(
            "In %.0f%% of the dataset's steps, the agent chooses an action that the data does not "
            "cover. Its value there is a guess, so the estimate may be far outside its interval.",
            100 * uncovered,
        )
    return Estimate(mean, (mean - half, mean + half), agent.config.gamma, uncovered)


def _choices(agent: DQNAgent, episodes: EpisodeData, legal: Array | None) -> Array:
    """Return a mask for each state that allows only the agent's action."""
    q = q_values_along(agent, episodes)
    best = indexer_of(agent, q.shape[1]).argmax(tensor(q), None if legal is None else tensor(legal))
    chosen = np.zeros(q.shape, bool)
    np.put_along_axis(chosen, best.numpy().reshape(len(q), -1), True, 1)
    return chosen


def _critic(agent: DQNAgent, seed: int) -> DQNAgent:
    """Return a clone of the agent if it can fit values of any scale, or else a new network."""
    config = agent.config
    free = config.normalize_returns and config.normalize_obs and config.head == "scalar"
    if free and agent.spec.network != "model":
        critic = agent.clone(seed)
        critic.config = replace(config, loss="mse", munchausen=False, double=False, conservative=0)
    else:
        kept = {x: getattr(config, x) for x in ("gamma", "branching", "image_layout", "threads")}
        recurrent = "gru" if is_recurrent(agent.model) else "none"
        config = replace(_NEW_CRITIC, recurrent=recurrent, **kept)  # type: ignore[arg-type]
        spec = AgentSpec(agent.spec.spaces, network="built-in")
        critic = build_agent(DQNAgent, spec, config, device=agent.device, seed=seed)
    # A slower fit blurs the states that the data seldom visits. In a faster one, or without decay,
    # the values of actions that were seldom taken feed on themselves.
    critic.optimizer, critic.loss_fn = AdamW(1e-3, weight_decay=0.03), None
    return critic


class _WeightedSampler(UniformSampler):
    """Samples uniformly, and gives each row a fixed weight in the loss."""

    def __init__(self, storage: Storage, seed: int, weights: Array) -> None:
        super().__init__(storage, RandomStream(seed))
        self._weights = Variable(weights, FLOAT32)

    def sample_rows(self, size: int, beta: Tensor | None) -> tuple[Tensor, Tensor]:
        rows, _ = super().sample_rows(size, beta)
        return rows, take_rows(self._weights, rows)


def _fit(critic: DQNAgent, storage: Storage, weights: Array, updates: int) -> None:
    sampler = _WeightedSampler(storage, int(critic.stream.numpy()[0] % 2**62), weights)
    config = TrainConfig(
        batch_size=16 if is_recurrent(critic.model) else 128,
        n_steps=_N_STEPS,
        cut_traces=True,
        sequence_length=_SEQUENCE_LENGTH,
        burn_in=_BURN_IN,
        learning_starts=0,
        train_freq=1,
        target_update_interval=max(1, updates // _SYNCS),
    )
    counter = StepCounter()
    learner = ReplayLearner(critic, sampler, config, counter.count, ScheduleLength(updates))
    start_lr_decay(critic.optimizer, 0.0, updates)
    loop = training_loop(counter, None, learner, LoopHooks([], [], [], None))
    counter.pause_at(updates)
    while not loop.run():
        pass


_BATCH = 256


def q_values_of(agent: BaseAgent, episodes: EpisodeData, states: Array) -> Array:
    """Return the Q-values of the given states, each treated as the start of an episode."""
    chunks = np.resize(states, (-(-len(states) // _BATCH), _BATCH))
    rnn_state = zero_rnn_state(agent.model, _BATCH)
    q = [call(_values, agent, episodes.parts(x), rnn_state, None)[0].numpy() for x in chunks]
    return np.concatenate(q)[: len(states)]


def q_values_along(agent: BaseAgent, episodes: EpisodeData) -> Array:
    """Return the Q-values of every state, given the earlier steps of its episode."""
    count, actions = len(episodes.episode_of_state), indexer_of(agent)
    if not is_recurrent(agent.model):
        return q_values_of(agent, episodes, np.arange(count))
    taken, q = np.zeros((count, *actions.shape), int), np.zeros((count, actions.n), np.float32)
    taken[episodes.before] = actions.to_index(tensor(episodes.action)).numpy()
    first_steps, n_envs = episodes.before[episodes.first_steps], min(_BATCH, len(episodes.lengths))
    by_length = np.argsort(episodes.lengths)
    for group in np.resize(by_length, (-(-len(by_length) // n_envs), n_envs)):
        rnn_state, lengths = zero_rnn_state(agent.model, n_envs), episodes.lengths[group]
        for time in range(lengths.max() + 1):
            states, valid = first_steps[group] + lengths.clip(max=time), time <= lengths
            values, rnn_state = call(
                _values, agent, episodes.parts(states), rnn_state, taken[states]
            )
            q[states[valid]] = values.numpy()[valid]
    return q


def _values(
    agent: BaseAgent, parts: list[Tensor], rnn_state: Tensor | None, taken: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    prediction, state = forward(agent, parts, rnn_state)
    q = agent.units.denormalize(prediction.q)
    return q, None if taken is None else next_rnn_state(agent, state, taken)
