"""One table of tensor operations, for the derivative checks and for every back end."""

import numpy as np

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.autodiff.functions import conv2d, pad

ROWS = np.array([[2, 0], [2, -1]])
M, V, IMAGE = (3, 19), (19,), (2, 3, 7, 6)

# name: (function, operand shapes, the NumPy function if it is spelled otherwise)
OPERATIONS = {
    "arithmetic": (lambda x, y: (x + y) * (2 - x) / (y * y + 1) - (-y), [M, V], None),
    "power": (lambda x, y: (x * x + 1) ** y + x**3 + 2.0**y, [M, V], None),
    "modulo": (lambda x, y: x % 0.75 + x // 0.5 + x % y, [M, V], None),
    "abs": (lambda x: abs(x) * x, [M], None),
    "relu": (lambda x: x.relu() * x, [M], lambda x: np.maximum(x, 0) * x),
    "sqrt": (lambda x: (x * x + 1).sqrt(), [M], lambda x: np.sqrt(x * x + 1)),
    "exp": (lambda x: x.exp(), [M], np.exp),
    "log": (lambda x: (x * x + 0.1).log(), [M], lambda x: np.log(x * x + 0.1)),
    "tanh": (lambda x: x.tanh(), [M], np.tanh),
    "sigmoid": (lambda x: x.sigmoid(), [M], lambda x: 1 / (1 + np.exp(-x))),
    "sin": (lambda x: (5 * x).sin() + x.cos(), [M], lambda x: np.sin(5 * x) + np.cos(x)),
    "softplus": (lambda x: x.softplus(), [M], lambda x: np.logaddexp(x, 0)),
    "where": (
        lambda x, y: rl.where(x > y, x * x, y),
        [M, V],
        lambda x, y: np.where(x > y, x * x, y),
    ),
    "logic": (lambda x: x * x * ((x <= 0.5) & ~(x < -1) | (x != x)), [M], None),
    "extremes": (
        lambda x, y: rl.maximum(x, y) * rl.minimum(x, 0.3),
        [M, V],
        lambda x, y: np.maximum(x, y) * np.minimum(x, 0.3),
    ),
    "clip": (lambda x: x.clip(-0.5, 0.7) * x, [M], None),
    "softmax": (lambda x: x.softmax(0), [M], lambda x: np.exp(x) / np.exp(x).sum(0)),
    "log_softmax": (lambda x: x.log_softmax(), [V], lambda x: x - np.log(np.exp(x).sum())),
    "logsumexp": (lambda x: x.logsumexp(1), [M], lambda x: np.log(np.exp(x).sum(1))),
    "moments": (lambda x: x.mean((0, 2)).sum() * x.var(axis=1), [IMAGE], None),
    "long sum": (lambda x: (x * x).mean(), [(1100,)], None),
    "max": (lambda x: x.max(1, keepdims=True) * x.min(0), [M], None),
    "argmax": (lambda x: x * x * x.argmax(0) + x.argmax() * x.flatten().argmin(), [M], None),
    "argsort": (lambda x: x * x * x.argsort(0) + x * x.argsort(), [M], None),
    "sort": (lambda x: x.sort(0) * x.sort(), [M], lambda x: np.sort(x, 0) * np.sort(x)),
    "sign": (lambda x: x.sign() * x * x, [M], lambda x: np.sign(x) * x * x),
    "swapaxes": (lambda x: x.swapaxes(0, -2) ** 2, [IMAGE], None),
    "split": (
        lambda x: rl.split(x, 3)[1] * rl.split(x, [1, 2], axis=1)[1],
        [M],
        lambda x: np.split(x, 3)[1] * np.split(x, [1, 2], axis=1)[1],
    ),
    "einsum": (
        lambda x, y: rl.einsum("bchw,wc->hb", x, y),
        [IMAGE, (6, 3)],
        lambda x, y: np.einsum("bchw,wc->hb", x, y),
    ),
    "cumsum": (lambda x: x.cumsum(1) * x.cumsum(0), [M], None),
    "layout": (lambda x: x.transpose(2, 0, 3, 1).reshape(14, -1) ** 2, [IMAGE], None),
    "slices": (lambda x: x[::-1, None, 1:, ..., ::2] * x[1, 0, 0, :3], [IMAGE], None),
    "join": (
        lambda x, y: rl.concatenate([x, rl.stack([y, y * y])]) ** 2,
        [M, V],
        lambda x, y: np.concatenate([x, np.stack([y, y * y])]) ** 2,
    ),
    "rows": (lambda x: x[ROWS] ** 2, [M], None),
    "fancy": (
        lambda x: x[:, ROWS, 1].sum() * x[1, :, ROWS] * x[:, ROWS, :, [0, 1]].sum(),
        [IMAGE],
        None,
    ),
    "along": (
        lambda x: rl.take_along_axis(x, ROWS, 1) ** 2,
        [(2, 5)],
        lambda x: np.take_along_axis(x, ROWS, 1) ** 2,
    ),
    "cast": (lambda x: x * x * x.astype("int32") + x.astype("float64"), [M], None),
    "matmul": (lambda x, y: x @ y, [(13, 7), (7, 70)], None),
    "narrow matmul": (lambda x, y: x @ y.T, [(35, 9), (2, 9)], None),
    "batched matmul": (lambda x, y: x @ y, [(2, 1, 3, 4), (3, 4, 5)], None),
    "vector matmul": (lambda x, y: (x @ y) @ x * (y @ y), [M, V], None),
    "0-d": (lambda x, y: (x * y * x).sum(), [(), ()], None),
    "empty": (
        lambda x, y: (x @ y).sum(0) + (x.T @ x).sum(0) @ y + y.sum(0) ** 2,
        [(0, 3), (3, 2)],
        None,
    ),
    "conv": (
        lambda x, w: conv2d(x, w, (2, 1), (1, 0)),
        [IMAGE, (5, 3, 3, 2)],
        lambda x, w: convolve(x, w),
    ),
    "max pool": (lambda x: nn.MaxPool2d(2)(x) ** 2, [IMAGE], lambda x: blocks(x).max((3, 5)) ** 2),
    "mean pool": (
        lambda x: nn.AvgPool2d(2)(x) ** 2,
        [IMAGE],
        lambda x: blocks(x).mean((3, 5)) ** 2,
    ),
    "pad": (lambda x: pad(x, (1, 2)) ** 2, [M], lambda x: np.pad(x, [(1, 1), (2, 2)]) ** 2),
}


def blocks(x):
    return x[:, :, :6].reshape(2, 3, 3, 2, 3, 2)


def convolve(x, w):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, ::2]
    return np.einsum("bchwij,ocij->bohw", patches, w)


def operands(shapes, dtype="float64", seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).astype(dtype) for shape in shapes]


def scalar(function):
    """A scalar whose gradient has every element of the function's result in it."""

    def weighted(*xs):
        y = function(*xs)
        return (y * np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype)).sum()

    return weighted


def gradient_of(function):
    """A function for all of a scalar function's derivatives, in one vector."""

    def gradient(*xs):
        parts = rl.vjp(function, *xs)[1](1.0)
        return rl.concatenate([part.reshape(part.size) for part in parts])

    return gradient


def assert_matches_finite_differences(function, arrays):
    directions = operands([x.shape for x in arrays], seed=1)
    slope = gradient_of(function)(*arrays).numpy() @ np.concatenate([d.ravel() for d in directions])
    ahead, behind = (
        function(*(rl.tensor(x + step * d) for x, d in zip(arrays, directions, strict=True))).item()
        for step in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-6)
