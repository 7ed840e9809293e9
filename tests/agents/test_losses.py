"""Targets and losses against values worked out by hand."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Fixed, Sampled

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig, losses
from rl_toolkit.agents.losses import lambda_returns


def target_of(next_q, online=(0, 0, 0), reward=1.0, terminated=False, config=None, **fields):
    config = DQNConfig(**{"gamma": 0.9, "double": False} | (config or {}))
    agent, target = (DQNAgent(Fixed(q), config=config) for q in (online, next_q))
    batch = rl.Batch([[0.0]], [0], [reward], [[0.0]], [terminated], **fields)
    result = agent.update(batch, target)
    assert np.isfinite(result.loss)
    return result.td_error[0] + online[0]


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(False, True, 19), (True, False, 1), (True, True, 1)]
)
def test_only_termination_stops_the_bootstrap(terminated, truncated, expected):
    replay = rl.ReplayBuffer(1)
    replay.add([0.0], 0, 1, [0.0], terminated, truncated)
    assert target_of([5, 20, 3], terminated=replay.sample(1).terminated[0]) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("terminated", "expected"), [(False, 3.5), (True, 1.5)])
def test_n_steps_cut_short_by_the_episode(terminated, expected):
    replay = rl.ReplayBuffer(9, seed=0, n_steps=3, gamma=0.5)
    replay.add([0.0], 0, 1, [1.0], False, False)
    replay.add([1.0], 0, 1, [2.0], terminated, not terminated)
    replay.add([2.0], 0, 50, [3.0], False, False)
    batch, config = replay.sample(32), DQNConfig(gamma=0.5)
    errors = DQNAgent(Fixed([0.0]), config=config).update(batch, DQNAgent(Fixed([8.0]))).td_error
    assert errors[batch.obs[:, 0] == 0][0] == pytest.approx(expected)


def test_masks_and_double_q_learning():
    assert target_of([1, 9, 3], next_mask=[[1, 0, 1]]) == pytest.approx(1 + 0.9 * 3)
    assert target_of([1, 9, 3], online=(2, 0, 1), config={"double": True}) == pytest.approx(1.9)
    assert target_of(
        [1, 9, 3], online=(0, 5, 1), config={"double": True}, next_mask=[[1, 0, 1]]
    ) == pytest.approx(3.7)


@pytest.mark.parametrize("head", ["scalar", "categorical", "quantile", "implicit"])
@pytest.mark.parametrize("munchausen", [False, True])
def test_dueling_with_masks_and_a_dead_end(head, munchausen):
    config = DQNConfig(
        head=head, dueling=True, munchausen=munchausen, munchausen_alpha=0, net_arch=(8,)
    )
    env = Sampled(spaces.Box(0, 1, (4,)), spaces.Discrete(5))
    agent, obs = DQNAgent.for_env(env, config, seed=0), np.ones((1, 4), "float32")
    q = agent.q_values(obs)[0]
    ranked = q.argsort()
    assert agent.act(obs[0], mask=q < q.max()) == ranked[-2]
    if not munchausen:  # A mask inside the advantages' mean would shift the value that is left.
        going_on = rl.Batch(obs, [0], [0.0], obs, [False], next_mask=[q < q.max()])
        error = agent.clone().update(going_on, agent).td_error
        assert head == "implicit" or error == pytest.approx(0.99 * q[ranked[-2]] - q[0], abs=1e-5)
    batch = rl.Batch(obs, [0], [2.0], obs, [False], next_mask=[[0] * 5])
    seen = []
    agent.loss_fn = lambda *arguments: seen.append(rl.agents.td_loss(*arguments)) or seen[0]
    assert agent.loss(batch, agent.clone()).backward().norm().isfinite()
    assert (seen[0].td_error + seen[0].q).item() == pytest.approx(2, abs=1e-5)


def test_munchausen():
    # With temperature 1, Q = (0, ln 3) has the policy (1/4, 3/4) and the soft value ln 4.
    config = {
        "munchausen": True,
        "munchausen_temperature": 1,
        "munchausen_clip": -2,
        "munchausen_alpha": 0.5,
    }
    expected = 1 + 0.5 * np.log(1 / 4) + 0.9 * np.log(4)
    assert target_of([0, np.log(3)], online=(0, 0), config=config) == pytest.approx(expected)
    clipped = losses.munchausen_bonus(
        rl.tensor([[0.0, 9.0]]), rl.tensor([0]), temperature=0.1, alpha=0.5, floor=-1
    )
    assert clipped.item() == -0.5


@pytest.mark.parametrize(
    ("reward", "expected"), [(0, [0, 1, 0]), (5, [0, 0, 1]), (-0.25, [0.25, 0.75, 0])]
)
def test_projection(reward, expected):
    returns = losses.bootstrap(
        reward_t=rl.tensor([reward * 1.0]),
        discount=rl.tensor([0.0]),
        returns_next=rl.tensor([[-1.0, 0, 1]]),
    )
    found = losses.project(
        returns=returns, probabilities=rl.tensor([[0.25, 0.25, 0.5]]), v_min=-1, v_max=1, n_atoms=3
    )
    assert found.tolist() == [expected]


def test_categorical_and_quantile_losses():
    kl = losses.categorical_loss(
        logits_t=rl.tensor([[0.0, 0, 0, 0]]), target=rl.tensor([[0.5, 0.5, 0, 0]])
    )
    assert kl.item() == pytest.approx(np.log(2))
    # Errors from quantile 0: 0.5 and 3. From quantile 1: -0.5 and 2.
    loss = losses.quantile_loss(
        quantiles_t=rl.tensor([[0.0, 1]]),
        fractions_t=rl.tensor([[0.25, 0.75]]),
        target=rl.tensor([[0.5, 3]]),
    )
    assert loss.item() == pytest.approx((0.25 * (0.125 + 2.5) + 0.25 * 0.125 + 0.75 * 1.5) / 2)


def test_lambda_returns():
    # Rows 0, 2 and 3 are one episode that terminates. Row 1 is another, which is cut off.
    found = lambda_returns(
        reward=rl.tensor([1.0, 1, 2, 4]),
        discount=rl.tensor([0.5, 0.5, 0.5, 0]),
        value_next=rl.tensor([8.0, 6, 2, 9]),
        following=rl.tensor([2, -1, 3, -1]),
        q_lambda=0.5,
        longest=3,
    )
    assert found.tolist() == [1 + 0.5 * (4 + 1.75), 4, 3.5, 4]
