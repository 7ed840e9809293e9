"""What a network's outputs say about the return, and how they are fitted to a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from rl_toolkit.agents import losses
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import Encoded
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor, arange
from rl_toolkit.errors import InputError
from rl_toolkit.nn.losses import huber

Network = Callable[..., object]
"""A model, or what stands for one along sequences."""
_NORMALIZED_RANGE = (
    6.0  # Of the atoms, in units that follow the returns: one more than any recent target.
)


class Prediction(NamedTuple):
    """In the units that the agent learns in."""

    outputs: Tensor
    """(batch, actions, width)."""
    q: Tensor
    """(batch, actions): the expected returns."""
    fractions: Tensor | None = None
    """(batch, width): which quantiles the outputs are."""


def weighted_sum(weights: Tensor, outputs: Tensor) -> Tensor:
    """The sum over actions of (batch, actions) weights times (batch, actions, width) outputs."""
    return (weights[:, :, None] * outputs).sum(1)


class Head(ABC):
    def __init__(self, config: DQNConfig) -> None:
        self.config = config

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The network's outputs per action."""

    @abstractmethod
    def predict(self, model: Network, x: Encoded, stream: RandomStream | None = None) -> Prediction:
        """`stream` is given while learning, for a head that samples."""

    @abstractmethod
    def loss(
        self, prediction: Prediction, taken: Tensor, returns: Tensor, probabilities: Tensor
    ) -> Tensor:
        """Per transition, towards a target distribution. `taken` weighs the columns of Q."""

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The returns that outputs stand for, and their probabilities."""
        return outputs, (outputs * 0 + 1 / outputs.shape[-1])

    def mixture(self, policy: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The distribution of the return under a policy."""
        return self.distribution(weighted_sum(policy, outputs))

    def even_fractions(self, n: int, x: Encoded) -> tuple[Tensor, ...]:
        """What a model takes besides its input, when it acts."""
        return ()

    def _outputs(self, model: Network, x: Encoded, *fractions: Tensor) -> Tensor:
        with scope(default_device=_first(x).device):
            outputs = model(x, *fractions)
        if not isinstance(outputs, Tensor) or outputs.ndim < 2 or outputs.shape[2:] != self.shape:
            expected = ", ".join(["batch", "actions", *map(str, self.shape)])
            raise InputError(
                f"For the {self.config.head} head, the model must return a tensor of shape "
                f"({expected}), not {getattr(outputs, 'shape', type(outputs).__name__)}."
            )
        return outputs


class ScalarHead(Head):
    shape = ()

    def predict(self, model: Network, x: Encoded, stream: RandomStream | None = None) -> Prediction:
        q = self._outputs(model, x)
        return Prediction(q[:, :, None], q)

    def loss(
        self, prediction: Prediction, taken: Tensor, returns: Tensor, probabilities: Tensor
    ) -> Tensor:
        error = (weighted_sum(taken, prediction.outputs) - returns)[:, 0]
        return huber(error, self.config.huber_delta) if self.config.loss == "huber" else error**2


class CategoricalHead(Head):
    def __init__(self, config: DQNConfig) -> None:
        super().__init__(config)
        self.low = -_NORMALIZED_RANGE if config.v_min is None else config.v_min
        self.high = _NORMALIZED_RANGE if config.v_max is None else config.v_max

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.config.n_atoms,)

    def predict(self, model: Network, x: Encoded, stream: RandomStream | None = None) -> Prediction:
        logits = self._outputs(model, x)
        atoms, probabilities = self.distribution(logits)
        return Prediction(logits, (atoms * probabilities).sum(2))

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        low, high, n = self.low, self.high, self.config.n_atoms
        atoms = low + arange(n, outputs.device).astype(outputs.dtype) * ((high - low) / (n - 1))
        return atoms.broadcast_to(outputs.shape), outputs.softmax(-1)

    def mixture(self, policy: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        atoms, probabilities = self.distribution(outputs)
        # With no legal action, any distribution will do: its discount is 0.
        spare = (1 - policy.sum(1, keepdims=True)) / self.config.n_atoms
        return atoms[:, 0], weighted_sum(policy, probabilities) + spare.relu()

    def loss(
        self, prediction: Prediction, taken: Tensor, returns: Tensor, probabilities: Tensor
    ) -> Tensor:
        target = losses.project(
            returns=returns,
            probabilities=probabilities,
            v_min=self.low,
            v_max=self.high,
            n_atoms=self.config.n_atoms,
        )
        if not self.config.branching:
            return losses.categorical_loss(
                logits_t=weighted_sum(taken, prediction.outputs), target=target
            )
        # Distributions do not add up as values do, so each component's own is fitted to the target.
        mean_log = weighted_sum(taken, prediction.outputs.log_softmax(2))
        return (target * (target.clip(min=1e-30).log() - mean_log)).sum(1)


class QuantileHead(Head):
    @property
    def shape(self) -> tuple[int, ...]:
        return (self.config.n_quantiles,)

    def predict(self, model: Network, x: Encoded, stream: RandomStream | None = None) -> Prediction:
        quantiles = self._outputs(model, x)
        return Prediction(quantiles, quantiles.mean(2), self._midpoints(len(quantiles), quantiles))

    def _midpoints(self, rows: int, like: Tensor) -> Tensor:
        n = self.config.n_quantiles
        return ((arange(n, like.device).astype(like.dtype) + 0.5) / n).broadcast_to((rows, n))

    def loss(
        self, prediction: Prediction, taken: Tensor, returns: Tensor, probabilities: Tensor
    ) -> Tensor:
        outputs, fractions = weighted_sum(taken, prediction.outputs), prediction.fractions
        assert fractions is not None
        delta = self.config.huber_delta
        return losses.quantile_loss(
            quantiles_t=outputs, fractions_t=fractions, target=returns, delta=delta
        )


class ImplicitHead(QuantileHead):
    """Dabney et al., "Implicit quantile networks", 2018. Acting uses evenly spaced fractions."""

    def predict(self, model: Network, x: Encoded, stream: RandomStream | None = None) -> Prediction:
        first = _first(x)
        size = len(first), self.config.n_quantiles
        fractions = self._midpoints(len(first), first) if stream is None else stream.uniform(size)
        quantiles = self._outputs(model, x, fractions)
        return Prediction(quantiles, quantiles.mean(2), fractions)

    def even_fractions(self, n: int, x: Encoded) -> tuple[Tensor, ...]:
        return (self._midpoints(n, _first(x)),)


def _first(x: Encoded) -> Tensor:
    return next(iter(x.values())) if isinstance(x, dict) else x


def head_of(config: DQNConfig) -> Head:
    kinds = {
        "scalar": ScalarHead,
        "categorical": CategoricalHead,
        "quantile": QuantileHead,
        "implicit": ImplicitHead,
    }
    return kinds[config.head](config)  # type: ignore[abstract]
