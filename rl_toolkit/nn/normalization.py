"""Layers that standardise their input."""

from collections.abc import Sequence

from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.nn import init
from rl_toolkit.nn.module import Module, Parameter, positive_size


class LayerNorm(Module):
    """Layer normalisation (Ba et al., 2016): standardises each sample over its last axes.

    Args:
        normalized_shape: The shape of the last axes, over which the mean and variance are taken.
        eps: A small number that is added to the variance.
        elementwise_affine: Whether a learned scale and shift follow.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(positive_size("normalized_shape", n) for n in sizes)
        self.eps = eps
        self.weight = Parameter(init.ones(self.normalized_shape)) if elementwise_affine else None
        self.bias = Parameter(init.zeros(self.normalized_shape)) if elementwise_affine else None

    def forward(self, x: Tensor) -> Tensor:
        axes = tuple(range(-len(self.normalized_shape), 0))
        if x.shape[axes[0] :] != self.normalized_shape:
            raise ValueError(
                f"LayerNorm takes shapes that end in {self.normalized_shape}, not {x.shape}."
            )
        centred = x - x.mean(axes, keepdims=True)
        y = centred * (1 / ((centred * centred).mean(axes, keepdims=True) + self.eps).sqrt())
        return y if self.weight is None or self.bias is None else y * self.weight + self.bias


class _BatchNorm(Module):
    _ranks: tuple[int, ...]

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        self.num_features = positive_size("num_features", num_features)
        self.eps = eps
        self.momentum = momentum
        self.weight = Parameter(init.ones((num_features,))) if affine else None
        self.bias = Parameter(init.zeros((num_features,))) if affine else None
        self.running_mean = Variable(init.zeros((num_features,)))
        self.running_var = Variable(init.ones((num_features,)))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(map(str, self._ranks))} axes, with "
                f"{self.num_features} features on the second, but got shape {x.shape}."
            )
        mean, var = self._observe(x) if self.training else (self.running_mean, self.running_var)
        shape = (self.num_features, *[1] * (x.ndim - 2))
        y = (x - mean.reshape(shape)) / (var.reshape(shape) + self.eps).sqrt()
        if self.weight is None or self.bias is None:
            return y
        return y * self.weight.reshape(shape) + self.bias.reshape(shape)

    def _observe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        count, axes = x.size // self.num_features, (0, *range(2, x.ndim))
        if count < 2:
            raise ValueError(
                "Training with batch norm needs two values per feature. Call `eval()`."
            )
        mean, var = x.mean(axes), x.var(axes)
        for running, seen in (
            (self.running_mean, mean),
            (self.running_var, var * (count / (count - 1))),
        ):
            running.assign(running + self.momentum * (seen.detach() - running))
        return mean, var


class BatchNorm1d(_BatchNorm):
    """Batch normalisation (Ioffe and Szegedy, 2015) of (batch, features[, length]).

    Train mode uses the batch's mean and variance, and eval mode uses their running averages.

    Args:
        num_features: The size of the second axis.
        eps: A small number that is added to the variance.
        momentum: The weight of each batch in the running averages.
        affine: Whether a learned scale and shift follow.
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of images (batch, channels, H, W), which works like `BatchNorm1d`.

    Args:
        num_features: The number of channels.
        eps: A small number that is added to the variance.
        momentum: The weight of each batch in the running averages.
        affine: Whether a learned scale and shift follow.
    """

    _ranks = (4,)
