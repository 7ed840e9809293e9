"""The built-in Q-networks. They are ordinary modules, as a user's own network would be."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rl_toolkit import nn
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.convolutions import convolutions
from rl_toolkit.agents.encoders import Encoded, InputShapes, is_large
from rl_toolkit.agents.heads import head_of
from rl_toolkit.agents.layers import LinearLayers
from rl_toolkit.agents.recurrent import CoreState, RecurrentCore
from rl_toolkit.agents.set_features import SetFeatures, sets_among
from rl_toolkit.aliases import released_names
from rl_toolkit.autodiff.functions import concatenate
from rl_toolkit.autodiff.tensor import Tensor, arange, tensor
from rl_toolkit.errors import InputError
from rl_toolkit.nn.module import inference
from rl_toolkit.program.ir import Shape

# Maps the input's shape, or a dict of shapes, to a module that returns (batch, width).
Features = Callable[[Any], nn.Module]
MAX_PARAMETERS = 500_000_000
_DEFAULT_RNN_WIDTH = 64  # The recurrent layer's width in a network without hidden layers.


class DictFeatures(nn.Module):
    """Applies one module per key of the input, and concatenates their outputs."""

    def __init__(self, branches: dict[str, nn.Module]) -> None:
        self.keys = tuple(branches)
        self.branches = tuple(branches.values())

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        branches = zip(self.keys, self.branches, strict=True)
        return concatenate([branch(x[key]) for key, branch in branches], 1)


def built_in_features(
    shapes: InputShapes, for_image: Callable[[Shape], tuple[nn.Module, int]], linear: LinearLayers
) -> tuple[nn.Module, int]:
    """Return a feature extractor and its width. `for_image` makes the two for one image."""
    sets, others = sets_among(shapes)
    if sets:
        features = SetFeatures(sets, *built_in_features(others, for_image, linear), linear)
        return features, features.width
    if isinstance(shapes, dict):
        parts = [built_in_features(x, for_image, linear) for x in shapes.values()]
        branches = {key: module for key, (module, _) in zip(shapes, parts, strict=True)}
        return DictFeatures(branches), sum(width for _, width in parts)
    return for_image(shapes) if len(shapes) == 3 else (nn.Identity(), shapes[0])


def output_width(features: nn.Module, shapes: InputShapes) -> int:
    def blank(shape: Shape) -> Tensor:
        return tensor(np.zeros((2, *shape), np.float32), device=features.device)

    if not isinstance(features, nn.Module):
        raise InputError(f"`features` must return an nn.Module, not {type(features).__name__}.")
    x = {k: blank(x) for k, x in shapes.items()} if isinstance(shapes, dict) else blank(shapes)
    with inference():
        out = features(x)
    if not isinstance(out, Tensor) or out.ndim != 2:
        raise InputError(f"`features` must give (batch, width), not {getattr(out, 'shape', out)}.")
    return out.shape[1]


def images_among(shapes: InputShapes) -> list[Shape]:
    each = shapes.values() if isinstance(shapes, dict) else [shapes]
    return [shape for shape in each if len(shape) == 3]


def _default_widths(images: Sequence[Shape], config: DQNConfig) -> tuple[int, ...]:
    if not images:
        return 64, 64
    return (512,) if config.cnn == "nature" and any(map(is_large, images)) else (128,)


class BuiltInNetwork(nn.Module):
    """A network that the settings describe, unlike one of the user's own."""

    features: nn.Module


class QNetwork(BuiltInNetwork):
    """A feature extractor, hidden layers, and the head's outputs for each action.

    `core` creates the recurrent layer, given the width of its input and of its state.
    """

    def __init__(
        self,
        shapes: InputShapes,
        n_actions: int,
        config: DQNConfig,
        features: Features | None = None,
        max_parameters: int = MAX_PARAMETERS,
        core: Callable[[int, int], RecurrentCore] | None = None,
    ) -> None:
        linear = LinearLayers(config, max_parameters)
        images = images_among(shapes)
        usual: tuple[int, ...] = ()
        if features:
            self.features = features(shapes)
            width = output_width(self.features, shapes)
        else:
            linear.reserve_convolutions(images)
            for_image = functools.partial(convolutions, config=config)
            self.features, width = built_in_features(shapes, for_image, linear)
            usual = _default_widths(images, config)
        widths = [width, *(usual if config.net_arch is None else config.net_arch)]
        # On plain vectors, the first layer stands in for features: it has no noise, and it comes
        # before the implicit head's fractions.
        n_early = int(bool(core or not (images or features)) and len(widths) > 1)
        self.encode = linear.stack(widths[: n_early + 1], noisy=False)
        if core:
            size = widths[1] if n_early else _DEFAULT_RNN_WIDTH
            linear.reserve(widths[n_early] + n_actions + size, 3 * size)
            self.core = core(widths[n_early], size)
            widths[n_early] = self.core.width
        self.implicit = config.head == "implicit"
        if self.implicit:
            self.cosines = linear.make(config.n_cosines, widths[n_early], noisy=False)
            self.n_cosines = config.n_cosines
        self.hidden = linear.stack(widths[n_early:], config.noisy)
        self.n_actions = n_actions
        self.per_action = () if self.implicit else head_of(config).shape
        size = math.prod(self.per_action)
        self.output = linear.make(widths[-1], n_actions * size, config.noisy)
        self.value = linear.make(widths[-1], size, config.noisy) if config.dueling else None

    def forward(self, x: Encoded, fractions: Tensor | None = None) -> Tensor:
        return self._values(self.encode(self.features(x)), fractions)

    def _values(self, h: Tensor, fractions: Tensor | None) -> Tensor:
        if fractions is not None:
            multiples = arange(self.n_cosines, h.device).astype(fractions.dtype)
            embedded = self.cosines((math.pi * fractions[:, :, None] * multiples).cos())
            h = h[:, None] * embedded.relu()
        h = self.hidden(h)
        out = self._by_action(self.output(h), self.n_actions)
        if self.value is None:
            return out
        # Wang et al., "Dueling network architectures for deep reinforcement learning", 2016.
        return self._by_action(self.value(h), 1) + out - out.mean(1, keepdims=True)

    def _by_action(self, y: Tensor, n: int) -> Tensor:
        return y.transpose(0, 2, 1) if self.implicit else y.reshape(len(y), n, *self.per_action)


class RecurrentQNetwork(QNetwork):
    """A `QNetwork` with a recurrent layer, which is called like a user's recurrent model."""

    def initial_state(self, n: int) -> CoreState:
        return self.core.initial_state(n)

    def forward(  # type: ignore[override]
        self, x: Encoded, state: CoreState, fractions: Tensor | None = None
    ) -> tuple[Tensor, CoreState]:
        h, state = self.core(self.encode(self.features(x)), state)
        return self._values(h, fractions), state

    def unroll(
        self, x: Encoded, state: CoreState, action_index: Tensor, fractions: Tensor | None = None
    ) -> Tensor:
        """Return the outputs along sequences. Every layer but the core sees them as one batch."""
        h = self.core.unroll(self.encode(self.features(x)), state, action_index)
        return self._values(h, fractions)

    def burn_in(
        self, x: Encoded, state: CoreState, action_index: Tensor, valid: Tensor
    ) -> CoreState:
        return self.core.burn_in(self.encode(self.features(x)), state, action_index, valid)


__getattr__ = released_names(__name__)
