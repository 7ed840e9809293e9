"""The unit-free standardiser."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Sampled

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig


def encoder_for(space):
    config = DQNConfig(normalize_obs=True, standardizer="unit_free")
    return DQNAgent.for_env(Sampled(space), config).encoder


def encoded(data):
    encoder = encoder_for(spaces.Box(-np.inf, np.inf, data.shape[2:], data.dtype))
    return np.array([encoder(rl.tensor(batch)).numpy() for batch in data])


@pytest.mark.parametrize("shape", [(3,), (4, 4, 3)])
def test_each_input_or_channel_may_have_any_scale_and_offset(shape):
    data = np.random.default_rng(0).normal(size=(20, 50, *shape))
    odd = data * [1e-12, 1e9, 3.0] + [0, -1e10, 1e6]
    np.testing.assert_allclose(encoded(odd), encoded(data), atol=1e-5)
    assert encoded(data)[-1].std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_constant_input_is_zero_and_its_first_moves_stay_apart(dtype):
    data = np.full((200, 50, 1), 1234.567, dtype)
    data[-1, :3, 0] += [0.25, 0.5, 1]
    seen = encoded(data)[..., 0]
    assert not seen[:-1].any()
    np.testing.assert_allclose(seen[-1, :4], [1.25, 2.5, 5, 0], atol=0.01)


def test_small_images_of_bytes_are_standardised_but_not_large_ones_or_booleans():
    dim = np.random.default_rng(0).integers(3, size=(8, 40, 40, 3), dtype="uint8")
    for image, high, spread in (
        (dim[:, :7, :7], 255, 1),
        (dim, 255, dim.std() / 255),
        (dim[:, :7, :7] > 0, 1, 0.47),
    ):
        encoder = encoder_for(spaces.Box(0, high, image.shape[1:], image.dtype))
        assert encoder(rl.tensor(image)).numpy().std() == pytest.approx(spread, rel=0.05)


def test_fourier_features_follow_each_box_vector_and_no_other_input():
    space = spaces.Dict(a=spaces.Box(-9, 9, (2,)), b=spaces.Discrete(2))
    encoder = DQNAgent.for_env(Sampled(space), DQNConfig(fourier_features=2)).encoder
    found = encoder({"a": rl.tensor(np.float32([[0.1, 3]])), "b": rl.tensor([1])}).numpy()[0]
    angles = np.array([0.2, 6, 0.4, 12])
    np.testing.assert_allclose(found, [0.1, 3, *np.sin(angles), *np.cos(angles), 0, 1], atol=1e-6)
    assert encoder.shapes == found.shape
