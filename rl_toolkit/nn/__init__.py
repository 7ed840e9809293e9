"""Layers and losses, with PyTorch's names and argument order."""

from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.nn import init
from rl_toolkit.nn.activations import (
    ELU,
    GELU,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from rl_toolkit.nn.attention import MultiheadAttention
from rl_toolkit.nn.convolution import AvgPool2d, Conv1d, Conv2d, MaxPool2d
from rl_toolkit.nn.layers import (
    Dropout,
    Embedding,
    Flatten,
    Identity,
    Linear,
    NoisyLinear,
    Sequential,
)
from rl_toolkit.nn.losses import cross_entropy, huber_loss, l1_loss, mse_loss
from rl_toolkit.nn.module import Module, Parameter
from rl_toolkit.nn.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from rl_toolkit.nn.recurrent import GRUCell, LSTMCell

__all__ = [
    "ELU",
    "GELU",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "Identity",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool2d",
    "Module",
    "MultiheadAttention",
    "NoisyLinear",
    "Parameter",
    "RandomStream",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "cross_entropy",
    "huber_loss",
    "init",
    "l1_loss",
    "mse_loss",
]
