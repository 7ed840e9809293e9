"""FQE for discrete actions.

Each state of the dataset gets a mask that allows only the agent's action. Q-learning on it then has
the target r + gamma Q(s', agent(s')), so the usual update fits the agent's own values. While the
data acts as the agent would, a target sums several of its rewards.
"""

from dataclasses import replace

import numpy as np

from rl_toolkit.agents.action_selection import EXPLORED, forward, next_rnn_state
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import AgentSpec, BaseAgent, indexer_of
from rl_toolkit.agents.builder import build_agent
from rl_toolkit.agents.dqn import DQNAgent
from rl_toolkit.agents.recurrent import is_recurrent, zero_rnn_state
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.storage import mask_columns_of, storage_of
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.envs.codecs.base import encoded_actions
from rl_toolkit.program.ir import BOOL, Array, Type
from rl_toolkit.recipes.coverage import UNIT_FREE, coverage_of
from rl_toolkit.replay.writer import RewardScaling
from rl_toolkit.training.step_state import PolicySpec
from rl_toolkit.workflows.fqe.problem import Problem, in_batches

_DEPARTING = 0.25  # The weight of a step with another action, whose value no target uses.
_EPISODES_AT_ONCE = 256
_NEW_CRITIC = replace(UNIT_FREE, normalize_returns=True, dueling=True, double=False)


class DiscreteProblem(Problem):
    n_steps = 8

    def __init__(self, agent: Agent, episodes: EpisodeData) -> None:
        self._agent, self._episodes, actions = agent, episodes, indexer_of(agent)
        self._chosen = chosen = _choices(agent, episodes, masks_for(actions, episodes.masks))
        taken = encoded_actions(actions, episodes.action).reshape(len(episodes), -1)
        departs = np.asarray(~np.take_along_axis(chosen[episodes.before], taken, 1).all(1))
        policy = PolicySpec(agent.config.branching, {EXPLORED: Type((), BOOL)})
        columns = mask_columns_of(episodes, chosen) | {EXPLORED: departs}
        schema = policy.schema(episodes.spaces, True)
        self.storage = storage_of(episodes, schema, RewardScaling(), columns)
        self.weights = np.where(departs, _DEPARTING, 1)

    def new_critic(self, seed: int) -> Agent:
        """Return a clone of the agent if it can fit values of any scale, or else a new network."""
        agent, config = self._agent, self._agent.config
        free = config.normalize_returns and config.normalize_obs and config.head == "scalar"
        if free and agent.spec.network != "model":
            critic = agent.clone(seed)
            critic.config = replace(
                config, loss="mse", munchausen=False, double=False, conservative=0
            )
            critic.loss_fn = None
            return critic
        kept = {x: getattr(config, x) for x in ("gamma", "branching", "image_layout", "threads")}
        recurrent = "gru" if is_recurrent(agent.model) else "none"
        config = replace(_NEW_CRITIC, recurrent=recurrent, **kept)  # type: ignore[arg-type]
        spec = AgentSpec(agent.spec.spaces, network="built-in")
        return build_agent(DQNAgent, spec, config, device=agent.device, seed=seed)

    def values(self, critic: Agent, states: Array) -> Array:
        q = q_values_of(critic, self._episodes, states)
        return np.asarray((q * self._chosen[states]).sum(1) / len(indexer_of(critic).branches))

    def uncovered(self) -> float:
        covered = coverage_of(self._episodes, self._agent.config)
        return float((covered.rare & self._chosen[covered.states]).any(1).mean())


def _choices(agent: Agent, episodes: EpisodeData, legal: Array | None) -> Array:
    """Return a mask for each state that allows only the agent's action."""
    q = q_values_along(agent, episodes)
    best = indexer_of(agent, q.shape[1]).argmax(tensor(q), None if legal is None else tensor(legal))
    chosen = np.zeros(q.shape, bool)
    np.put_along_axis(chosen, best.numpy().reshape(len(q), -1), True, 1)
    return chosen


def q_values_of(agent: BaseAgent, episodes: EpisodeData, states: Array) -> Array:
    """Return the Q-values of the given states, each treated as the start of an episode."""

    def values(batch: Array) -> Array:
        rnn_state = zero_rnn_state(agent.model, len(batch))
        return np.asarray(call(_values, agent, episodes.parts(batch), rnn_state, None)[0].numpy())

    return in_batches(values, states)


def q_values_along(agent: BaseAgent, episodes: EpisodeData) -> Array:
    """Return the Q-values of every state, given the earlier steps of its episode."""
    count, actions = len(episodes.episode_of_state), indexer_of(agent)
    if not is_recurrent(agent.model):
        return q_values_of(agent, episodes, np.arange(count))
    taken, q = np.zeros((count, *actions.shape), int), np.zeros((count, actions.n), np.float32)
    taken[episodes.before] = encoded_actions(actions, episodes.action)
    first_steps, n_envs = (
        episodes.before[episodes.first_steps],
        min(_EPISODES_AT_ONCE, len(episodes.lengths)),
    )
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
