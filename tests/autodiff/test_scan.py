"""A compiled `scan` is the Python loop, with the same derivatives, at any length."""

import numpy as np
import pytest
from operations import assert_matches_finite_differences, gradient_of, operands, scalar

import rl_toolkit as rl
from rl_toolkit import nn, optim


def joined(*parts):
    return rl.concatenate([x.flatten() for x in parts])


def recurrent(h, xs, w):
    last, ys = rl.scan(lambda h, x: (new := (h @ w.T.sin() + x).tanh(), new * h), h, xs)
    return joined(last, ys)


def trees_backwards(h, xs, w):
    def step(carry, x):
        count, (a, b) = carry["count"], carry["pair"]
        new = {"pair": (b * x[0].cos(), a), "count": count + 1}
        return new, {"y": a @ w * count, "same": w, "x": x[1], "none": None}

    first = {"count": 0, "pair": (h, h * 0 + 1)}
    last, ys = rl.scan(step, first, (xs, xs[::-1] ** 2), reverse=True)
    return joined(*last["pair"], ys["y"], ys["same"], ys["x"])


def nested(h, xs, w):
    def outer(h, x):
        h, rows = rl.scan(lambda c, row: ((c * row + x).sin(), c.sum()), h, w)
        return h, rows * w[0]

    return joined(*rl.scan(outer, h, xs))


def only_the_carry(h, xs, w):
    return rl.scan(lambda h, _: ((h @ w).sin(), None), h + xs[0], None, length=4)[0]


def only_from_around(h, xs, w):
    start = rl.zeros_like(h)
    return rl.scan(lambda c, x: ((c + x * h).cos(), c @ w), start, xs.detach() * 0 + 2)[1] + xs


LOOPS = [recurrent, trees_backwards, nested, only_the_carry, only_from_around]
SHAPES = [(2, 3), (5, 2, 3), (3, 3)]


@pytest.mark.parametrize("loop", LOOPS)
def test_values_and_two_orders_of_derivatives(device, loop):
    first = gradient_of(scalar(loop))
    second = gradient_of(scalar(first))
    arrays = operands(SHAPES)
    found = rl.jit(lambda *xs: [f(*xs) for f in (loop, first, second)])(
        *(rl.tensor(x, device=device) for x in arrays)
    )
    for result, function in zip(found, (loop, first, second), strict=True):
        expected = function(*map(rl.tensor, arrays)).numpy()
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("loop", LOOPS)
def test_finite_differences(loop):
    assert_matches_finite_differences(scalar(loop), operands(SHAPES))
    assert_matches_finite_differences(scalar(gradient_of(scalar(loop))), operands(SHAPES))


def test_running_sums_by_hand(device):
    def sums(xs):
        return rl.scan(lambda total, x: (total + x, total), 0.0, xs, reverse=True)

    for function in sums, rl.jit(sums):
        total, before = function(rl.tensor([1, 2, 4], "float64", device=device))
        assert (total.item(), before.tolist()) == (7, [6, 4, 0])


def test_detach_and_ones_own_derivatives_hold_inside(device):
    halved = rl.custom_vjp(lambda x: x * x, lambda g, y, x: g * x)

    def loop(h, xs):
        return rl.scan(lambda h, x: (halved(h) * x.detach() + x * h.detach(), None), h, xs)[0]

    second, arrays = gradient_of(scalar(gradient_of(scalar(loop)))), operands([(2,), (3, 2)])
    found = rl.jit(second)(*(rl.tensor(x, device=device) for x in arrays))
    np.testing.assert_allclose(found.numpy(), second(*arrays).numpy(), rtol=1e-9)


class Restless(nn.Module):
    def __init__(self):
        self.frozen = nn.Linear(4, 4).freeze()
        self.layers = nn.Sequential(nn.NoisyLinear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))

    def forward(self, xs):
        return rl.scan(lambda h, x: (self.layers(self.frozen(h) + x), h), xs[0], xs)[1]


def test_state_that_changes_inside_is_carried(device):
    def train(model, optimizer, xs):
        optimizer.step(model, (model(xs) ** 2).mean().backward())

    eager, (xs,) = Restless(), operands([(6, 5, 4)], "float32")
    compiled, step = eager.clone().to(device), rl.jit(train)
    for _ in range(2):
        train(eager, optim.SGD(0.1), rl.tensor(xs))
        step(compiled, optim.SGD(0.1), xs)
    for path, value in compiled.state_dict().items():
        np.testing.assert_allclose(value, eager.state_dict()[path], rtol=1e-4, atol=1e-5)


def test_a_check_that_fails_in_a_late_pass_commits_nothing(device):
    total, table = rl.Variable(np.ones(40), device=device), rl.tensor([1.0, 2], device=device)

    @rl.jit
    def add(indices):
        total.assign(total * 2)
        total.assign(rl.scan(lambda t, i: (t + table[i], None), total, indices)[0])

    with pytest.raises(IndexError, match="length 2"):
        add(np.array([0, 1, 2]))
    add(np.array([0, 1, 1]))
    assert set(total.tolist()) == {7}


def test_the_program_does_not_grow_with_the_length():
    def size(length):
        compiled = rl.jit(gradient_of(scalar(recurrent)))
        arrays = map(rl.tensor, operands([(2, 3), (length, 2, 3), (3, 3)]))
        return len(compiled.call_for(*arrays).traced.task.program.instructions)

    assert size(3) == size(3000)


@pytest.mark.parametrize(
    ("function", "xs", "cause"),
    [
        (lambda c, x: c, np.ones(2), r"\(carry, y\)"),
        (lambda c, x: (c + x, None), np.ones((2, 3)), "keep its form"),
        (lambda c, x: ((c, c), None), np.ones(2), "keep its form"),
        (lambda c, x: (c, None), (np.ones(2), np.ones(3)), "one length"),
        (lambda c, x: (c, None), np.ones(0), "from 1 up"),
        (lambda c, x: (c, None), None, "`length`"),
    ],
)
def test_misuse_is_explained(function, xs, cause):
    for scan in rl.scan, rl.jit(rl.scan):
        with pytest.raises(rl.InputError, match=cause):
            scan(function, 0.0, xs)
