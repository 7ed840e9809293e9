"""Repeated calls take a shorter way, with the same results and the same checks."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same_state, random_batch

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig


def pair(device="cpu"):
    agent = DQNAgent.for_env("CartPole-v1", DQNConfig(net_arch=(4,)), seed=0, device=device)
    return agent, agent.clone()


def test_a_loop_gives_what_first_calls_give(device):
    (agent, target), (fresh, fresh_target) = pair(device), pair(device)
    for i, (size, tau) in enumerate([(8, 0.1), (8, 0.3), (8, 1), (5, 1), (8, 0.3), (8, 0.3)]):
        batch, (fresh, fresh_target) = random_batch(i, size), (fresh.clone(), fresh_target.clone())
        np.testing.assert_equal(agent.update(batch, target), fresh.update(batch, fresh_target))
        target.sync(agent, tau)
        fresh_target.sync(fresh, tau)
        for epsilon in tau, tau, 0:
            assert agent.act(batch.obs[0], epsilon) == fresh.act(batch.obs[0].tolist(), epsilon)
    assert_same_state(agent, fresh)
    assert_same_state(target, fresh_target)


def test_later_batches_are_still_checked():
    (agent, target), batch = pair(), random_batch()
    for _ in range(2):
        agent.update(batch, target)
    with pytest.raises(rl.InputError, match="gamma"):
        agent.update(replace(batch, gamma=np.full(16, 0.5)), target)
    with pytest.raises(rl.InputError, match="shape"):
        agent.update(replace(batch, reward=batch.reward[:1]), target)


def test_inside_jit_they_are_traced():
    (agent, target), (twin, twins_target), batch = pair(), pair(), random_batch()
    for learner, other in (agent, target), (twin, twins_target):
        learner.update(batch, other)
        other.sync(learner, 0.5)
    blend = rl.jit(lambda: target.sync(agent, 0.5))
    for _ in range(2):
        blend()
        twins_target.sync(twin, 0.5)
    assert_same_state(target, twins_target)


def test_neither_agent_keeps_the_other_alive():
    (agent, target), batch = pair(), random_batch()
    for _ in range(2):
        agent.update(batch, target)
        agent.sync(target)
    watched = weakref.ref(target)
    del target
    assert watched() is None
