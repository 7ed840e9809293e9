"""The built-in actor-critic network. It is an ordinary module, as a user's own would be."""

import math

import numpy as np

from rl_toolkit import nn
from rl_toolkit.agents.builder import built_in_network
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import InputShapes
from rl_toolkit.agents.heads import head_of
from rl_toolkit.agents.networks import (
    BuiltInNetwork,
    Features,
    LinearLayers,
    built_in_features,
    convolutions,
    images_among,
    output_width,
)
from rl_toolkit.autodiff.functions import concatenate
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.program.ir import Shape

_IMAGE_WIDTH = 128  # The features that the policy and the critics get from each image.
_DEFAULT_WIDTHS = 64, 64


def policy_width(actions: ContinuousCodec, config: DQNConfig) -> int:
    """Return the number of a policy's outputs. `policy.outputs_for` explains their order."""
    per_choice = actions.size * (2 if config.max_entropy else 1)
    return actions.n + max(actions.n, 1) * per_choice


class Critic(nn.Module):
    """Maps features and an action to the outputs of a head, shape (batch, *head.shape)."""

    def __init__(self, widths: list[int], outputs: Shape, linear: LinearLayers) -> None:
        self.hidden = linear.stack(widths, noisy=False)
        self.output = linear.make(widths[-1], math.prod(outputs), noisy=False)
        self.outputs = outputs

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        y: Tensor = self.output(self.hidden(concatenate([features, action], 1)))
        return y.reshape(len(y), *self.outputs)


@built_in_network.register(ContinuousCodec)
class ActorCriticNetwork(BuiltInNetwork):
    """A policy and several critics, over one feature extractor that only the critics train."""

    def __init__(
        self,
        actions: ContinuousCodec,
        shapes: InputShapes,
        config: DQNConfig,
        features: Features | None,
        max_parameters: int,
    ) -> None:
        linear = LinearLayers(config, max_parameters)

        def for_image(shape: Shape) -> tuple[nn.Module, int]:
            # The bottleneck of DrQ-v2: Yarats et al., "Mastering visual continuous control", 2022.
            layers, width = convolutions(shape, config)
            narrow = linear.make(width, _IMAGE_WIDTH, noisy=False)
            return nn.Sequential(
                layers, narrow, nn.LayerNorm(_IMAGE_WIDTH), nn.Tanh()
            ), _IMAGE_WIDTH

        if features:
            self.features = features(shapes)
            width = output_width(self.features, shapes)
        else:
            linear.reserve_convolutions(images_among(shapes))
            self.features, width = built_in_features(shapes, for_image)
        hidden = _DEFAULT_WIDTHS if config.net_arch is None else config.net_arch
        widths = [width, *(hidden if config.policy_arch is None else config.policy_arch)]
        self.policy = nn.Sequential(
            linear.stack(widths, noisy=False),
            linear.make(widths[-1], policy_width(actions, config), noisy=False),
        )
        widths, outputs = [width + actions.size + actions.n, *hidden], head_of(config).shape
        self.critics = tuple(Critic(widths, outputs, linear) for _ in range(config.n_critics))
        if config.max_entropy:
            self.log_temperature = nn.Parameter(np.zeros((), np.float32))
