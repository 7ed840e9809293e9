import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Fixed, Sampled, assert_same_state, random_batch, trained

import rl_toolkit as rl
from rl_toolkit import nn, optim
from rl_toolkit.agents import DQNAgent, DQNConfig, td_loss
from rl_toolkit.devices.cpu import executables

OBS = random_batch().obs


def cartpole(device="cpu", **settings):
    return DQNAgent.for_env(
        "CartPole-v1", DQNConfig(**{"net_arch": (16, 16)} | settings), device=device, seed=0
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "head": "implicit",
            "noisy": True,
            "dueling": True,
            "n_quantiles": 4,
            "normalize_obs": True,
        },
    ],
)
def test_compiled_and_eager_updates_agree(device, settings):
    def learn(agent, open_step=False):
        target, seen = agent.clone(), []
        for i in range(100):
            if open_step:
                loss = agent.loss(random_batch(i), target)
                agent.apply(loss.backward())
            seen.append(loss.item() if open_step else agent.update(random_batch(i), target).loss)
            if i % 30 == 10:
                target.sync(agent, 1.0 if i < 50 else 0.3)
            if i == 50:
                agent, target = agent.clone(), agent.clone()
            if i == 80:
                agent.save("agent.safetensors")
                agent = rl.load("agent.safetensors", agent.device)
        return [*seen, *agent.q_values(OBS).ravel()]

    eager = learn(cartpole(jit=False, **settings), open_step=bool(settings))
    np.testing.assert_allclose(learn(cartpole(device, **settings)), eager, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "duplicate", [DQNAgent.clone, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_trains_alone_without_compiling(duplicate):
    agent, target = cartpole(), cartpole()
    agent.update(random_batch(), target)
    agent.act(OBS[0])
    before, misses, twin = agent.state_dict(), executables.stats().misses, duplicate(agent)
    twin.optimizer.lr = 0.01
    twin.update(random_batch(1), target)
    np.testing.assert_equal(agent.state_dict(), before)
    assert twin.act(OBS[0]) == twin.act(OBS[0]) in (0, 1)
    agent.optimizer.lr = 0.01
    agent.update(random_batch(1), target)
    assert_same_state(agent, twin)
    assert executables.stats().misses == misses
    assert not set(agent.model.parameters()) & set(twin.model.parameters())


def test_sync_covers_buffers_and_leaves_random_state():
    agent = DQNAgent(
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    )
    target = agent.clone(seed=1)
    draws = target.model[2].stream.tolist()
    for i in range(3):
        agent.update(random_batch(i), target)
        target.sync(agent)
        np.testing.assert_array_equal(target.q_values(OBS), agent.q_values(OBS))
    assert target.model[2].stream.tolist() == draws != agent.model[2].stream.tolist()
    assert agent.model.training


def test_soft_sync_and_a_mismatch():
    target = DQNAgent(Fixed([0.0, 4.0]))
    target.sync(DQNAgent(Fixed([8.0, 8.0])), tau=0.25)
    assert target.q_values([0.0]).tolist() == [2, 5]
    with pytest.raises(rl.InputError, match="same network"):
        target.sync(cartpole())


def test_clones_train_and_act_in_threads():
    def learn(agent):
        target = agent.clone()
        for i in range(50):
            agent.update(random_batch(i), target)
        return agent

    base = cartpole()
    expected, actions = learn(base.clone()), base.act(OBS).tolist()
    with ThreadPoolExecutor(4) as pool:
        for agent in pool.map(learn, [base.clone() for _ in range(4)]):
            assert_same_state(agent, expected)
        assert list(pool.map(base.act, list(OBS) * 50)) == actions * 50


def test_act():
    agent = DQNAgent(Fixed([1.0, 9.0, 3.0]))
    assert [agent.act(OBS[0]), agent.act(OBS[0]), agent.act(OBS[0], mask=[1, 0, 1])] == [1, 1, 2]
    assert set(agent.act(OBS.repeat(9, 0), epsilon=1, mask=np.tile([1, 0, 1], (144, 1)))) == {0, 2}
    assert np.mean([agent.act(OBS[0], 0.3) != 1 for _ in range(4000)]) == pytest.approx(
        0.2, abs=0.02
    )
    agent.update(replace(random_batch(), next_mask=np.ones((16, 3))), agent.clone())
    with pytest.raises(rl.InputError, match="trained with action masks"):
        agent.act(OBS[0])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"reward": np.full(16, np.nan)}, rl.DivergenceError),
        ({"reward": np.ones((16, 1))}, rl.InputError),
        ({"action": np.full(16, 2)}, IndexError),
        ({"obs": np.ones((16, 5))}, rl.InputError),
    ],
)
@pytest.mark.parametrize("jit", [True, False])
def test_a_bad_batch_changes_nothing(change, error, jit):
    agent = cartpole(jit=jit, normalize_obs=True)
    before = agent.clone()
    with pytest.raises(error):
        agent.update(replace(random_batch(), **change), before)
    assert_same_state(agent, before)


