"""Cells and attention, against their equations and against PyTorch."""

import numpy as np
import pytest
from operations import assert_matches_finite_differences, gradient_of, operands, scalar

import rl_toolkit as rl
from rl_toolkit import nn

HIDDEN = np.arange(8).reshape(2, 4) % 3 == 2


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gates(cell, x, h, n):
    w = cell.state_dict()
    sums = x @ w["weight_ih"].T + w["bias_ih"], h @ w["weight_hh"].T + w["bias_hh"]
    return [np.split(part, n, 1) for part in sums]


def test_the_cells_follow_their_equations():
    x, h, c = operands([(2, 5), (2, 3), (2, 3)])
    gru, lstm = (kind(5, 3).to(dtype="float64") for kind in (nn.GRUCell, nn.LSTMCell))
    (xr, xz, xn), (hr, hz, hn) = gates(gru, x, h, 3)
    z = sigmoid(xz + hz)
    np.testing.assert_allclose(gru(x, h), (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h)
    i, f, g, o = np.add(*gates(lstm, x, h, 4))
    new = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    np.testing.assert_allclose(
        lstm(x, (rl.tensor(h), rl.tensor(c))), [sigmoid(o) * np.tanh(new), new]
    )


def test_attention_with_one_head_is_a_weighted_mean():
    layer, (x,) = nn.MultiheadAttention(4, 1, bias=False).to(dtype="float64"), operands([(3, 4)])
    q, k, v = (x @ w.T for w in np.split(layer.in_proj_weight.numpy(), 3))
    weights = np.tril(np.exp(q @ k.T / 2))
    weights /= weights.sum(1, keepdims=True)
    out, found = layer(x, x, x, is_causal=True)
    np.testing.assert_allclose(found, weights)
    np.testing.assert_allclose(out, weights @ v @ layer.out_proj.weight.numpy().T)


def test_second_derivatives():
    lstm = nn.LSTMCell(4, 4).to(dtype="float64")
    attention = nn.MultiheadAttention(4, 2, batch_first=True).to(dtype="float64")

    def both(x):
        y = attention(x, x, x, key_padding_mask=HIDDEN)[0]
        return rl.stack(lstm(y[:, 0], (y[:, 1], y[:, 2])))

    first, arrays = scalar(both), operands([(2, 4, 4)])
    assert_matches_finite_differences(first, arrays)
    assert_matches_finite_differences(scalar(gradient_of(first)), arrays)


def test_a_query_that_sees_nothing_gives_no_nan():
    layer, x = nn.MultiheadAttention(4, 2), rl.ones((3, 1, 4))
    out, weights = layer(x, x, x, key_padding_mask=np.ones((1, 3), bool))
    assert (weights.sum().item(), out.sum().backward().norm().isfinite().item()) == (0, True)


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "bias": False}])
@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"key_padding_mask": HIDDEN},
        {"attn_mask": np.eye(3, 4, dtype=bool)},
        {"attn_mask": operands([(4, 3, 4)], "float32")[0]},
    ],
)
def test_attention_agrees_with_pytorch(options, masks):
    torch = pytest.importorskip("torch")
    ours, theirs = (x.MultiheadAttention(6, 2, **options) for x in (nn, torch.nn))
    ours.load_state_dict({k: v.numpy() for k, v in theirs.state_dict().items()})
    arrays = operands([(2, 3, 6), (2, 4, 6), (2, 4, 6)], "float32")
    arrays = arrays if options else [x.swapaxes(0, 1) for x in arrays]
    expected = theirs(*map(torch.tensor, arrays), **{k: torch.tensor(x) for k, x in masks.items()})
    for found, wanted in zip(ours(*arrays, **masks), expected, strict=True):
        np.testing.assert_allclose(found, wanted.detach(), atol=1e-5)
