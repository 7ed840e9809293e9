"""Runs an agent over all the states of a dataset, a batch at a time."""

from collections.abc import Callable

import numpy as np

from rl_toolkit.agents.action_selection import Exploration, select_actions
from rl_toolkit.agents.base import BaseAgent, codec_of
from rl_toolkit.agents.recurrent import is_recurrent, zero_rnn_state
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.envs.codecs.base import encoded_actions
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array

_BATCH = 256
# Maps states, their recurrent state and the data's encoded actions there to a result for each
# state, and to the next recurrent state.
Step = Callable[[Array, Raw, Raw], tuple[Tensor, Tensor | None]]


def require_masks_in(episodes: EpisodeData, agent: BaseAgent) -> None:
    if agent.spec.masked and episodes.masks is None:
        raise InputError("This agent was trained with action masks, but the data has none.")


def rnn_state_after(
    agent: BaseAgent, obs: list[Tensor], mask: Tensor | None, rnn_state: Tensor, taken: Tensor
) -> Tensor | None:
    """Return the recurrent state after the actions that the data took, in tensor operations."""
    forced = Exploration(taken, taken == taken, np.ones(len(taken), bool))
    return select_actions(agent, obs, mask, rnn_state, forced).rnn_state


def in_batches(function: Callable[[Array], Array], states: Array) -> Array:
    """Apply `function` to batches of one size, so that it compiles once, and join its results."""
    batches = np.resize(states, (-(-len(states) // _BATCH), _BATCH))
    return np.concatenate(list(map(function, batches)))[: len(states)]


def along_episodes(step: Step, agent: BaseAgent, episodes: EpisodeData) -> Array:
    """Return the result of `step` for every state, given the earlier steps of its episode."""
    count, actions = len(episodes.episode_of_state), codec_of(agent)
    if not is_recurrent(agent.model):
        return in_batches(lambda x: np.array(step(x, None, None)[0].numpy()), np.arange(count))
    taken = np.zeros((count, *actions.shape), int)
    taken[episodes.before] = encoded_actions(actions, episodes.action)
    starts, n_envs = episodes.before[episodes.first_steps], min(_BATCH, len(episodes.lengths))
    by_length, visited, results = np.argsort(episodes.lengths), [], []
    for group in np.resize(by_length, (-(-len(by_length) // n_envs), n_envs)):
        rnn_state: Raw = zero_rnn_state(agent.model, n_envs)
        lengths = episodes.lengths[group]
        for time in range(lengths.max() + 1):
            states, valid = starts[group] + lengths.clip(max=time), time <= lengths
            result, rnn_state = step(states, rnn_state, taken[states])
            visited.append(states[valid])
            results.append(result.numpy()[valid])
    return np.asarray(np.concatenate(results)[np.unique(np.concatenate(visited), True)[1]])
