"""Activation functions as modules."""

import math

from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.nn.module import Module


class ReLU(Module):
    """Applies max(x, 0) elementwise."""

    def forward(self, x: Tensor) -> Tensor:
        return x.relu()


class Tanh(Module):
    """Applies tanh(x) elementwise."""

    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()


class Sigmoid(Module):
    """Applies 1 / (1 + exp(-x)) elementwise."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()


class SiLU(Module):
    """Applies x * sigmoid(x) elementwise. This function is also called swish."""

    def forward(self, x: Tensor) -> Tensor:
        return x * x.sigmoid()


class Softplus(Module):
    """Applies log(1 + exp(x)) elementwise."""

    def forward(self, x: Tensor) -> Tensor:
        return x.softplus()


class GELU(Module):
    """Applies x * Φ(x) elementwise, in the form that PyTorch calls `approximate="tanh"`."""

    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


class ExactGELU(Module):
    """Applies x * Φ(x) with the exact normal distribution function, as PyTorch does by default."""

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
    """Applies x where x is positive, and `negative_slope` * x elsewhere."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return where(x > 0, x, x * self.negative_slope)


class ELU(Module):
    """Applies x where x is positive, and `alpha` * (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return where(x > 0, x, self.alpha * (x.clip(max=0).exp() - 1))


class Softmax(Module):
    """Applies exp(x), scaled to sum to 1 along the axis `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.dim)
