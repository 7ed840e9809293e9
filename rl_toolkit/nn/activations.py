"""Activation functions as modules."""

import math

from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.nn.module import Module


class ReLU(Module):
    """max(x, 0), element by element."""

    def forward(self, x: Tensor) -> Tensor:
        return x.relu()


class Tanh(Module):
    """tanh(x), element by element."""

    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()


class Sigmoid(Module):
    """1 / (1 + exp(-x)), element by element."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()


class SiLU(Module):
    """x sigmoid(x), element by element."""

    def forward(self, x: Tensor) -> Tensor:
        return x * x.sigmoid()


class Softplus(Module):
    """log(1 + exp(x)), element by element."""

    def forward(self, x: Tensor) -> Tensor:
        return x.softplus()


class GELU(Module):
    """x Φ(x), element by element, in the form that PyTorch calls `approximate="tanh"`."""

    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


class ExactGELU(Module):
    """x times the normal distribution function, which is PyTorch's default form."""

    def forward(self, x: Tensor) -> Tensor:
        # Abramowitz and Stegun's 26.2.17 gives the tail to within 7.5e-8.
        positive = x > 0
        t = 1 / (1 + 0.2316419 * where(positive, x, -x))
        series = 0.319381530 + t * (
            -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
        )
        tail = (-0.5 * x * x).exp() * t * series / math.sqrt(2 * math.pi)
        return x * where(positive, 1 - tail, tail)


class LeakyReLU(Module):
    """x where that is positive, and else `negative_slope` times x."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return where(x > 0, x, x * self.negative_slope)


class ELU(Module):
    """x where that is positive, and else `alpha` (exp(x) - 1)."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return where(x > 0, x, self.alpha * (x.clip(max=0).exp() - 1))


class Softmax(Module):
    """exp(x), scaled to sum to 1 along the axis `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.dim)