def test_what_a_model_cannot_honour_is_refused():
    with pytest.raises(rl.InputError, match=r"dueling.*features="):
        DQNAgent(nn.Linear(4, 2), config=DQNConfig(dueling=True))
    with pytest.raises(rl.InputError, match="3 Q-values"):
        DQNAgent.for_env("CartPole-v1", model=nn.Linear(4, 3))
    with pytest.raises(rl.InputError, match=r"\(batch, actions, 51\)"):
        DQNAgent.for_env("CartPole-v1", DQNConfig(head="categorical"), model=nn.Linear(4, 2))
    with pytest.raises(rl.InputError, match="did you mean `gamma`"):
        DQNConfig(gama=0.9)


def test_own_features_loss_and_optimizer():
    def features(shape):
        return nn.Linear(shape[0], 5)

    def pulled_to_zero(agent, batch, target):
        return 0 * td_loss(agent, batch, target).value + sum(
            (x**2).sum() for x in agent.model.parameters()
        )

    config = DQNConfig(head="quantile", dueling=True, max_grad_norm=None)
    agent = DQNAgent.for_env(
        "CartPole-v1", config, features=features, optimizer=optim.SGD(0.5), loss_fn=pulled_to_zero
    )
    agent.save("own.safetensors")
    with pytest.raises(rl.FileError, match="features="):
        rl.load("own.safetensors")
    loaded = rl.load("own.safetensors", features=features)
    assert_same_state(loaded, agent)
    with pytest.raises(rl.InputError, match="loss_fn="):
        loaded.update(random_batch(), agent)
    agent.update(random_batch(), agent.clone())
    assert not agent.q_values(OBS).any()


def test_devices():
    pytest.importorskip("jax")
    agent = cartpole()
    agent.update(random_batch(), agent.clone())
    moved = agent.clone().to("xla:cpu")
    assert {x.device for x in moved._variables().values()} == {"xla:cpu"}
    with pytest.raises(rl.DeviceError, match=r"'xla:cpu'.*'cpu'"):
        moved.update(random_batch(), agent)
    moved.save("agent.safetensors")
    assert_same_state(rl.load("agent.safetensors"), agent)
    assert trained("CartPole-v1", agent=moved, prioritized=True).history[-1]["updates"] == 38
    with pytest.raises(rl.DeviceError, match=r"cuda:63.*not there"):
        agent.to("cuda:63")


def encoded(space, obs, **settings):
    encoder = DQNAgent.for_env(Sampled(space), DQNConfig(**settings)).encoder
    return encoder(
        encoder.space.join(rl.tensor(np.asarray(x)[None]) for x in encoder.space.split(obs))
    ).numpy()[0]


def test_discrete_observations_are_one_hot():
    assert encoded(spaces.Discrete(19, start=2), 20).argmax() == 18
    assert np.flatnonzero(
        encoded(gym.make("Blackjack-v1").observation_space, (20, 3, 1))
    ).tolist() == [20, 35, 44]
    assert encoded(spaces.MultiDiscrete([[1, 2], [3, 4]]), [[0, 1], [2, 0]]).tolist() == [
        1,
        0,
        1,
        0,
        0,
        1,
        1,
        0,
        0,
        0,
    ]
    with pytest.raises(rl.InputError, match="outside"):
        encoded(spaces.Discrete(19, start=2), 1)


def test_image_layouts():
    image = np.random.default_rng(0).integers(256, size=(3, 84, 84), dtype="uint8")
    first = encoded(spaces.Box(0, 255, (3, 84, 84), "uint8"), image)
    np.testing.assert_array_equal(
        first, encoded(spaces.Box(0, 255, (84, 84, 3), "uint8"), image.transpose(1, 2, 0))
    )
    with pytest.raises(rl.InputError, match="image_layout"):
        encoded(spaces.Box(0, 1, (4, 4, 4)), None)


@pytest.mark.parametrize(
    ("dtype", "high", "expected"), [("uint8", 255, 1), ("bool", 1, 1), ("float32", 255, 255)]
)
def test_only_uint8_images_are_scaled(dtype, high, expected):
    found = encoded(
        spaces.Box(0, high, (4, 4, 4), dtype),
        np.full((4, 4, 4), high, dtype),
        image_layout="channels_last",
    )
    assert (found == expected).all()


class Overflowing(nn.Module):
    def __init__(self):
        self.layer, self.least, self.total = nn.Linear(4, 2), rl.Variable(np.inf), rl.Variable(3e38)

    def forward(self, x):
        if self.training:
            self.least.assign(self.least)
            self.total.assign(self.total * 2)
        return self.layer(x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"optimizer": optim.Adam(eps=0)},
        lambda: {"optimizer": optim.SGD(lambda count: count / 0)},
        lambda: {"optimizer": optim.AdamW(1e30, weight_decay=1e30)},
        lambda: {"model": Overflowing()},
    ],
)
def test_an_update_whose_result_is_not_finite_changes_nothing(parts, jit):
    agent = DQNAgent.for_env("CartPole-v1", DQNConfig(jit=jit), seed=0, **parts())
    before, batch = agent.clone(), random_batch(size=1)
    with pytest.raises(rl.DivergenceError, match="not applied"):
        agent.update(batch, before)
    assert_same_state(agent, before)
    if isinstance(agent.model, Overflowing):
        agent.model.total.assign(1)
        agent.update(batch, before)  # An infinity that was there before is no fault.
    else:
        with pytest.raises(rl.DivergenceError, match="not applied"):
            agent.apply(agent.loss(batch, before).backward())
        assert_same_state(agent, before)
