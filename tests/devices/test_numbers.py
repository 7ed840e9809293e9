"""Awkward values give NumPy's answers, eager and compiled, on every device."""

import itertools
import math
import operator

import numpy as np
import pytest

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.autodiff.functions import conv2d

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [0, 1, -1, 0.1, -0.1, 0.3, 2.5, -7, 1e-20, 1e10, 3e18, math.inf, -math.inf, math.nan]
INTEGERS = ["int8", "uint8", "int32", "int64", "uint64"]


def both_ways(function, device, *arrays):
    tensors = [rl.tensor(x, device=device) for x in arrays]
    return function(*tensors).numpy(), rl.jit(function)(*tensors).numpy()


def assert_numpys(function, device, *arrays, rtol=0):
    expected = function(*arrays)
    for found in both_ways(function, device, *arrays):
        assert found.dtype == expected.dtype
        if rtol:
            np.testing.assert_allclose(found, expected, rtol=rtol)
        else:
            np.testing.assert_array_equal(found, expected)


def awkward(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array(FLOATS, dtype)
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.concatenate([np.array([0, 1, -1, 2, 3, -7, 64, 101]).astype(dtype), ends])


@pytest.mark.parametrize("dtype", ["float32", "float64", *INTEGERS])
def test_division_remainders_and_powers(device, dtype):
    x, y = np.array(list(itertools.product(awkward(dtype), repeat=2)), dtype).T
    is_float = x.dtype.kind == "f"
    rounding = 4 * np.finfo(dtype).eps if is_float else 0  # Of quotients too large to be exact.
    assert_numpys(operator.floordiv, device, x, y, rtol=rounding)
    assert_numpys(operator.mod, device, x, y)
    assert_numpys(lambda x: 7 // x + 7 % x + x**0, device, x, rtol=rounding)
    assert_numpys(operator.pow, device, x, y if is_float else np.maximum(y, 0), rtol=rounding)


def test_tanh_keeps_the_digits_of_float64(device):
    sizes = np.concatenate([np.geomspace(1e-30, 1e3, 500), np.linspace(0, 1, 500), FLOATS])
    x = np.concatenate([sizes, -sizes])
    for found in both_ways(lambda x: x.tanh(), device, x):
        np.testing.assert_allclose(found, np.tanh(x), rtol=1e-14)


def test_an_integer_has_no_negative_power_but_for_a_plain_number(device):
    assert both_ways(lambda x: x**-2, device, np.array([2]))[1] == 0.25
    with pytest.raises(rl.InputError, match="no negative powers"):
        rl.jit(lambda x: 2**x)(rl.tensor([1, -1], device=device))


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_casts_to_integers(device, source):
    x = np.array([2.9, -2.9, 300, -129, 3e9, 1e19, math.nan, -math.inf], source)
    low32, low64 = -(2**31), -(2**63)
    for dtype, expected in {
        "int8": [2, -2, 44, 127, 0, 0, 0, 0],
        "uint8": [2, 254, 44, 127, 0, 0, 0, 0],
        "int32": [2, -2, 300, -129, low32, low32, low32, low32],
        "uint32": [2, 2**32 - 2, 300, 2**32 - 129, 3 * 10**9, 0, 0, 0],
        "int64": [2, -2, 300, -129, 3 * 10**9, low64, low64, low64],
        "uint64": [2, 2**64 - 2, 300, 2**64 - 129, 3 * 10**9, int(x[5]), 2**63, 2**63],
    }.items():
        for found in both_ways(operator.methodcaller("astype", dtype), device, x):
            assert (found.dtype, found.tolist()) == (dtype, expected)


@pytest.mark.parametrize("dtype", ["float32", "bool", *INTEGERS])
def test_positions_of_extremes(device, dtype):
    values = awkward("int8" if dtype == "bool" else dtype).astype(dtype)
    pairs = np.array(list(itertools.product(values, repeat=2)), dtype)
    assert_numpys(lambda x: 2 * x.argmin(1) + x.argmax(1), device, pairs)


@pytest.mark.parametrize("x", [np.uint8([1, 2]), np.int64([2**40, 2**40 + 1]), np.bool_([0, 1])])
def test_softmax_of_integers(device, x):
    expected = np.array([1, math.e]) / (1 + math.e)
    for function in (lambda x: x.softmax(), lambda x: x.log_softmax().exp()):
        np.testing.assert_allclose(both_ways(function, device, x), [expected] * 2, rtol=1e-6)
    np.testing.assert_allclose(rl.tensor(x).softplus(), np.logaddexp(0.0, x * 1.0), rtol=1e-6)


@pytest.mark.parametrize("truth", [True, np.False_, np.array(True), rl.tensor(True)])
def test_a_lone_boolean_is_no_index(truth):
    with pytest.raises(rl.InputError, match="True or False"):
        rl.tensor([[1, 2], [3, 4]])[0, truth]


@pytest.mark.parametrize("number", [np.sqrt(2), np.float32(2), np.float16(2)])
def test_a_numpy_float_takes_the_other_dtype(number):
    layer = nn.Linear(2, 2)

    def function(x, k):
        return rl.maximum(k * layer(x) / k, k).clip(max=k)

    x = np.ones((1, 2), "float32")
    assert function(x, number).dtype == rl.jit(function)(x, number).dtype == np.float32


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_hold_over_the_stated_range(device, name):
    x = np.geomspace(1, 1e12, 2000, dtype="float32")
    for found in both_ways(operator.methodcaller(name), device, x):
        np.testing.assert_allclose(found, getattr(np, name)(x.astype(float)), atol=3e-7)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-7), ("float64", 1e-15)])
def test_long_sums(dtype, rtol):
    x = np.full((500_001, 3), 0.1, dtype)
    sums = rl.jit(lambda x: (x.sum(), x.sum(0), x.T.sum(1), x[:, :2].mean()))(x)
    for found, count in zip(sums, (x.size, len(x), len(x), 1), strict=True):
        np.testing.assert_allclose(found, count * float(x[0, 0]), rtol=rtol)
    x[7] = np.inf, np.nan, 0
    assert str(rl.jit(lambda x: x.sum(0)[:2])(x).tolist()) == "[inf, nan]"


def test_long_products():
    x, image = np.full((500_001, 3), 0.1, "float32"), np.full((40, 1, 120, 120), 0.1, "float32")
    np.testing.assert_allclose(rl.jit(lambda x: x.T @ x)(x), 5000.01, rtol=1e-5)
    kernel = nn.Parameter(np.ones((2, 1, 3, 3), "float32"))
    slope = rl.jit(lambda x: rl.grad(conv2d(x, kernel, (1, 1), (0, 0)).sum(), kernel))(image)
    np.testing.assert_allclose(slope, 4 * 118**2, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bool", "uint8", "int64"])
@pytest.mark.parametrize("length", [0, 1, 2, 37, 64])
def test_sorting_is_stable_and_puts_nan_last(device, dtype, length):
    values = [0, 1, 200, -0.0, np.nan, np.inf, -3] if dtype[0] == "f" else [0, 1, 200, 7]
    x = np.random.default_rng(0).choice(values, (3, length)).astype(dtype)
    found = rl.jit(lambda x: x.argsort())(rl.tensor(x, device=device))
    np.testing.assert_array_equal(found.numpy(), x.argsort(kind="stable"), strict=True)
