"""Turns an environment's observations into a network's input, inside the compiled program."""

import math
from typing import Any

import numpy as np

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.autodiff.functions import concatenate, flatten, one_hot
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.envs.spaces import MASK_KEY, Space
from rl_toolkit.errors import InputError
from rl_toolkit.nn import Module
from rl_toolkit.program.ir import FLOAT32, FLOAT64, Shape

MAX_INPUTS = 10_000_000
VECTOR = "vector"


class Standardizer(Module):
    """Keeps the mean and variance of every batch that it has seen in train mode."""

    def __init__(self, shape: Shape) -> None:
        self.count = Variable(0, FLOAT64)
        self.mean = Variable(np.zeros(shape))
        self.var = Variable(np.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        x = x.astype(FLOAT64)
        if self.training:
            share, shift = len(x) / (self.count + len(x)), x.mean(0) - self.mean
            self.var.assign((1 - share) * (self.var + share * shift**2) + share * x.var(0))
            self.mean.assign(self.mean + share * shift)
            self.count.assign(self.count + len(x))
        return ((x - self.mean) / (self.var + 1e-8).sqrt()).clip(-10, 10)


def _image_layout(space: Space, setting: str) -> str | None:
    """Where an image has its channels, or None for anything that is treated as a vector."""
    shape = space.shape
    if space.kind != "box" or setting == "flat" or not math.prod(shape):
        return None
    if len(shape) == 2 and space.pixels and min(shape) >= 16:
        return "channels_first"
    if len(shape) not in (3, 4) or (len(shape) == 4 and not space.pixels):
        return None
    first, middle, last = shape[-3:]
    if setting != "auto":
        return setting
    if first == last:
        raise InputError(
            f"Observations of shape {shape} could have their channels first or last. Set "
            "`image_layout` to channels_first or channels_last, or to flat if they are no images."
        )
    return (
        "channels_last"
        if first == middle or (middle != last and last < first)
        else "channels_first"
    )


def _image_shape(shape: Shape, layout: str) -> Shape:
    if layout == "channels_last":
        return (math.prod(shape[:-3]) * shape[-1], *shape[-3:-1])
    return (math.prod(shape[:-2]), *shape[-2:])


class Encoder(Module):
    """Gives float32: images as (batch, channels, height, width), and all else as one vector.

    With more than one of those, it gives a dict of the images by key, and "vector".
    """

    def __init__(self, space: Space | None, config: DQNConfig) -> None:
        self.space = space
        parts: list[tuple[str | None, Space, str | None, Standardizer | None]] = []
        shapes: dict[str, Shape] = {}
        leaves = list(space.leaves()) if space else []
        if sum(sum(x.sizes) or math.prod(x.shape) for _, x in leaves) > MAX_INPUTS:
            raise InputError(f"Observations may have at most {MAX_INPUTS:,} inputs once encoded.")
        for path, leaf in leaves:
            layout = _image_layout(leaf, config.image_layout)
            name = None if path[:1] == (MASK_KEY,) and len(leaves) > 1 else VECTOR
            if name and layout:
                name = ".".join(map(str, path))
                name += "_image" * (name == VECTOR)
                shapes[name] = _image_shape(leaf.shape, layout)
            elif name:
                width = sum(leaf.sizes) or math.prod(leaf.shape)
                shapes[name] = (shapes.get(name, (0,))[0] + width,)
            scaled = (
                config.normalize_obs
                and leaf.kind == "box"
                and name
                and not (layout and leaf.pixels)
            )
            parts.append((name, leaf, layout, Standardizer(leaf.shape) if scaled else None))
        self._parts = tuple(part[:3] for part in parts)
        self.statistics = tuple(part[3] for part in parts)
        self._shapes = tuple(shapes.items())

    @property
    def shapes(self) -> Any:
        """The shape of one input, or a dict of them."""
        return self._shapes[0][1] if len(self._shapes) == 1 else dict(self._shapes)

    def forward(self, obs: Any) -> Any:
        if self.space is None:
            return obs if obs.dtype == FLOAT32 else obs.astype(FLOAT32)
        inputs: dict[str, list[Tensor]] = {}
        for x, (name, leaf, layout), standardize in zip(
            self.space.split(obs), self._parts, self.statistics, strict=True
        ):
            if not x.ndim or x.shape[1:] != leaf.shape:
                raise InputError(
                    f"Expected a batch of observations in {leaf}, but got shape {x.shape}."
                )
            if name is not None:
                x = standardize(x) if standardize else x
                inputs.setdefault(name, []).extend(
                    [_image(x, leaf, layout)] if layout else _vectors(x, leaf)
                )
        joined = {
            name: xs[0] if len(xs) == 1 else concatenate(xs, 1) for name, xs in inputs.items()
        }
        return next(iter(joined.values())) if len(joined) == 1 else joined


def _image(x: Tensor, space: Space, layout: str) -> Tensor:
    x = x.astype(FLOAT32) * (1 / 255) if space.pixels else x.astype(FLOAT32)
    if layout == "channels_last":
        x = x.transpose(*range(x.ndim - 3), -1, -3, -2)
    return x.reshape(len(x), *_image_shape(space.shape, layout))


def _vectors(x: Tensor, space: Space) -> list[Tensor]:
    x = flatten(x)
    if space.kind != "discrete":
        return [x.astype(FLOAT32)]
    offsets = [x[:, i] - start for i, start in enumerate(space.starts)]
    for offset, size in zip(offsets, space.sizes, strict=True):
        ensure((offset >= 0) & (offset < size), InputError, f"An observation is outside {space}.")
    return [
        one_hot(offset, n).astype(FLOAT32) for offset, n in zip(offsets, space.sizes, strict=True)
    ]
