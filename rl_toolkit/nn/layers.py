"""Dense layers, and modules that arrange others."""

import math
from collections.abc import Iterator
from typing import Any

from numpy.typing import ArrayLike

from rl_toolkit.autodiff.context import context
from rl_toolkit.autodiff.functions import flatten, linear
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, where
from rl_toolkit.nn import init
from rl_toolkit.nn.module import Mode, Module, Parameter, positive_size


class Sequential(Module):
    """Calls the given `modules` in order. It can be indexed, and their paths are "0", "1", ..."""

    def __init__(self, *modules: Module) -> None:
        for i, module in enumerate(modules):
            if not isinstance(module, Module):
                raise TypeError(f"Sequential takes modules one by one, but got {module!r}.")
            setattr(self, str(i), module)

    def __iter__(self) -> Iterator[Module]:
        return iter([value for value in vars(self).values() if isinstance(value, Module)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def __setitem__(self, index: int, module: Module) -> None:
        setattr(self, str(range(len(self))[index]), module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class Identity(Module):
    """Returns its input unchanged."""

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """Merges all axes from `start_dim` on into one. By default the result is (batch, width)."""

    def __init__(self, start_dim: int = 1) -> None:
        self.start_dim = start_dim

    def forward(self, x: Tensor) -> Tensor:
        return flatten(x, self.start_dim)


class Linear(Module):
    """Applies x Wᵀ + b, from (..., in_features) to (..., out_features).

    `weight` has shape (out, in). The weight and the bias start uniform within ±1/√in.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether to add the learned vector b.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = positive_size("in_features", in_features)
        self.out_features = positive_size("out_features", out_features)
        bound = 1 / math.sqrt(in_features)
        self.weight = Parameter(init.uniform((out_features, in_features), -bound, bound))
        self.bias = Parameter(init.uniform((out_features,), -bound, bound)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class NoisyLinear(Module):
    """A linear layer with learned, factorised noise (NoisyNet; Fortunato et al., 2018).

    The noise is drawn anew for each call, and is off in eval mode.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        sigma: The initial scale of the noise, which is divided by √in_features.
    """

    def __init__(self, in_features: int, out_features: int, sigma: float = 0.5) -> None:
        self.mean = Linear(in_features, out_features)
        scale = sigma / math.sqrt(in_features)
        self.weight_sigma = Parameter(init.ones((out_features, in_features)) * scale)
        self.bias_sigma = Parameter(init.ones((out_features,)) * scale)
        self.stream = RandomStream()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.mean(x)
        if not self.training and context.mode is not Mode.NOISY:
            return y
        n = self.mean.in_features
        draws = self.stream.normal((n + self.mean.out_features,), y.dtype)
        noise = where(draws < 0, -1, 1) * draws.abs().sqrt()
        if x.size == n:  # For one input, it is cheaper to perturb that than the weight.
            return y + linear(x * noise[:n], self.weight_sigma, self.bias_sigma) * noise[n:]
        weight = self.mean.weight + self.weight_sigma * noise[n:, None] * noise[:n]
        assert self.mean.bias is not None
        return linear(x, weight, self.bias_sigma * noise[n:] + self.mean.bias)


class Embedding(Module):
    """Maps integers (...) below `num_embeddings` to learned vectors (..., `embedding_dim`)."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.num_embeddings = positive_size("num_embeddings", num_embeddings)
        self.embedding_dim = positive_size("embedding_dim", embedding_dim)
        self.weight = Parameter(init.normal((num_embeddings, embedding_dim)))

    def forward(self, indices: ArrayLike) -> Tensor:
        indices = as_tensor(indices, self.weight.device)
        ensure(indices >= 0, IndexError, "An embedding's index must not be negative.")
        return self.weight[indices]


class Dropout(Module):
    """Sets each element to 0 with probability `p` in train mode, and divides the rest by 1 - p."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"`p` is a probability from 0 to 1, not {p!r}.")
        self.p = p
        self.stream = RandomStream()

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        return where(self.stream.uniform(x.shape) >= self.p, x / ((1 - self.p) or 1), 0)
