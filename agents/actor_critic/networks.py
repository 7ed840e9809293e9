"""The built-in actor-critic network. It is an ordinary module, as a user's own would be."""

import math

import numpy as np

from rl_toolkit import nn
from rl_toolkit.agents.builder import built_in_network
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.convolutions import convolutions
from rl_toolkit.agents.encoders import InputShapes
from rl_toolkit.agents.heads import head_of
from rl_toolkit.agents.layers import LinearLayers
from rl_toolkit.agents.networks import (
    BuiltInNetwork,
    Features,
    built_in_features,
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


class Embeddings(nn.Module):
    """Embeds a state, and a state with an action, which is trained to predict the next state's.

    These are the state-action learned embeddings (SALE) of TD7: Fujimoto et al., "For SALE", 2023.
    A reward is one number, but a next state is many, so they learn much sooner than a critic what
    an action does. They also leave out the parts of an observation that cannot be predicted.
    """

    def __init__(self, n_features: int, action_width: int, size: int, linear: LinearLayers) -> None:
        def network(inputs: int) -> nn.Module:
            hidden = linear.make(inputs, 2 * size, noisy=False)
            return nn.Sequential(hidden, nn.ELU(), linear.make(2 * size, size, noisy=False))

        self.state, self.state_action = network(n_features), network(size + action_width)

    def of_state(self, features: Tensor) -> Tensor:
        """Return the embedding, at a fixed mean magnitude so that it cannot shrink to nothing."""
        z: Tensor = self.state(features.detach())
        return z / abs(z).mean(1, keepdims=True).clip(min=1e-8)

    def of_action(self, features: Tensor, action: Tensor) -> Tensor:
        z: Tensor = self.state_action(concatenate([self.of_state(features), action], 1))
        return z


@built_in_network.register(ContinuousCodec)
class ActorCriticNetwork(BuiltInNetwork):
    """A policy and several critics, over one feature extractor that only the critics train.

    With `embeddings`, the policy's input ends with the state's embedding, and the critics' features
    end with that of the state and the action.
    """

    embeddings: Embeddings | None = None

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
            self.features, width = built_in_features(shapes, for_image, linear)
        action_width = actions.size + actions.n
        if config.embedding_size:
            self.embeddings = Embeddings(width, action_width, config.embedding_size, linear)
            width += config.embedding_size
        hidden = _DEFAULT_WIDTHS if config.net_arch is None else config.net_arch
        widths = [width, *(hidden if config.policy_arch is None else config.policy_arch)]
        self.policy = nn.Sequential(
            linear.stack(widths, noisy=False),
            linear.make(widths[-1], policy_width(actions, config), noisy=False),
        )
        widths, outputs = [width + action_width, *hidden], head_of(config).shape
        self.critics = tuple(Critic(widths, outputs, linear) for _ in range(config.n_critics))
        if config.max_entropy:
            self.log_temperature = nn.Parameter(np.zeros((), np.float32))
