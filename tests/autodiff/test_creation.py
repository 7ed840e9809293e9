"""New tensors have NumPy's values, eager and compiled."""

import numpy as np
import pytest

import rl_toolkit as rl

X = np.array([[1, 2, 3]], "uint8")


@pytest.mark.parametrize(
    ("name", "arguments", "dtype"),
    [
        ("zeros", (3,), "float32"),
        ("zeros", ((2, 0), int), "int64"),
        ("ones", ([2, 3], bool), "bool"),
        ("full", (2, 7), "int64"),
        ("full", ((2, 3), [0.5, 1, 2]), "float32"),
        ("full", ((), 0.1, "float64"), "float64"),
        ("arange", (4,), "int64"),
        ("arange", (-1,), "int64"),
        ("arange", (2.5,), "float32"),
        ("arange", (7, 1, -2), "int64"),
        ("arange", (0, 1, 0.25), "float32"),
        ("zeros_like", (X,), "uint8"),
        ("ones_like", (X, float), "float64"),
    ],
)
def test_values(name, arguments, dtype):
    def make():
        return getattr(rl, name)(*arguments)

    for found in make(), rl.jit(make)():
        expected = getattr(np, name)(*arguments).astype(dtype)
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def test_devices(device):
    made = [rl.zeros(2, device=device), rl.arange(2, device=device), rl.arange(1, 3, device=device)]
    assert {x.device for x in [*made, rl.ones_like(made[0]), rl.one_hot(made[1], 2)]} == {device}


def test_one_hot():
    assert rl.one_hot([[2], [0]], 3).tolist() == [[[0, 0, 1]], [[1, 0, 0]]]
    for function in rl.one_hot, rl.jit(rl.one_hot):
        with pytest.raises(IndexError, match="below 3"):
            function(np.array([3]), 3)
    with pytest.raises(rl.InputError, match="integers"):
        rl.one_hot([0.5], 3)


def test_a_gradient_reaches_the_fill_value():
    x = rl.tensor(2.0, requires_grad=True)
    assert rl.grad(rl.full((2, 3), x).sum(), x).item() == 6


@pytest.mark.parametrize("shape", [-1, (2, 1.5), "3", None])
def test_a_bad_shape(shape):
    with pytest.raises(rl.InputError, match="A shape is"):
        rl.zeros(shape)
