"""Targets and losses as pure functions. The first axis is the batch, and nothing is broadcast.

As in the papers, `_t` is the time of the action and `_next` the time of the bootstrap.
"""

from rl_toolkit.autodiff.functions import one_hot
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.tensor import Tensor, arange, where
from rl_toolkit.envs.codecs.base import expect_shape
from rl_toolkit.envs.codecs.discrete import masked_values
from rl_toolkit.nn.losses import huber

__all__ = [
    "bootstrap",
    "categorical_loss",
    "conservative_penalty",
    "greedy_policy",
    "munchausen_bonus",
    "project",
    "quantile_loss",
    "soft_policy",
]


def greedy_policy(q: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return probability 1 on the best action of `q` that `mask` allows, or zeros if none is.

    The arguments and the result have shape (batch, actions).
    """
    chosen = one_hot(masked_values(q, mask).argmax(1), q.shape[1])
    return (chosen if mask is None else chosen & mask.astype(bool)).astype(q.dtype)


def soft_policy(
    q: Tensor, mask: Tensor | None = None, *, temperature: float
) -> tuple[Tensor, Tensor]:
    """Compute the softmax policy π = softmax(q / temperature) over the legal actions.

    Args:
        q: The Q-values, shape (batch, actions).
        mask: The legal actions, shape (batch, actions).
        temperature: The temperature τ of the softmax.

    Returns:
        The probabilities π, and τ log π. Both are (batch, actions), and 0 for illegal actions.
    """
    if mask is None:
        log_policy = (q / temperature).log_softmax(1)
        return log_policy.exp(), temperature * log_policy
    legal = mask.astype(bool)
    # A row with no legal action would give NaN, so its softmax is taken over all, and dropped.
    some = legal | ~legal.any(1, keepdims=True)
    log_policy = (masked_values(q, some) / temperature).log_softmax(1)
    return where(legal, log_policy.exp(), 0), where(legal, temperature * log_policy, 0)


def munchausen_bonus(
    q_t: Tensor,
    action_t: Tensor,
    mask_t: Tensor | None = None,
    *,
    temperature: float,
    alpha: float,
    floor: float,
) -> Tensor:
    """Return alpha * clip(τ log π(a), floor, 0), shape (batch,), which is added to the reward.

    See Vieillard, Pietquin and Geist, "Munchausen reinforcement learning", 2020.

    Args:
        q_t: The Q-values that define the `soft_policy` π, shape (batch, actions).
        action_t: The index of the action taken, shape (batch,).
        mask_t: The legal actions, shape (batch, actions).
        temperature: The temperature τ of the policy.
        alpha: The scale of the bonus.
        floor: The lower limit of τ log π.
    """
    expect_shape(q_t.shape[:1], action_t=action_t)
    scaled = soft_policy(q_t, mask_t, temperature=temperature)[1]
    return alpha * where(one_hot(action_t, q_t.shape[1]), scaled, 0).sum(1).clip(floor, 0)


def conservative_penalty(q_t: Tensor, action_t: Tensor, mask_t: Tensor | None = None) -> Tensor:
    """Return the CQL penalty, logsumexp of Q minus the Q of the action taken, shape (batch,).

    See Kumar et al., "Conservative Q-learning for offline reinforcement learning", 2020.

    Args:
        q_t: The Q-values, shape (batch, actions).
        action_t: The index of the action taken, shape (batch,).
        mask_t: The legal actions, over which the logsumexp runs, shape (batch, actions).
    """
    expect_shape(q_t.shape[:1], action_t=action_t)
    log_policy = soft_policy(q_t, mask_t, temperature=1)[1]
    return -where(one_hot(action_t, q_t.shape[1]), log_policy, 0).sum(1)


def bootstrap(*, reward_t: Tensor, discount: Tensor, returns_next: Tensor) -> Tensor:
    """Return the Bellman target reward + discount * next return, shape (batch, width).

    See Mnih et al., "Human-level control through deep reinforcement learning", 2015.

    Args:
        reward_t: The rewards, shape (batch,).
        discount: The discounts, shape (batch,). A 0 gives the reward, even if the return is NaN.
        returns_next: The returns from the next state, shape (batch, width).
    """
    expect_shape(returns_next.shape[:1], reward_t=reward_t, discount=discount)
    return reward_t[:, None] + where(discount[:, None] > 0, discount[:, None] * returns_next, 0)


def project(
    *, returns: Tensor, probabilities: Tensor, v_min: float, v_max: float, n_atoms: int
) -> Tensor:
    """Return a distribution projected onto evenly spaced atoms z, shape (batch, n_atoms).

        m[i] = Σ_j p[j] max(0, 1 - abs(clip(G[j], v_min, v_max) - z[i]) / Δz)

    See Bellemare et al., "A distributional perspective on reinforcement learning" (C51), 2017.

    Args:
        returns: The possible returns G, shape (batch, width).
        probabilities: The probability p of each return, shape (batch, width).
        v_min: The value of the lowest atom.
        v_max: The value of the highest atom.
        n_atoms: The number of atoms.
    """
    expect_shape(returns.shape, probabilities=probabilities)
    position = (returns.clip(v_min, v_max) - v_min) * ((n_atoms - 1) / (v_max - v_min))
    atoms = arange(n_atoms, returns.device).astype(returns.dtype)
    nearness = (1 - (position[:, :, None] - atoms).abs()).relu()
    return (probabilities[:, :, None] * nearness).sum(1)


def categorical_loss(*, logits_t: Tensor, target: Tensor) -> Tensor:
    """Return the KL divergence of softmax(`logits_t`) from a projected `target`, shape (batch,).

    Both arguments are (batch, atoms). C51 minimises the cross-entropy, which has the same gradient.
    The divergence is 0 at a perfect fit, so it also serves as a priority.
    """
    expect_shape(logits_t.shape, target=target)
    return (target * (target.clip(min=1e-30).log() - logits_t.log_softmax(1))).sum(1)


def quantile_loss(
    *, quantiles_t: Tensor, fractions_t: Tensor, target: Tensor, delta: float = 1.0
) -> Tensor:
    """Return the quantile Huber loss of each row, shape (batch,).

        Σ_i mean_j abs(τ[i] - (u < 0)) huber(u, delta) / delta,  with u = target[j] - quantiles[i]

    See Dabney et al., "Distributional reinforcement learning with quantile regression" (QR-DQN),
    2018. Dividing by `delta` follows their "Implicit quantile networks" (IQN).

    Args:
        quantiles_t: The predicted quantiles, shape (batch, n).
        fractions_t: The fraction τ of each quantile, shape (batch, n).
        target: The samples of the target return, shape (batch, samples).
        delta: The error at which the Huber loss turns linear.
    """
    expect_shape(quantiles_t.shape, fractions_t=fractions_t)
    n_samples = target.shape[1] if target.ndim > 1 else 1
    expect_shape((len(quantiles_t), n_samples), target=target)
    error = target[:, None, :] - quantiles_t[:, :, None]
    weight = where(error < 0, 1 - fractions_t[:, :, None], fractions_t[:, :, None])
    return (weight * huber(error, delta)).sum((1, 2)) / (delta * target.shape[1])


def lambda_returns(
    *,
    reward: Tensor,
    discount: Tensor,
    value_next: Tensor,
    following: Tensor,
    q_lambda: float,
    longest: int,
) -> Tensor:
    """Return Peng's Q(λ) returns, as PQN uses them (Gallici et al., 2025).

    The tensors have shape (steps,). `following` is the index of the step that continues each one's
    episode, or -1. No episode has more than `longest` of the steps. The three values may also
    have a column for each player.
    """
    continues = (following >= 0).reshape(-1, *[1] * (reward.ndim - 1))
    factor = where(continues, discount * q_lambda, 0)
    returns, following = reward + (discount - factor) * value_next, following.clip(min=0)
    for _ in range(longest.bit_length()):  # Each pass doubles how far every return reaches.
        returns = returns + factor * take_rows(returns, following)
        factor, following = factor * take_rows(factor, following), take_rows(following, following)
    return returns
