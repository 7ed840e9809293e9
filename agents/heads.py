"""Heads interpret a network's outputs as a return distribution, and compute its loss."""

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

Network = Callable[..., object]  # A model, or a function that runs one along sequences.
_NORMALIZED_RANGE = 6.0  # The atoms' range for normalised returns, whose targets stay within 5.


class Prediction(NamedTuple):
    """A network's prediction, in normalised returns if the agent normalises them.

    Attributes:
        outputs: The raw outputs, shape (batch, actions, width).
        q: The expected returns, shape (batch, actions).
        fractions: For a quantile head, the quantile fraction of each output, shape (batch, width).
    """

    outputs: Tensor
    q: Tensor
    fractions: Tensor | None = None


def weighted_sum(weights: Tensor, outputs: Tensor) -> Tensor:
    """Return the sum over actions of weights (batch, actions) * outputs (batch, actions, width)."""
    return (weights[:, :, None] * outputs).sum(1)


class Head(ABC):
    def __init__(self, config: DQNConfig) -> None:
        self.config = config

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the network's outputs for one action."""

    @abstractmethod
    def predict(self, model: Network, x: Encoded, stream: RandomStream | None = None) -> Prediction:
        """Run the model. `stream` is given during learning, for a head that samples fractions."""

    @abstractmethod
    def loss(
        self, prediction: Prediction, taken: Tensor, returns: Tensor, probabilities: Tensor
    ) -> Tensor:
        """Return each transition's loss, shape (batch,). `taken` weighs the columns of Q."""

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the possible returns that `outputs` stand for, and their probabilities."""
        return outputs, (outputs * 0 + 1 / outputs.shape[-1])

    def mixture(self, policy: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distribution of the return when actions follow `policy` (batch, actions)."""
        return self.distribution(weighted_sum(policy, outputs))

    def even_fractions(self, n: int, x: Encoded) -> tuple[Tensor, ...]:
        """Return the extra arguments that the model takes when it acts."""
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
    """Learns the expected return, as in DQN (Mnih et al., 2015)."""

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
    """Learns probabilities over fixed atoms, as in C51 (Bellemare et al., 2017)."""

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
        low, high, n_atoms = self.low, self.high, self.config.n_atoms
        target = losses.project(
            returns=returns, probabilities=probabilities, v_min=low, v_max=high, n_atoms=n_atoms
        )
        if not self.config.branching:
            logits = weighted_sum(taken, prediction.outputs)
            return losses.categorical_loss(logits_t=logits, target=target)
        # Distributions do not add up as values do, so each component's own is fitted to the target.
        mean_log = weighted_sum(taken, prediction.outputs.log_softmax(2))
        return (target * (target.clip(min=1e-30).log() - mean_log)).sum(1)


class QuantileHead(Head):
    """Learns fixed quantiles of the return, as in QR-DQN (Dabney et al., 2018)."""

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
    """Learns sampled quantiles, as in IQN (Dabney et al., 2018). It acts on evenly spaced ones."""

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
