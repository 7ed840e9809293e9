"""A change to an agent applies whole or is refused, and looking at it changes nothing."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import Fixed, assert_same_state, random_batch

import rl_toolkit as rl
from rl_toolkit import nn, optim
from rl_toolkit.agents import DQNAgent, DQNConfig

OBS = random_batch().obs
STATEFUL = {"head": "implicit", "n_quantiles": 4, "noisy": True, "normalize_obs": True}


def pole(features=None, **settings):
    config = DQNConfig(**{"net_arch": (8, 8)} | settings)
    return DQNAgent.for_env("CartPole-v1", config, features=features, seed=0)


@pytest.mark.parametrize(
    ("start", "change"),
    [
        ({}, {"learning_rate": 0.1, "optimizer_eps": 0.01}),
        ({"optimizer": "adamw"}, {"weight_decay": 0.5}),
        ({}, {"weight_decay": 0.5}),
        ({}, {"gamma": 0.5, "double": False, "loss": "mse", "max_grad_norm": 0.01}),
        ({}, {"munchausen": True, "jit": False}),
        ({}, {"n_atoms": 3, "noisy_sigma": 0.1, "image_layout": "flat"}),
        ({"net_arch": None}, {"net_arch": (64, 64)}),
        ({"head": "categorical"}, {"v_max": 50}),
        ({"head": "implicit"}, {"n_quantiles": 3}),
    ],
)
def test_a_replaced_config_learns_as_one_that_was_given(start, change):
    changed, built = pole(**start), pole(**start | change)
    changed.act(OBS[0])
    changed.config = replace(changed.config, **change)
    for agent in changed, built:
        agent.update(random_batch(), agent.clone())
    changed.save("agent.safetensors")
    loaded = rl.load("agent.safetensors")
    assert_same_state(loaded, built)
    assert (loaded.config, repr(loaded.optimizer)) == (built.config, repr(built.optimizer))


@pytest.mark.parametrize(("optimizer", "decay"), [("adamw", 0.5), ("adam", 0), ("rmsprop", 0)])
def test_only_adamw_gets_the_weight_decay(optimizer, decay):
    """The others would add it to the gradient, where a value that suits AdamW is far too large."""
    assert pole(optimizer=optimizer, weight_decay=0.5).optimizer.weight_decay == decay


@pytest.mark.parametrize("features", [None, lambda shape: nn.Linear(shape[0], 5)])
@pytest.mark.parametrize(
    ("start", "change"),
    [
        ({}, {"net_arch": (8,)}),
        ({}, {"activation": "tanh"}),
        ({}, {"layer_norm": True}),
        ({}, {"dueling": True}),
        ({}, {"noisy": True}),
        ({}, {"head": "quantile"}),
        ({}, {"normalize_obs": True}),
        ({}, {"optimizer": "rmsprop"}),
        ({"noisy": True}, {"noisy_sigma": 0.1}),
        ({"head": "categorical"}, {"n_atoms": 5}),
        ({"head": "implicit"}, {"n_cosines": 5}),
    ],
)
def test_what_the_parts_cannot_follow_is_refused_whole(start, change, features):
    agent = pole(features, **start)
    before = agent.config
    with pytest.raises(rl.InputError, match=f"`{next(iter(change))}` cannot change"):
        agent.config = replace(before, learning_rate=0.5, **change)
    assert (agent.config, agent.optimizer.lr) == (before, before.learning_rate)


def test_a_config_for_ones_own_model():
    agent = DQNAgent.for_env("CartPole-v1", model=Fixed([1.0, 2.0]), optimizer=optim.SGD())
    for change in {"dueling": True}, {"head": "quantile"}, {"optimizer_eps": 0.1}:
        with pytest.raises(rl.InputError):
            agent.config = replace(agent.config, **change)
    with pytest.raises(rl.InputError, match="DQNConfig"):
        agent.config = rl.TrainConfig()
    agent.optimizer = optim.RAdam()
    agent.config = replace(agent.config, optimizer="radam")
    bare = DQNAgent(Fixed([[1.0, 3.0], [0.0, 1.0]]))
    bare.config = DQNConfig(head="quantile", n_quantiles=2)
    assert bare.q_values([0.0]).tolist() == [2, 0.5]


def test_a_replaced_model_is_saved_as_ones_own():
    agent = pole(net_arch=None)
    agent.model, agent.optimizer = nn.Linear(4, 2), optim.SGD()
    agent.update(random_batch(), agent.clone())
    agent.save("agent.safetensors")
    with pytest.raises(rl.FileError, match="model="):
        rl.load("agent.safetensors")
    assert_same_state(rl.load("agent.safetensors", model=nn.Linear(4, 2)), agent)


@pytest.mark.parametrize("method", ["update", "loss"])
def test_n_step_rewards_need_the_agents_gamma(method):
    replay = rl.ReplayBuffer(9, seed=0, n_steps=3)
    for t in range(3):
        replay.add([float(t)], 0, 1, [t + 1.0], t == 2)
    agent = DQNAgent(Fixed([0.0]), config=DQNConfig(gamma=0.5))
    with pytest.raises(rl.InputError, match=r"gamma 0\.99, but the agent's is 0\.5"):
        getattr(agent, method)(replay.sample(32), agent.clone())
    replay.gamma = 0.5
    assert set(agent.update(replay.sample(32), agent.clone()).td_error) == {1.75, 1.5, 1}


def test_single_steps_suit_any_gamma():
    replay = rl.ReplayBuffer(9, seed=0)
    replay.add([0.0], 0, 1, [1.0], False)
    agent = DQNAgent(Fixed([2.0]), config=DQNConfig(gamma=0.25))
    assert agent.update(replay.sample(1), agent.clone()).td_error == [-0.5]


def with_batch_norm():
    return DQNAgent(
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    )


@pytest.mark.parametrize("make", [lambda: pole(**STATEFUL), with_batch_norm])
def test_a_loss_leaves_marks_only_once_it_is_differentiated(make):
    agent, batch = make(), replace(random_batch(), next_mask=np.ones((16, 2)))
    target, twin = agent.clone(), agent.clone()
    assert agent.loss(batch, target).item() == agent.loss(batch, target).item()
    assert_same_state(agent, twin)
    assert agent.act(OBS[0]) in (0, 1)

    agent.apply((agent.loss(batch, target) + 0).backward())
    twin.update(batch, target)
    for path, value in twin.state_dict().items():
        if not path.endswith("0.bias"):  # Before batch norm, its gradient is rounding alone.
            np.testing.assert_allclose(agent.state_dict()[path], value, rtol=1e-3, atol=1e-6)
    with pytest.raises(rl.InputError, match="trained with action masks"):
        agent.act(OBS[0])


def test_a_step_in_the_open_compiles():
    agent, twin = pole(**STATEFUL), pole(**STATEFUL)
    step = rl.jit(lambda agent, batch, target: agent.apply(agent.loss(batch, target).backward()))
    for i in range(3):
        step(agent, random_batch(i), twin.clone())
        twin.update(random_batch(i), twin.clone())
    np.testing.assert_allclose(agent.q_values(OBS), twin.q_values(OBS), atol=1e-5)


def test_a_refused_batch_does_not_make_an_agent_need_masks():
    agent = pole()
    batch = replace(random_batch(), next_mask=np.ones((16, 2)), reward=np.full(16, np.nan))
    with pytest.raises(rl.DivergenceError):
        agent.update(batch, agent.clone())
    assert agent.act(OBS[0]) in (0, 1)
