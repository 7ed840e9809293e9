"""An actor-critic has the contract of a DQN agent."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from continuous_envs import MIXED, OwnModel, sampled
from gymnasium import spaces
from helpers import assert_same_state

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import ActorCriticAgent, DQNConfig, td_loss

BOX = spaces.Box(0, 4, (2,))


def agent_for(space=BOX, **settings):
    return ActorCriticAgent.for_env(sampled(space), DQNConfig(net_arch=(8,), **settings), seed=0)


def batch_for(agent):
    generator = np.random.default_rng(0)
    obs, next_obs = generator.normal(size=(2, 6, 3)).astype("f")
    action = agent.clone(1).act(obs, epsilon=1)
    return rl.Batch(obs, action, generator.normal(size=6), next_obs, np.arange(6) == 0)


def assert_close_state(first, second):
    for path, x in first.state_dict().items():
        np.testing.assert_allclose(x, second.state_dict()[path], atol=1e-5, err_msg=path)


@pytest.mark.parametrize("space", [BOX, MIXED], ids=["box", "mixed"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_entropy": True, "normalize_returns": True, "conservative": 1},
        {"head": "quantile", "n_quantiles": 3, "n_critics": 3, "pessimism": 0.5},
        {"head": "categorical", "n_atoms": 5, "n_critics": 1, "normalize_obs": True},
        {"embedding_size": 4, "saturation_penalty": 0.1},
    ],
    ids=str,
)
@pytest.mark.slow
def test_compiled_updates_equal_loss_and_apply(space, settings):
    agent = agent_for(space, **settings)
    by_hand, target, batch = agent.clone(), agent.clone(), batch_for(agent)
    for _ in range(3):
        loss = by_hand.loss(batch, target)
        by_hand.apply(loss.backward())
        assert agent.update(batch, target).loss == pytest.approx(loss.item(), rel=1e-4)
    assert_close_state(agent, by_hand)


def test_the_policy_learns_at_every_third_update():
    agent = agent_for(policy_delay=3)
    target, batch, moved = agent.clone(), batch_for(agent), []
    for _ in range(7):
        before = agent.act(batch.obs)
        agent.update(batch, target)
        moved.append(bool((agent.act(batch.obs) != before).any()))
    assert moved == [True, False, False] * 2 + [True]
    with pytest.raises(rl.TraceError, match="policy_delay"):
        rl.jit(lambda: agent.apply(agent.loss(batch, target).backward()))()


def test_q_values_are_the_critics_mean_for_an_action_in_its_own_units():
    agent, obs = agent_for(), np.float32([[1, 2, 3]])
    each = [x(rl.tensor(obs), rl.tensor([[-1.0, 0.5]])).item() for x in agent.model.critics]
    assert agent.q_values(obs[0], [0, 3]) == pytest.approx(np.mean(each), abs=1e-6)
    assert agent.q_values(obs, [[0, 3]]).shape == (1,)
    with pytest.raises(rl.InputError, match="one action for each"):
        agent.q_values(obs, [[0, 3], [0, 3]])


def test_copies_are_equal_and_independent():
    agent = agent_for(MIXED, max_entropy=True)
    batch = batch_for(agent)
    agent.update(batch, agent.clone())
    agent.save("agent")
    copies = agent.clone(), rl.load("agent"), pickle.loads(pickle.dumps(agent))
    before, target = agent.clone(), agent.clone()
    for twin in copies:
        twin.update(batch, target)
        assert_same_state(twin, copies[0])
    assert_same_state(agent, before)
    agent.sync(copies[0])
    np.testing.assert_equal(agent.act(batch.obs), copies[0].act(batch.obs))


def test_an_agent_without_spaces_acts_from_minus_one_to_one():
    agent = ActorCriticAgent(OwnModel((3,), 2), seed=0)
    action = agent.act(np.full(3, 100.0))
    assert action.shape == (2,) and 0.99 < abs(action).max() <= 1
    assert np.isfinite(agent.update(batch_for(agent), agent.clone()).loss)
    assert agent.q_values(np.zeros(3), action).shape == ()
    assert rl.evaluate(agent, sampled(BOX), 1).mean == 5


def test_a_loss_of_ones_own_trains_the_policy_too():
    agent = agent_for()
    own, target, batch = agent.clone(), agent.clone(), batch_for(agent)
    own.loss_fn = lambda *arguments: td_loss(*arguments).value
    for each in agent, own:
        each.update(batch, target)
    assert_close_state(agent.model, own.model)


def test_only_the_critics_train_the_features():
    def features(shape):
        return nn.Linear(shape[0], 4)

    agent = ActorCriticAgent.for_env(sampled(BOX), features=features, seed=0)
    cloning, batch = agent.clone(), batch_for(agent)
    cloning.config = replace(agent.config, conservative=9)
    agents = agent.clone(), cloning
    plain, other = (x.loss(batch, agent).backward().named(x.model) for x in agents)
    assert (plain["features.weight"] == other["features.weight"]).all()
    assert (plain["policy.1.weight"] != other["policy.1.weight"]).any()


@pytest.mark.parametrize(
    ("settings", "model", "cause"),
    [
        ({"recurrent": "gru"}, None, "recurrent actor-critic"),
        ({"munchausen": True}, None, "Munchausen"),
        ({"head": "implicit"}, None, "scalar, categorical or quantile"),
        ({}, nn.Linear(3, 2), "a `policy` module and a list of `critics`"),
        ({}, OwnModel((3,), 5), r"shape \(batch, 2\)"),
        ({"max_entropy": True}, OwnModel((3,), 2), "log_temperature"),
        ({"head": "quantile"}, OwnModel((3,), 2), r"shape \(2, 32\)"),
    ],
)
def test_what_cannot_work_is_refused(settings, model, cause):
    with pytest.raises(rl.InputError, match=cause):
        ActorCriticAgent.for_env(sampled(BOX), DQNConfig(**settings), model=model)


def test_an_observation_that_is_not_finite_gives_no_action():
    with pytest.raises(rl.DivergenceError):
        agent_for().act(np.full(3, np.nan, "f"))


def gradients_of(agent, batch, target):
    grads = agent.loss(batch, target).backward()
    return {path: grads[x].numpy() for path, x in agent.model.named_parameters()}


def test_the_embeddings_learn_only_to_predict_the_state_one_step_ahead():
    agent = agent_for(embedding_size=4)
    target, batch = ActorCriticAgent.for_env(sampled(BOX), agent.config, seed=1), batch_for(agent)
    one_step_obs = -batch.obs
    found = gradients_of(agent, replace(batch, extras={"one_step_obs": one_step_obs}), target)

    def unit(z):
        return z / abs(z).mean(1, keepdims=True)

    own, action = agent.model.embeddings, rl.tensor(batch.action / 2 - 1)
    predicted = own.state_action(rl.concatenate([unit(own.state(rl.tensor(batch.obs))), action], 1))
    following = unit(target.model.embeddings.state(rl.tensor(one_step_obs))).detach()
    expected = ((predicted - following) ** 2).mean().backward()
    for path, x in own.named_parameters():
        np.testing.assert_allclose(found[f"embeddings.{path}"], expected[x].numpy(), atol=1e-6)


def test_the_policy_follows_the_slope_of_q_through_the_embeddings():
    agent = agent_for(embedding_size=4, n_critics=1, activation="tanh")
    batch = batch_for(agent)
    action = agent.act(batch.obs)
    steps = 0.02 * np.eye(2, dtype="f")
    rises = [
        agent.q_values(batch.obs, action + x) - agent.q_values(batch.obs, action - x) for x in steps
    ]
    # An action is 2 + 2 tanh(output), so this is the derivative of -Q by the output's bias.
    expected = -(np.stack(rises, 1) / 0.04 * 2 * (1 - (action / 2 - 1) ** 2)).mean(0)
    found = gradients_of(agent, batch, agent.clone())["policy.1.bias"]
    np.testing.assert_allclose(found, expected, rtol=0.01)


@pytest.mark.parametrize("penalty", [0, 0.01])
def test_only_the_saturation_penalty_moves_a_saturated_policy(penalty):
    agent = agent_for(saturation_penalty=penalty)
    dict(agent.model.named_parameters())["policy.1.bias"].assign([50, -50])
    found = gradients_of(agent, batch_for(agent), agent.clone())["policy.1.bias"]
    assert np.sign(found).tolist() == ([1, -1] if penalty else [0, 0])
