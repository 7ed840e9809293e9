"""Targets and losses as pure functions. The first axis is the batch, and nothing is broadcast.

As in the papers, `_t` is the time of the action and `_next` the time of the bootstrap.
"""

from rl_toolkit.agents.actions import best_action, expect_shape, legal_values
from rl_toolkit.autodiff.functions import one_hot
from rl_toolkit.autodiff.tensor import Tensor, arange, where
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
    """Probability 1 on the best legal action, and all zeros where none is legal."""
    chosen = one_hot(best_action(q, mask), q.shape[1])
    return (chosen if mask is None else chosen & mask.astype(bool)).astype(q.dtype)


def soft_policy(
    q: Tensor, mask: Tensor | None = None, *, temperature: float
) -> tuple[Tensor, Tensor]:
    """The softmax policy over legal actions, and its logarithm times the temperature.

    Both are 0 for an illegal action.
    """
    if mask is None:
        log_policy = (q / temperature).log_softmax(1)
        return log_policy.exp(), temperature * log_policy
    legal = mask.astype(bool)
    # A row with no legal action would give NaN, so its softmax is taken over all, and dropped.
    some = legal | ~legal.any(1, keepdims=True)
    log_policy = (legal_values(q, some) / temperature).log_softmax(1)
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
    """The clipped log-policy that Munchausen adds to the reward.

    Vieillard, Pietquin and Geist, "Munchausen reinforcement learning", 2020.
    """
    expect_shape(q_t.shape[:1], action_t=action_t)
    scaled = soft_policy(q_t, mask_t, temperature=temperature)[1]
    return alpha * where(one_hot(action_t, q_t.shape[1]), scaled, 0).sum(1).clip(floor, 0)


def conservative_penalty(q_t: Tensor, action_t: Tensor, mask_t: Tensor | None = None) -> Tensor:
    """log sum exp Q over the legal actions, less the Q of the one taken. Gives (batch,).

    Kumar et al., "Conservative Q-learning for offline reinforcement learning", 2020.
    """
    expect_shape(q_t.shape[:1], action_t=action_t)
    log_policy = soft_policy(q_t, mask_t, temperature=1)[1]
    return -where(one_hot(action_t, q_t.shape[1]), log_policy, 0).sum(1)


def bootstrap(*, reward_t: Tensor, discount: Tensor, returns_next: Tensor) -> Tensor:
    """The Bellman target for each column of `returns_next`. A discount of 0 gives the reward.

    Mnih et al., "Human-level control through deep reinforcement learning", 2015.
    """
    expect_shape(returns_next.shape[:1], reward_t=reward_t, discount=discount)
    return reward_t[:, None] + where(discount[:, None] > 0, discount[:, None] * returns_next, 0)


def project(
    *, returns: Tensor, probabilities: Tensor, v_min: float, v_max: float, n_atoms: int
) -> Tensor:
    """Share each return's probability between the two nearest of evenly spaced atoms.

    Bellemare, Dabney and Munos, "A distributional perspective on reinforcement learning", 2017.
    """
    expect_shape(returns.shape, probabilities=probabilities)
    position = (returns.clip(v_min, v_max) - v_min) * ((n_atoms - 1) / (v_max - v_min))
    atoms = arange(n_atoms, returns.device).astype(returns.dtype)
    nearness = (1 - (position[:, :, None] - atoms).abs()).relu()
    return (probabilities[:, :, None] * nearness).sum(1)


def categorical_loss(*, logits_t: Tensor, target: Tensor) -> Tensor:
    """The Kullback-Leibler divergence from projected targets (Bellemare et al., 2017)."""
    expect_shape(logits_t.shape, target=target)
    return (target * (target.clip(min=1e-30).log() - logits_t.log_softmax(1))).sum(1)


def quantile_loss(
    *, quantiles_t: Tensor, fractions_t: Tensor, target: Tensor, delta: float = 1.0
) -> Tensor:
    """The quantile Huber loss, summed over quantiles and averaged over the target's samples.

    Dabney et al., "Distributional reinforcement learning with quantile regression", 2018.
    """
    expect_shape(quantiles_t.shape, fractions_t=fractions_t)
    n_samples = target.shape[1] if target.ndim > 1 else 1
    expect_shape((len(quantiles_t), n_samples), target=target)
    error = target[:, None, :] - quantiles_t[:, :, None]
    weight = where(error < 0, 1 - fractions_t[:, :, None], fractions_t[:, :, None])
    return (weight * huber(error, delta)).sum((1, 2)) / (delta * target.shape[1])
