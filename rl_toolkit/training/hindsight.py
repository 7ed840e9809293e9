"""What an agent makes of the states in a log."""

import numpy as np

from rl_toolkit.agents import policy
from rl_toolkit.agents.memory import blank_memory, is_recurrent
from rl_toolkit.agents.parts import AgentParts, actions_for
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.data.log import Log
from rl_toolkit.program.ir import Array

_LANES = 256


def values_in(agent: AgentParts, log: Log, states: Array) -> Array:
    """The Q-values of some states, each as if it began an episode."""
    chunks = np.resize(states, (-(-len(states) // _LANES), _LANES))
    memory = blank_memory(agent.model, _LANES)
    q = [call(_values, agent, log.parts(x), memory, None)[0].numpy() for x in chunks]
    return np.concatenate(q)[: len(states)]


def values_along(agent: AgentParts, log: Log) -> Array:
    """Those of every state, after all that the log shows of its episode."""
    count, actions = len(log.episode_of_state), actions_for(agent)
    if not is_recurrent(agent.model):
        return values_in(agent, log, np.arange(count))
    assert actions
    taken, q = np.zeros((count, *actions.shape), int), np.zeros((count, actions.n), np.float32)
    taken[log.before] = actions.numbers_of(log.action)
    firsts, lanes = log.before[log.firsts], min(_LANES, len(log.lengths))
    by_length = np.argsort(log.lengths)
    for episodes in np.resize(by_length, (-(-len(by_length) // lanes), lanes)):
        memory, lengths = blank_memory(agent.model, lanes), log.lengths[episodes]
        for time in range(lengths.max() + 1):
            states, real = firsts[episodes] + lengths.clip(max=time), time <= lengths
            values, memory = call(_values, agent, log.parts(states), memory, taken[states])
            q[states[real]] = values.numpy()[real]
    return q


def _values(
    agent: AgentParts, parts: list[Tensor], memory: Tensor | None, taken: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    prediction, state = policy.think(agent, parts, memory)
    q = agent.units.to_environment(prediction.q)
    return q, None if taken is None else policy.remember(agent, state, taken)
