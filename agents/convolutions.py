"""The convolutional networks that extract features from images."""

import math

import numpy as np

from rl_toolkit import nn
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import is_large
from rl_toolkit.autodiff.functions import concatenate, conv2d
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor, arange
from rl_toolkit.program.ir import Shape


class ChannelNorm(nn.Module):
    """LayerNorm over the channels of each pixel."""

    def __init__(self, channels: int) -> None:
        self.weight = nn.Parameter(np.ones((channels, 1, 1), np.float32))
        self.bias = nn.Parameter(np.zeros((channels, 1, 1), np.float32))

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(1, keepdims=True)
        factor = 1 / ((centred * centred).mean(1, keepdims=True) + 1e-5).sqrt()
        return centred * factor * self.weight + self.bias


class RandomShift(nn.Module):
    """Moves each image by up to `pixels` along both axes in train mode, and repeats its border.

    A network then overfits less to the noise in each return. This is the data augmentation of
    DrQ: Kostrikov, Yarats and Fergus, "Image augmentation is all you need", 2021. Targets are
    computed in eval mode, so it adds no variance to them.
    """

    def __init__(self, pixels: int) -> None:
        self.pixels = pixels
        self.stream = RandomStream()

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        down, across = self.stream.integers(-self.pixels, self.pixels + 1, (2, len(x), 1))
        rows = _shifted(x.reshape(-1, *x.shape[2:]), down[:, None].broadcast_to((*x.shape[:2], 1)))
        # Columns are moved as the rows of a transposed image, since long rows are copied fastest.
        return _shifted(rows.reshape(x.shape).transpose(0, 3, 1, 2), across).transpose(0, 2, 3, 1)


def _shifted(x: Tensor, by: Tensor) -> Tensor:
    """Return `x[i, j + by[i]]` for all i and j. Past either end, the row at that end repeats."""
    n, length, *rest = x.shape
    rows = (arange(length, x.device) + by.reshape(n, 1)).clip(0, length - 1)
    return take_rows(x.reshape(-1, *rest), arange(n, x.device)[:, None] * length + rows)


class DifferenceConv2d(nn.Conv2d):
    """Convolves the differences between neighbouring channels, followed by the last channel.

    In a stack of frames these show what moves, and in a colour image they separate hue from
    brightness. Nothing is lost, but the network need not learn to cancel the background first.
    The differences are multiplied by `GAIN`, since those of a small, moving object are faint.
    With a much larger gain, they would drown out the objects that stand still.
    """

    GAIN = 4

    def forward(self, x: Tensor) -> Tensor:
        # Differences of the weights give the same result, and are far fewer than those of pixels.
        on_differences, on_last = self.weight[:, :-1] * self.GAIN, self.weight[:, -1:]
        added = concatenate([on_last * 0, on_differences], 1)
        y = conv2d(x, added + concatenate([-on_differences, on_last], 1), self.stride, self.padding)
        return y if self.bias is None else y + self.bias.reshape(-1, 1, 1)


# The kind, filters, kernel size and stride of each layer, for each value of `cnn`.
_LAYERS = {
    "nature": [(nn.Conv2d, 32, 8, 4), (nn.Conv2d, 64, 4, 2), (nn.Conv2d, 64, 3, 1)],
    "compact": [(DifferenceConv2d, 16, 6, 3), (nn.Conv2d, 32, 3, 2)],
}


def convolutions(shape: Shape, config: DQNConfig) -> tuple[nn.Module, int]:
    """Return the network of `cnn` for a large image or MinAtar's for a small one, and its width."""
    channels, *sides = shape
    small = nn.Conv2d, config.conv_filters, min(config.conv_kernel, *sides), 1
    layers: list[nn.Module] = []
    if is_large(shape) and config.random_shift:
        layers.append(RandomShift(config.random_shift))
    if is_large(shape) and config.cnn == "compact":
        layers.append(nn.AvgPool2d(2))
        sides = [side // 2 for side in sides]
    for kind, filters, kernel, stride in _LAYERS[config.cnn] if is_large(shape) else [small]:
        layers.append(kind(channels, filters, kernel, stride))
        if config.conv_norm:
            layers.append(ChannelNorm(filters))
        layers.append(nn.ReLU())
        channels, sides = filters, [(side - kernel) // stride + 1 for side in sides]
    return nn.Sequential(*layers, nn.Flatten()), channels * math.prod(sides)
