"""The dense layers that all built-in networks are made of."""

import itertools
from collections.abc import Callable, Sequence

from rl_toolkit import nn, resources
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import is_large
from rl_toolkit.errors import InputError
from rl_toolkit.nn.activations import ExactGELU
from rl_toolkit.program.ir import Shape

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "gelu_exact": ExactGELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
}
_DEFAULT_WIDTH = 64


class LinearLayers:
    """Creates a network's dense layers, and refuses one that would exceed the limit on weights."""

    def __init__(self, config: DQNConfig, max_parameters: int) -> None:
        self._config, self._limit, self._weights = config, max_parameters, 0

    @property
    def first_width(self) -> int:
        """The width of the first hidden layer, which the layers of a set's rows also have."""
        return (self._config.net_arch or (_DEFAULT_WIDTH,))[0]

    def reserve(self, inputs: int, outputs: int) -> None:
        self._weights += inputs * outputs
        if self._weights > self._limit:
            raise InputError(
                f"A layer of {inputs:,} by {outputs:,} makes the network too large. Lower "
                "`net_arch`."
            )
        # Four bytes for each weight, and for each of the default optimizer's two moments.
        what = f"A network with a layer of {inputs:,} by {outputs:,}"
        resources.require_memory(12 * self._weights, what, "Lower `net_arch`.")

    def reserve_convolutions(self, images: Sequence[Shape]) -> None:
        kernel, filters = self._config.conv_kernel, self._config.conv_filters
        for channels, *sides in itertools.filterfalse(is_large, images):
            self.reserve(channels * min(kernel, *sides) ** 2, filters)

    def make(self, inputs: int, outputs: int, noisy: bool) -> nn.Module:
        self.reserve(inputs, outputs)
        if noisy:
            return nn.NoisyLinear(inputs, outputs, self._config.noisy_sigma)
        return nn.Linear(inputs, outputs)

    def stack(self, widths: list[int], noisy: bool) -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(widths):
            layers += self.make(inputs, outputs, noisy), *self.nonlinearity(outputs)
        return nn.Sequential(*layers)

    def nonlinearity(self, width: int) -> list[nn.Module]:
        """Return the layers that follow a dense one: any LayerNorm, and the activation."""
        norm: list[nn.Module] = [nn.LayerNorm(width)] if self._config.layer_norm else []
        return [*norm, ACTIVATIONS[self._config.activation]()]
