"""The units of rewards do not matter, and results are in the environment's."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same_state, random_batch

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig

VARIANTS = [
    {},
    {"loss": "mse", "dueling": True},
    {"head": "categorical"},
    {"head": "quantile", "n_quantiles": 5},
    {"head": "implicit", "n_quantiles": 4, "n_cosines": 4},
    {"munchausen": True},
]


def agent_with(**settings):
    config = DQNConfig(net_arch=(16,), normalize_returns=True, learning_rate=1e-2, **settings)
    return DQNAgent.for_env("CartPole-v1", config, seed=0)


def learn(agent, batches):
    target = agent.clone()
    for i, batch in enumerate(batches):
        result = agent.update(batch, target)
        if i % 5 == 4:
            target.sync(agent)
    return result


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_rewards_in_other_units_give_the_same_weights_even_if_they_come_late(settings):
    def trained(factor):
        batches = [random_batch(i) for i in range(30)]
        paid = [replace(x, reward=x.reward * factor * (i >= 12)) for i, x in enumerate(batches)]
        return (agent := agent_with(**settings)), learn(agent, paid)

    (plain, first), obs = trained(1), random_batch().obs
    for factor in 2.0**-14, 2.0**20:  # Powers of two change no rounding.
        agent, result = trained(factor)
        assert_same_state(agent.model, plain.model)
        np.testing.assert_array_equal(agent.q_values(obs), factor * plain.q_values(obs))
        np.testing.assert_array_equal(result.td_error, factor * first.td_error)
        np.testing.assert_array_equal(result.priority, first.priority)


@pytest.mark.parametrize("settings", VARIANTS[:-1], ids=str)
def test_values_follow_rewards_that_grow_and_are_in_their_units(settings):
    agent, batch = agent_with(**settings), replace(random_batch(), terminated=np.ones(16, bool))
    for size in 1e-3, 1e4:
        learn(agent, [replace(batch, reward=size * (5 + batch.action))] * 3000)
        q = agent.q_values(batch.obs)[np.arange(16), batch.action]
        np.testing.assert_allclose(q, size * (5 + batch.action), rtol=0.03)
    if agent.config.head != "scalar":
        returns, probabilities = agent.distribution(batch.obs)
        means = (returns * probabilities).sum(-1)
        np.testing.assert_allclose(means, agent.q_values(batch.obs), rtol=1e-4)


def test_the_units_are_saved_cloned_and_synced_but_not_moved_by_a_look_at_the_loss():
    agent, batch = agent_with(), replace(random_batch(), reward=np.full(16, 1e5))
    learn(agent, [batch] * 10)
    before, synced = agent.clone(), agent_with()
    agent.loss(batch, before)
    agent.save("agent.safetensors")
    synced.sync(agent)
    assert before.q_values(batch.obs).min() > 1e4
    for other in agent, rl.load("agent.safetensors"), synced:
        np.testing.assert_array_equal(other.q_values(batch.obs), before.q_values(batch.obs))
    with pytest.raises(rl.InputError, match="`normalize_returns` cannot change"):
        agent.config = replace(agent.config, normalize_returns=False)


@pytest.mark.parametrize(
    ("given", "ends"),
    [({"v_min": -10, "v_max": 10}, (-10, 10)), ({"v_max": 500}, (-10, 500))],
)
def test_a_range_that_is_given_is_in_the_environments_units(given, ends):
    agent = agent_with(head="categorical", **given)
    learn(agent, [replace(random_batch(), reward=np.full(16, 1e4))] * 10)
    atoms = agent.distribution(np.zeros(4))[0][0]
    assert (atoms[0], atoms[-1]) == pytest.approx(ends)


def test_only_normalized_returns_go_without_a_range():
    floating = DQNConfig(normalize_returns=True)
    assert (floating.v_min, floating.v_max) == (None, None)
    assert replace(floating, normalize_returns=False) == DQNConfig()
    assert type(DQNConfig().v_min) is float
