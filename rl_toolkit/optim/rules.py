"""SGD, RMSprop and Adagrad."""

from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.errors import InputError
from rl_toolkit.optim.optimizer import Optimizer, Rate, Slots, in_range


class SGD(Optimizer):
    """Stochastic gradient descent, which subtracts lr * v, where v becomes momentum * v + g.

    Args:
        lr: The learning rate, as a number or a schedule.
        momentum: The decay of the velocity v. With 0, v is the gradient g.
        weight_decay: The L2 penalty: this times the parameter is added to the gradient.
        nesterov: Whether to subtract lr * (g + momentum * v) instead.
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(lr, weight_decay)
        if nesterov and not momentum:
            raise InputError("`nesterov` needs a `momentum` above 0.")
        self.momentum = in_range("momentum", momentum)
        self.nesterov = nesterov

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def change(
        self, parameter: Tensor, gradient: Tensor, state: Slots, lr: Tensor, step: Tensor
    ) -> Tensor:
        direction = self._decayed(parameter, gradient)
        if self.momentum:
            velocity = state["momentum_buffer"]
            velocity.assign(self.momentum * velocity + direction)
            direction = direction + self.momentum * velocity if self.nesterov else velocity
        return lr.astype(parameter.dtype) * direction


class RMSprop(Optimizer):
    """RMSprop, which subtracts lr * g / (√v + eps), where v is a running average of g².

    Args:
        lr: The learning rate, as a number or a schedule.
        alpha: The decay of the running average.
        eps: A small number that is added to the denominator.
        weight_decay: The L2 penalty: this times the parameter is added to the gradient.
        momentum: The decay of a velocity that accumulates the scaled gradients.
        centered: Whether v is the running variance of g instead.
    """

    def __init__(
        self,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        super().__init__(lr, weight_decay)
        self.alpha = in_range("alpha", alpha, below=1)
        self.eps = in_range("eps", eps)
        self.momentum = in_range("momentum", momentum)
        self.centered = centered

    @property
    def slots(self) -> tuple[str, ...]:
        used = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return tuple(name for name, wanted in used.items() if wanted)

    def change(
        self, parameter: Tensor, gradient: Tensor, state: Slots, lr: Tensor, step: Tensor
    ) -> Tensor:
        gradient, square = self._decayed(parameter, gradient), state["square_avg"]
        square.assign(self.alpha * square + (1 - self.alpha) * gradient * gradient)
        spread: Tensor = square
        if self.centered:
            mean = state["grad_avg"]
            mean.assign(mean + (1 - self.alpha) * (gradient - mean))
            spread = (square - mean * mean).relu()  # Rounding can take it just below zero.
        direction = gradient / (spread.sqrt() + self.eps)
        if self.momentum:
            state["momentum_buffer"].assign(self.momentum * state["momentum_buffer"] + direction)
            direction = state["momentum_buffer"]
        return lr.astype(parameter.dtype) * direction


class Adagrad(Optimizer):
    """Adagrad (Duchi et al., 2011), which subtracts lr * g / (√Σg² + eps).

    Args:
        lr: The learning rate, as a number or a schedule.
        lr_decay: The learning rate is divided by 1 + this times the updates so far.
        weight_decay: The L2 penalty: this times the parameter is added to the gradient.
        eps: A small number that is added to the denominator.
    """

    def __init__(
        self,
        lr: Rate = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        *,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(lr, weight_decay)
        self.lr_decay = in_range("lr_decay", lr_decay)
        self.eps = in_range("eps", eps)

    @property
    def slots(self) -> tuple[str, ...]:
        return ("sum",)

    def change(
        self, parameter: Tensor, gradient: Tensor, state: Slots, lr: Tensor, step: Tensor
    ) -> Tensor:
        gradient, total = self._decayed(parameter, gradient), state["sum"]
        total.assign(total + gradient * gradient)
        size = (lr / (1 + (step - 1) * self.lr_decay)).astype(parameter.dtype)
        return size * gradient / (total.sqrt() + self.eps)
