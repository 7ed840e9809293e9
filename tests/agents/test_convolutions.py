import numpy as np
import pytest
from gymnasium import spaces
from helpers import Sampled, trained

import rl_toolkit as rl
from rl_toolkit.agents import ActorCriticAgent, DQNAgent, DQNConfig, td_loss
from rl_toolkit.agents.convolutions import DifferenceConv2d, RandomShift
from rl_toolkit.autodiff.functions import conv2d


def screens(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def test_conv_norm_standardises_the_channels_of_each_pixel():
    env = Sampled(spaces.Box(0, 100, (5, 5, 2)))
    convolution, norm, *_ = DQNAgent.for_env(env, DQNConfig(conv_norm=True)).model.features
    y = norm(convolution(np.random.default_rng(0).uniform(0, 100, (3, 2, 5, 5)).astype("f")))
    np.testing.assert_allclose(y.numpy().mean(1), 0, atol=1e-5)
    np.testing.assert_allclose(y.numpy().std(1), 1, atol=1e-4)


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_differences_of_weights_act_as_differences_of_channels(channels):
    x = np.random.default_rng(0).normal(size=(2, channels, 9, 8)).astype("f")
    layer = DifferenceConv2d(channels, 3, 4, 2)
    differences = rl.tensor(np.concatenate([4 * np.diff(x, axis=1), x[:, -1:]], 1))
    expected = conv2d(differences, layer.weight, (2, 2), (0, 0)) + layer.bias[:, None, None]
    np.testing.assert_allclose(layer(rl.tensor(x)).numpy(), expected.numpy(), atol=4e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_image_gets_its_own_shift_which_its_channels_share(compiled):
    rl.manual_seed(0)
    image = np.arange(2 * 4 * 5, dtype="f").reshape(2, 4, 5)
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1)], mode="edge")
    crops = {padded[:, i : i + 4, j : j + 5].tobytes() for i, j in np.ndindex(3, 3)}
    layer, x = RandomShift(1), rl.tensor(np.stack([image] * 100))
    shift = rl.jit(lambda layer, x: layer(x)) if compiled else lambda layer, x: layer(x)
    first, second = shift(layer, x).numpy(), shift(layer, x).numpy()
    assert {y.tobytes() for y in first} == crops
    assert (first != second).any()


@pytest.mark.parametrize("cnn", ["nature", "compact"])
def test_random_shifts_change_the_values_that_are_trained_but_no_target_or_action(cnn):
    env = Sampled(screens(2, 40, 40))
    agent = DQNAgent.for_env(env, DQNConfig(cnn=cnn, random_shift=2, munchausen=True), seed=0)
    obs = np.random.default_rng(0).integers(0, 256, (6, 2, 40, 40), np.uint8)
    fields = obs, np.zeros(6, int), np.ones(6, "f"), obs[::-1].copy(), np.zeros(6, bool)
    batch, target = rl.Batch(*map(rl.tensor, fields)), agent.clone()
    first, second = (td_loss(agent, batch, target) for _ in range(2))
    assert (first.q.numpy() != second.q.numpy()).any()
    np.testing.assert_allclose(*((x.q + x.td_error).numpy() for x in (first, second)), atol=1e-6)
    assert (agent.q_values(obs) == agent.q_values(obs)).all()


@pytest.mark.parametrize(("cnn", "weights"), [("nature", 1_685_154), ("compact", 154_802)])
def test_the_size_of_each_cnn(cnn, weights):
    agent = DQNAgent.for_env(Sampled(screens(4, 84, 84)), DQNConfig(cnn=cnn))
    assert sum(x.size for x in agent.model.parameters()) == weights


@pytest.mark.parametrize("shape", [(36, 36), (37, 51, 3), (2, 40, 41, 3)])
@pytest.mark.parametrize("kind", [DQNAgent, ActorCriticAgent])
@pytest.mark.slow
def test_the_compact_cnn_trains_and_saves_with_any_large_image(kind, shape):
    actions = spaces.Discrete(2) if kind is DQNAgent else spaces.Box(-1, 1, (1,))
    env = Sampled(screens(*shape), actions)
    agent = kind.for_env(env, DQNConfig(cnn="compact", random_shift=2, net_arch=(4,)), seed=0)
    before = agent.clone()
    trained(env, 60, agent, batch_size=2).agent.save("agent.safetensors")
    obs, _ = env.reset(seed=0)
    inputs = (obs,) if kind is DQNAgent else (obs, np.zeros(1, "f"))
    assert (rl.load("agent.safetensors").q_values(*inputs) == agent.q_values(*inputs)).all()
    assert (before.q_values(*inputs) != agent.q_values(*inputs)).all()
