"""Permutation importance (Breiman, 2001): how much the choices suffer when an input is shuffled."""

from dataclasses import replace

import numpy as np

from rl_toolkit.agents.base import BaseActorCritic, BaseAgent, codec_of
from rl_toolkit.datasets.in_memory import Name
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.explanation.inputs import Input
from rl_toolkit.workflows.explanation.states import States, greedy_actions, values_of

_PASSES, _FEWEST_STATES = 200_000, 256  # The forward passes for all inputs, and for each.


def importance_of(agent: BaseAgent, states: States, inputs: list[Input]) -> dict[Name, float]:
    """Return each input's share of the damage that shuffling does, from the largest down."""
    random = np.random.default_rng(0)
    count = max(_PASSES // len(inputs), _FEWEST_STATES)
    states = states[random.permutation(len(states))[:count]]
    chosen, damage = greedy_actions(agent, states), {}
    for x in inputs:
        parts = list(states.parts)
        parts[x.leaf] = parts[x.leaf].copy()
        x.values(parts)[...] = np.roll(x.values(parts), 1, 0)  # The rows are in a random order.
        misled = greedy_actions(agent, replace(states, parts=parts))
        damage[x.name] = _damage(agent, states, chosen, misled)
    total = sum(damage.values()) or 1
    return {name: damage[name] / total for name in sorted(damage, key=lambda x: -damage[x])}


def _damage(agent: BaseAgent, states: States, chosen: Array, misled: Array) -> float:
    """Return the mean loss of Q-value, so that a change between equally good actions is none.

    A policy network need not maximise its critic, so there it is the squared change of the action.
    """
    if isinstance(agent, BaseActorCritic):
        actions = codec_of(agent)
        assert isinstance(actions, ContinuousCodec)
        change = chosen - misled
        change[:, actions.size :] = change[:, actions.size :] != 0
        return float((change**2).mean())
    q = values_of(agent, states, np.stack([chosen, misled], 1))
    return float((q[:, 0] - q[:, 1]).clip(min=0).mean())
