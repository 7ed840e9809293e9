"""Supervised losses. The shapes of prediction and target must agree: nothing is broadcast."""

from numpy.typing import ArrayLike

from rl_toolkit.autodiff.indexing import ensure, take_along_axis
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, unify


def difference(prediction: ArrayLike, target: ArrayLike) -> Tensor:
    prediction, target = unify(prediction, target)
    if prediction.shape != target.shape:
        raise ValueError(
            f"The prediction has shape {prediction.shape} and the target {target.shape}. They "
            "must be equal, since broadcasting would compare all pairs. Reshape one of them."
        )
    return prediction - target


def huber(error: Tensor, delta: float = 1.0) -> Tensor:
    clipped = error.clip(-delta, delta)
    return clipped * (error - 0.5 * clipped)


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"`reduction` must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def mse_loss(prediction: ArrayLike, target: ArrayLike, reduction: str = "mean") -> Tensor:
    """Return the squared error.

    Args:
        prediction: The predicted values.
        target: The wanted values, of the same shape.
        reduction: "mean" or "sum" for a scalar, or "none" for one loss per element.
    """
    return _reduce(difference(prediction, target) ** 2, reduction)


def l1_loss(prediction: ArrayLike, target: ArrayLike, reduction: str = "mean") -> Tensor:
    """Return the absolute error.

    Args:
        prediction: The predicted values.
        target: The wanted values, of the same shape.
        reduction: "mean" or "sum" for a scalar, or "none" for one loss per element.
    """
    return _reduce(difference(prediction, target).abs(), reduction)


def huber_loss(
    prediction: ArrayLike, target: ArrayLike, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Return the Huber loss of the error u: u²/2 if |u| ≤ delta, else delta (|u| - delta/2).

    Args:
        prediction: The predicted values.
        target: The wanted values, of the same shape.
        reduction: "mean" or "sum" for a scalar, or "none" for one loss per element.
        delta: The error at which the loss turns from quadratic to linear.
    """
    return _reduce(huber(difference(prediction, target), delta), reduction)


def cross_entropy(logits: Tensor, target: ArrayLike, reduction: str = "mean") -> Tensor:
    """Return the cross-entropy between a target distribution and softmax(logits).

    Args:
        logits: Unnormalised log-probabilities, shape (..., classes).
        target: Class indices of shape (...), or probabilities of shape (..., classes).
        reduction: "mean" or "sum" for a scalar, or "none" for one loss per row.
    """
    target = as_tensor(target, logits.device)
    soft = target.dtype.kind == "f"
    if target.shape != (expected := logits.shape if soft else logits.shape[:-1]):
        raise ValueError(
            f"Logits of shape {logits.shape} need a {target.dtype} target of shape {expected}, "
            f"not {target.shape}."
        )
    if soft:
        return _reduce(-(target * logits.log_softmax()).sum(-1), reduction)
    ensure(target >= 0, IndexError, "A class number must not be negative.")
    return _reduce(-take_along_axis(logits.log_softmax(), target[..., None])[..., 0], reduction)
