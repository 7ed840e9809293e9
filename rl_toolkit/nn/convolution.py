"""Convolutions and pooling. Images have shape (batch, channels, height, width)."""

import math

import numpy as np

from rl_toolkit.autodiff.functions import conv2d, pad, stack
from rl_toolkit.autodiff.tensor import Tensor, full, where
from rl_toolkit.nn import init
from rl_toolkit.nn.module import Module, Parameter, positive_size

Pair = int | tuple[int, int]


def _pair(name: str, value: Pair, least: int = 1) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(isinstance(n, int | np.integer) and n >= least for n in pair):
        raise ValueError(
            f"`{name}` must be one or two whole numbers from {least} up, not {value!r}."
        )
    return int(pair[0]), int(pair[1])


class Conv2d(Module):
    """A 2-D convolution from (batch, in_channels, H, W) to (batch, out_channels, H', W').

    A side of length n becomes (n + 2 * padding - kernel_size) // stride + 1.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the kernel, as a number or a pair.
        stride: The step between kernel positions, as a number or a pair.
        padding: The zeros added on each side, as a number or a pair.
        bias: Whether each output channel has a learned shift.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        *,
        bias: bool = True,
    ) -> None:
        self.in_channels = positive_size("in_channels", in_channels)
        self.out_channels = positive_size("out_channels", out_channels)
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.stride = _pair("stride", stride)
        self.padding = _pair("padding", padding, least=0)
        shape = (out_channels, in_channels, *self.kernel_size)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = Parameter(init.uniform(shape, -bound, bound))
        self.bias = Parameter(init.uniform((out_channels,), -bound, bound)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = conv2d(x, self.weight, self.stride, self.padding)
        return y if self.bias is None else y + self.bias.reshape(-1, 1, 1)


class Conv1d(Module):
    """A 1-D convolution from (batch, in_channels, L) to (batch, out_channels, L').

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The length of the kernel.
        stride: The step between kernel positions.
        padding: The zeros added at each end.
        bias: Whether each output channel has a learned shift.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        *,
        bias: bool = True,
    ) -> None:
        self.in_channels = positive_size("in_channels", in_channels)
        self.out_channels = positive_size("out_channels", out_channels)
        self.kernel_size = positive_size("kernel_size", kernel_size)
        self.stride, self.padding = positive_size("stride", stride), _pair("padding", padding, 0)[0]
        bound = 1 / math.sqrt(in_channels * kernel_size)
        self.weight = Parameter(
            init.uniform((out_channels, in_channels, kernel_size), -bound, bound)
        )
        self.bias = Parameter(init.uniform((out_channels,), -bound, bound)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        shortest = self.kernel_size - 2 * self.padding
        if x.ndim != 3 or x.shape[1] != self.in_channels or x.shape[2] < shortest:
            raise ValueError(
                f"This convolution takes (batch, {self.in_channels}, length), with a length from "
                f"{max(shortest, 1)}, but got {x.shape}."
            )
        weight = self.weight[:, :, None]
        y = conv2d(x[:, :, None], weight, (1, self.stride), (0, self.padding))[:, :, 0]
        return y if self.bias is None else y + self.bias[:, None]


class _Pool2d(Module):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.stride = _pair("stride", kernel_size if stride is None else stride)
        self.padding = _pair("padding", padding, least=0)
        if any(2 * p > k for p, k in zip(self.padding, self.kernel_size, strict=True)):
            raise ValueError(
                f"`padding` must be at most half of {self.kernel_size}, not {padding}."
            )

    def _windows(self, x: Tensor) -> Tensor:
        """Return the pixels of each window, stacked along a new first axis."""
        (height, width), (down, across) = self.kernel_size, self.stride
        if x.ndim < 3 or x.shape[-2] < height or x.shape[-1] < width:
            raise ValueError(f"Pooling needs images of at least {height}x{width}, not {x.shape}.")
        rows, columns = x.shape[-2] - height + 1, x.shape[-1] - width + 1
        offsets = np.ndindex(height, width)
        return stack([x[..., i : i + rows : down, j : j + columns : across] for i, j in offsets])


class MaxPool2d(_Pool2d):
    """Takes the maximum of each window of images (..., H, W). Ties share the gradient.

    Args:
        kernel_size: The size of a window, as a number or a pair.
        stride: The step between windows, by default `kernel_size`.
        padding: The border added on each side, which is never the maximum.
    """

    def forward(self, x: Tensor) -> Tensor:
        if any(self.padding):
            inside = pad(full(x.shape[-2:], True, bool, x.device), self.padding)
            x = where(inside, pad(x, self.padding), -math.inf)
        return self._windows(x).max(0)


class AvgPool2d(_Pool2d):
    """Takes the mean of each window of images (..., H, W).

    Args:
        kernel_size: The size of a window, as a number or a pair.
        stride: The step between windows, by default `kernel_size`.
        padding: The zeros added on each side, which count in the mean.
    """

    def forward(self, x: Tensor) -> Tensor:
        return self._windows(pad(x, self.padding)).mean(0)
