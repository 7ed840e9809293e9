"""Every back end gives what eager NumPy gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from operations import OPERATIONS, assert_matches_finite_differences, gradient_of, operands, scalar

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.autodiff.indexing import ensure


def with_gradient(function):
    return lambda *xs: (function(*xs), gradient_of(scalar(function))(*xs))


def assert_agree(function, arrays, device, tolerance):
    expected = function(*map(rl.tensor, arrays))
    results = rl.jit(function)(*(rl.tensor(x, device=device) for x in arrays))
    for result, wanted in zip(results, expected, strict=True):
        assert (result.device, result.dtype, result.shape) == (device, wanted.dtype, wanted.shape)
        np.testing.assert_allclose(result.numpy(), wanted.numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-11)])
def test_values_and_gradients(device, name, dtype, tolerance):
    function, shapes, _ = OPERATIONS[name]
    assert_agree(with_gradient(function), operands(shapes, dtype), device, tolerance)


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "relu"])
def test_float32_functions_over_their_range(name):
    sizes = np.geomspace(1e-20, 1e6, 3000)
    x = np.concatenate([sizes, -sizes, [0, -1, np.inf, -np.inf, np.nan, 88.7]]).astype("float32")
    expected = getattr(rl.tensor(x, "float64"), name)().numpy()
    with np.errstate(over="ignore"):
        expected = expected.astype("float32")
    result = rl.jit(lambda x: getattr(x, name)())(x).numpy()
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=2e-38)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_integers(device, dtype):
    x, y = np.random.default_rng(0).integers(-128, 127, (2, 5, 21)).astype(dtype)
    y[0, :3] = np.array([0, -1, 1]).astype(dtype)
    assert_agree(
        lambda x, y: (x // y, x * y, x.max(0), (x < y).sum(1), x @ y.T, abs(x)), [x, y], device, 0
    )


def test_nan_survives_extremes(device):
    x = np.array([[1, np.nan, 3], [0, 5, 2]], "float32")
    assert_agree(lambda x: (x.max(1), x.min(0), rl.maximum(x, 2), x.argmax(1)), [x], device, 0)


def test_random_draws_are_the_same_bits(device):
    eager, compiled = nn.RandomStream(3), nn.RandomStream(3)
    compiled._move(rl.tensor(0, device=device).device)
    draw = rl.jit(lambda stream, dtype: stream.uniform((5, 7), dtype))
    for dtype in ("float32", "float64", "float32"):
        np.testing.assert_array_equal(
            draw(compiled, dtype).numpy(), eager.uniform((5, 7), dtype).numpy()
        )


def test_a_failed_check_commits_no_state(device):
    total = rl.Variable([1.0, 2.0], device=device)

    @rl.jit
    def step(index):
        total.assign(total * 2)
        return total[index]

    with pytest.raises(IndexError, match="length 2"):
        step(np.array([2**40]))
    assert total.tolist() == [1, 2]
    assert step(np.array([-1])).tolist() == [4]


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_state_that_was_written_in_place_comes_back_when_a_later_check_fails(device, failing):
    states = [rl.Variable(np.arange(100.0) + k, device=device) for k in range(3)]

    @rl.jit
    def step(factors):
        for x, factor in zip(states, factors, strict=True):
            x.assign(x * factor + 1)
            ensure(x.isfinite(), OverflowError, "Not finite.")

    with pytest.raises(OverflowError):
        step(np.where(np.arange(3) == failing, np.inf, 2))
    assert [x.tolist() for x in states] == [list(range(k, 100 + k)) for k in range(3)]
    step(np.full(3, 2.0))
    assert [x[1].item() for x in states] == [3, 5, 7]


def test_a_chain_that_spans_several_loops(device):
    def chain(x):
        first = x = x.tanh()
        for i in range(150):
            x = (x * 0.9).sin() + 0.01 * i * first
        return x

    assert_agree(with_gradient(chain), operands([(5, 9)], "float64"), device, 1e-9)


def test_state_may_be_swapped_and_shifted(device):
    a, b = (rl.Variable(np.arange(40.0) * k, device=device) for k in (1, 2))

    @rl.jit
    def shuffle():
        old = a.detach()
        a.assign(b)
        b.assign(old[::-1] + 1)
        return old

    assert shuffle().tolist() == list(range(40))
    assert (a.tolist(), b.tolist()) == (list(range(0, 80, 2)), list(range(40, 0, -1)))


def test_threads_do_not_change_the_result():
    model = nn.Sequential(
        nn.Conv2d(4, 32, 4, 2), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(9248, 64)
    )
    x = operands([(16, 4, 40, 40)], "float32")[0]

    def gradients(model, x):
        return (model(x) ** 2).mean().backward().named(model)

    eager, one, three = (
        gradients(model, x),
        rl.jit(gradients)(model, x),
        rl.jit(gradients, threads=3)(model, x),
    )
    for path, expected in eager.items():
        np.testing.assert_array_equal(one[path].numpy(), three[path].numpy())
        np.testing.assert_allclose(one[path].numpy(), expected.numpy(), atol=1e-5)


def test_a_failed_check_with_threads_raises_and_changes_nothing():
    x = rl.tensor(np.ones((256, 256), np.float32))
    state = nn.Parameter(np.zeros(256, np.float32))
    step = rl.jit(lambda x, row: state.assign((x @ x @ x)[row][0]), threads=3)
    with pytest.raises(IndexError):
        step(x, np.array([256]))
    assert not state.numpy().any()
    step(x, np.array([255]))
    assert state.tolist() == [256**2] * 256


def test_callers_in_several_threads_each_have_their_own_helpers():
    cube = rl.jit(lambda x: x @ x @ x, threads=3)

    def values(n):
        return np.unique(cube(np.full((256, 256), n % 4, np.float32)).numpy()).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(values, range(100))) == [[(n % 4) ** 3 * 256**2] for n in range(100)]


MOVES = [
    lambda x, y: x + y,
    lambda x, y: x * y.tanh(),
    lambda x, y: x.T.reshape(x.shape) - y,
    lambda x, y: x[::-1] * y.mean(0),
    lambda x, y: (x @ y.T).tanh() @ x / len(x),
    lambda x, y: x.softmax(0) + y.sum(1, keepdims=True).sin(),
    lambda x, y: rl.concatenate([x[:, 1:], y[:, :1]], 1),
    lambda x, y: x[np.arange(len(x)) // 2] + y.cumsum(1).cos(),
    lambda x, y: x.max(1, keepdims=True) + y.softplus(),
]


@given(
    st.lists(
        st.tuples(st.sampled_from(MOVES), st.integers(0, 9), st.integers(0, 9)),
        min_size=1,
        max_size=7,
    ),
    st.tuples(st.integers(1, 37), st.integers(1, 37)),
)
def test_random_programs(moves, shape):
    def program(*inputs):
        values = list(inputs)
        for move, i, j in moves:
            values.append(move(values[-1 - i % len(values)], values[j % len(values)]))
        return values[-1] + values[-2]

    arrays = operands([shape, shape])
    assert_agree(with_gradient(program), arrays, "cpu", 1e-9)
    assert_matches_finite_differences(scalar(program), arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(70, 600, 531), (301, 515, 300), (64, 2100, 67)])
def test_products_that_are_made_in_blocks(sizes, dtype):
    rows, depth, columns = sizes
    arrays = operands([(rows, depth), (depth, columns), (columns, depth)], dtype)

    def both_ways(x, a, b):
        return ((x @ a).sin() + x @ b.T) / 100

    assert_agree(with_gradient(both_ways), arrays, "cpu", 2e-3 if dtype == "float32" else 1e-9)


@pytest.mark.parametrize("shape", [(4, 32), (5, 37), (8, 16), (19, 23), (3, 9, 11), (2, 64, 4)])
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool"])
def test_transposed_copies_and_operands(shape, dtype):
    x = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
    x = x % 2 == 0 if dtype == "bool" else x.astype(dtype)
    order = (*range(x.ndim - 2), -1, -2)

    def turned(x, y):
        return x.transpose(order), x.transpose(order) * y, x[..., 1:].transpose(order), x[..., ::3]

    assert_agree(turned, [x, x.transpose(order) + 1], "cpu", 0)


@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (7, 19), (40, 13), (33, 48)])
def test_what_follows_a_product_is_applied_once_to_each_element(rows, columns):
    def layers(x, w, by_column, by_row, whole):
        shared = x @ (w + 1)
        return (
            (x @ w + by_column).relu(),
            by_row - (x * 2) @ w,
            rl.where(whole > 1, (x * 3) @ w, by_row) * 2,
            ((x * 4) @ w).T + by_row.T,
            ((x * 5) @ w)[:, 1:] + 1,
            ((x * 6) @ w).broadcast_to((2, rows, columns)) + 1,
            shared + 1,
            shared * shared,
        )

    shapes = [(rows, 5), (5, columns), (columns,), (rows, 1), (rows, columns)]
    assert_agree(layers, operands(shapes, "float32"), "cpu", 1e-4)


def test_reductions_across_a_stack(device):
    def reduced(a, b):
        stacked, joined = rl.stack([a, b, a * b], 1), rl.concatenate([a, b])
        return stacked.sum(1), stacked.min(1), (stacked > 1).any(1), stacked.max(), joined.sum(0)

    assert_agree(reduced, operands([(3, 4), (3, 4)], "float32"), device, 1e-5)


def test_large_arguments_in_any_layout_are_read_and_left_alone():
    x = np.arange(300.0 * 400).reshape(300, 400)
    scaled = rl.jit(lambda x, factor: x * factor)
    for y in x, x.T.copy().T, x[::-1], np.broadcast_to(x[0], x.shape):
        np.testing.assert_array_equal(scaled(y, 2.0).numpy(), y * 2)
    assert x[-1, -1] == x.size - 1


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32", "float64"])
def test_slices_with_small_steps(dtype):
    x = np.random.default_rng(0).integers(0, 256, 200)
    x = x % 2 == 0 if dtype == "bool" else x.astype(dtype)

    def slices(x):
        return [x[-n * step + step - 1 :: step] for step in (2, 3, 4) for n in (2, 3, 5, 8, 17, 42)]

    assert_agree(slices, [x], rl.tensor(0).device, 0)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8"])
def test_slices_and_rows_of_scaled_bytes(device, dtype):
    pixels = np.random.default_rng(0).integers(-128, 128, (2, 3, 9, 21)).astype(dtype)

    def function(pixels, scale):
        x = 3 / (pixels.astype("float32") * scale + 0.25)
        y = scale * pixels.astype("float32") / 7
        pooled = [pool(z) for pool in (nn.AvgPool2d(2), nn.MaxPool2d(3, 2)) for z in (x, y)]
        rows = y.transpose(0, 3, 1, 2).reshape(-1, 3, 9)[[40, 0, 0, 7]]
        return [*pooled, y[1, ::-1, 2:, ::3], y[1, 2, 3, 4] + 1, rows, y]

    assert_agree(function, [pixels, np.float32(2)], device, 1e-5)
