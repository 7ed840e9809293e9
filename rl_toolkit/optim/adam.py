"""Adam and its variants."""

from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.optim.optimizer import Optimizer, Rate, Slots, in_range


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), which subtracts lr * m / (√v + eps) from each parameter.

    Args:
        lr: The learning rate, as a number or a schedule.
        betas: The decays of m and v, the bias-corrected averages of the gradient and its square.
        eps: A small number that is added to the denominator.
        weight_decay: The L2 penalty: this times the parameter is added to the gradient.
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(lr, weight_decay)
        first, second = betas
        self.betas = in_range("betas", first, below=1), in_range("betas", second, below=1)
        self.eps = in_range("eps", eps)

    @property
    def slots(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _moments(self, gradient: Tensor, state: Slots) -> tuple[Tensor, Tensor]:
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        mean.assign(mean + (1 - self.betas[0]) * (gradient - mean))
        square.assign(self.betas[1] * square + (1 - self.betas[1]) * gradient * gradient)
        return mean, square

    def change(
        self, parameter: Tensor, gradient: Tensor, state: Slots, lr: Tensor, step: Tensor
    ) -> Tensor:
        mean, square = self._moments(self._decayed(parameter, gradient), state)
        size = (lr / (1 - self.betas[0] ** step)).astype(mean.dtype)
        unbias = (1 / (1 - self.betas[1] ** step).sqrt()).astype(mean.dtype)
        return size * mean / (square.sqrt() * unbias + self.eps)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Args:
        lr: The learning rate, as a number or a schedule.
        betas: The decays of the running averages of the gradient and its square.
        eps: A small number that is added to the denominator.
        weight_decay: Each step also subtracts lr times this times the parameter.
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay)

    def _decayed(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return gradient

    def change(
        self, parameter: Tensor, gradient: Tensor, state: Slots, lr: Tensor, step: Tensor
    ) -> Tensor:
        decay = (lr * self.weight_decay).astype(parameter.dtype)
        return decay * parameter + super().change(parameter, gradient, state, lr, step)


class RAdam(Adam):
    """Rectified Adam (Liu et al., 2020), which takes cautious first steps and needs no warm-up.

    Args:
        lr: The learning rate, as a number or a schedule.
        betas: The decays of the running averages of the gradient and its square.
        eps: A small number that is added to the denominator.
        weight_decay: The L2 penalty: this times the parameter is added to the gradient.
    """

    def change(
        self, parameter: Tensor, gradient: Tensor, state: Slots, lr: Tensor, step: Tensor
    ) -> Tensor:
        mean, square = self._moments(self._decayed(parameter, gradient), state)
        first, second = self.betas
        limit = 2 / (1 - second) - 1
        length = limit - 2 * step * second**step / (1 - second**step)
        rectifier = (
            (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        ).sqrt()
        scale = (rectifier * (1 - second**step).sqrt()).astype(mean.dtype)
        size = (lr / (1 - first**step)).astype(mean.dtype)
        return size * mean * where(length > 5, scale / (square.sqrt() + self.eps), 1)
