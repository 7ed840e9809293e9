"""Random streams draw from the stated distributions, with the same bits everywhere."""

import numpy as np
import pytest

import rl_toolkit as rl
from rl_toolkit.autodiff.random import PerEnvStreams
from rl_toolkit.nn import Module, RandomStream

N = 20_000


def shares(draws):
    return np.bincount(draws.numpy().ravel()) / draws.size


def test_integers():
    random = RandomStream(0)
    assert shares(random.integers(-1, 3, N) + 1) == pytest.approx([0.25] * 4, abs=0.01)
    assert shares(random.integers(2, (N,))) == pytest.approx([0.5] * 2, abs=0.01)
    assert random.integers(5).shape == ()
    assert random.integers(rl.tensor([1, 2, 3]), shape=(N, 3)).max(0).tolist() == [0, 1, 2]


def test_categorical():
    random, odds = RandomStream(0), np.array([0, 1, 0, 3.0, 0])
    with np.errstate(divide="ignore"):
        by_logits = random.categorical(logits=np.log(odds), shape=N)
    for draws in random.categorical(odds, N), by_logits:
        assert shares(draws) == pytest.approx([0, 0.25, 0, 0.75], abs=0.01)
        assert set(draws.tolist()) == {1, 3}
    assert random.categorical(np.eye(3, dtype=bool)[::-1]).tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda x: x.integers(3, 3), "above `low`"),
        (lambda x: x.integers(0, 2.5), "must be integers"),
        (lambda x: x.categorical([-1.0, 2.0]), "logits="),
        (lambda x: x.categorical([0, 0]), "not all 0"),
        (lambda x: x.categorical(), "either"),
        (lambda x: x.uniform(-0.5, 0.5), "another range"),
        (lambda x: x.normal(0, 1), "another range"),
    ],
)
def test_bad_arguments(draw, cause):
    with pytest.raises(rl.InputError, match=cause):
        draw(RandomStream(0))


class Dice(Module):
    def __init__(self):
        self.random = RandomStream(3)

    def forward(self):
        return self.random.integers(1, 7, 50), self.random.categorical([1, 2, 3], 50)


def test_compiled_draws_are_the_eager_ones(device):
    eager, compiled = Dice(), rl.jit(Dice().to(device))
    for _ in range(2):
        assert [x.tolist() for x in compiled()] == [x.tolist() for x in eager()]


def test_a_sub_env_draws_the_same_among_others():
    alone, together = PerEnvStreams(1), PerEnvStreams(3)
    alone.assign([8, 0])
    together.assign([7, 8, 9, 0])
    for shape in (), (2,):
        draws = together.normal((3, *shape))
        assert draws[1:2].tolist() == alone.normal((1, *shape)).tolist() != draws[:1].tolist()
    assert len(np.unique(together.uniform((2, 3)).numpy())) == 6
