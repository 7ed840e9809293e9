import gc
import threading
import weakref

import numpy as np
import pytest

import rl_toolkit as rl
from rl_toolkit import nn, optim
from rl_toolkit.autodiff import tape
from rl_toolkit.autodiff.derivatives import on_backward

POINTS = np.array([0.3, -0.4])


def test_any_order_of_exp_and_tanh():
    x, t = rl.tensor(POINTS, requires_grad=True), np.tanh(POINTS)
    wanted = {
        "exp": [np.exp(POINTS)] * 3,
        "tanh": [1 - t**2, -2 * t * (1 - t**2), (6 * t**2 - 2) * (1 - t**2)],
    }
    for name, derivatives in wanted.items():
        y = getattr(x, name)()
        for expected in derivatives:
            y = rl.grad(y.sum(), x)
            np.testing.assert_allclose(y.numpy(), expected, rtol=0, atol=1e-12)


def test_vjp_jvp_and_value_and_grad():
    y, pullback = rl.vjp(lambda a, b: a * b.sin(), POINTS, POINTS)
    np.testing.assert_allclose(pullback([1, 2])[0], np.sin(POINTS) * [1, 2])
    _, tangent = rl.jvp(lambda a: a * a.sin(), (POINTS,), (np.array([1, 2.0]),))
    np.testing.assert_allclose(tangent, (np.sin(POINTS) + POINTS * np.cos(POINTS)) * [1, 2])
    value, slope = rl.value_and_grad(lambda a: (a * a.sin()).sum())(POINTS)
    assert value.item() == y.sum().item()
    np.testing.assert_allclose(slope * np.array([1, 2]), tangent)
    model = nn.Linear(2, 1)
    assert rl.value_and_grad(lambda m: m(POINTS).sum())(model)[1][model.bias].item() == 1


def test_an_unrelated_input():
    x, z = (rl.tensor([1.0], requires_grad=True) for _ in range(2))
    with pytest.raises(rl.AutodiffError, match="allow_unused"):
        rl.grad(x.sum(), z)
    assert rl.grad(x.sum(), [x, z], allow_unused=True)[1] is None


@pytest.mark.parametrize("name", ["exp", "tanh"])
def test_the_output_is_saved_and_not_computed_again(name):
    x = rl.tensor(POINTS, requires_grad=True)
    y = getattr(x, name)()
    assert [id(saved) for saved in y._node.saved] == [id(y._data)]
    program = tape.transpose([y._node], [y._node], [y._type], [x])
    assert not {"exp", "tanh"} & {instruction.op.name for instruction in program.instructions}


def test_squares_save_only_what_they_need():
    x = rl.tensor([2.0, 3.0], requires_grad=True)

    def intermediates(y):
        return {id(a) for node in tape.history([y._node])[0] for a in node.saved} - {id(x._data)}

    square = x * x
    assert len(intermediates(square)) == 0
    assert len(intermediates(square * square)) == 1
    assert (square * square).sum().backward()[x].tolist() == [32, 108]


def test_saved_values_live_as_long_as_the_loss():
    x = rl.tensor(POINTS, requires_grad=True)
    gc.disable()
    try:
        y = x.exp()
        saved, loss = weakref.ref(y._data), (y * y).sum()
        del y
        slope = rl.grad(loss, x)
        np.testing.assert_allclose(loss.backward()[x], 2 * np.exp(2 * POINTS))
        assert saved() is not None
        del loss, slope
        assert saved() is None
    finally:
        gc.enable()


def test_derivative_programs_are_cached_by_structure(monkeypatch):
    rl.clear_cache()
    for scale in 2.0, 3.0:
        x = rl.tensor(POINTS * scale, requires_grad=True)
        np.testing.assert_allclose(
            (x * scale).exp().sum().backward()[x], scale * np.exp(POINTS * scale**2)
        )
    assert rl.cache_stats() == (1, 1, 1, 0)
    held = weakref.ref(x._data)
    del x
    assert held() is None
    monkeypatch.setattr(tape._derivatives, "capacity", 3)
    for n in range(3, 9):
        rl.tensor(np.ones(n), requires_grad=True).sum().backward()
    assert (rl.cache_stats().entries, rl.cache_stats().evictions) == (3, 4)


def test_backward_after_an_update_raises():
    model = nn.Linear(2, 1)
    loss = model(POINTS.astype("float32")).sum()
    optim.SGD(0.1).step(model, loss.backward())
    with pytest.raises(rl.AutodiffError, match="changed after the forward pass"):
        loss.backward()


def test_views_of_a_variable_are_snapshots():
    variable, x = rl.Variable([1.0, 2.0]), rl.tensor([1.0, 1.0], requires_grad=True)
    view, loss = variable[::-1], (x * variable).sum()
    variable.assign([5, 6])
    assert view.tolist() == [2, 1]
    assert loss.backward()[x].tolist() == [1, 2]


def test_a_derivative_of_ones_own():
    scale = rl.tensor([3.0, 4.0])
    cube = rl.custom_vjp(lambda x: x**3, lambda g, y, x: g * scale * x * x)

    def slopes(x):
        first = rl.grad(cube(x).sum(), x)
        return first, rl.grad(first.sum(), x)

    for function in slopes, rl.jit(slopes):
        assert [y.tolist() for y in function(rl.tensor([1.0, 2.0], requires_grad=True))] == [
            [3, 16],
            [6, 16],
        ]


def test_no_grad_is_per_thread():
    x, seen = rl.tensor([1.0], requires_grad=True), []
    with rl.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
    assert seen == [True, False]


@pytest.mark.parametrize("differentiate", [lambda y, x: y.backward(), rl.grad])
def test_an_effect_runs_when_a_derivative_first_passes(differentiate):
    x, calls = rl.tensor(2.0, requires_grad=True), []
    y = on_backward(x * x, lambda: calls.append(1)) + 1
    differentiate(x * 3, x)
    assert (y.item(), calls) == (5, [])
    differentiate(y, x)
    assert (rl.grad(y, x).item(), calls) == (4, [1])
