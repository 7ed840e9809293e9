"""Targets and losses as pure functions. The first axis is the batch, and nothing is broadcast.

As in the papers, `_t` is the time of the action and `_next` the time of the bootstrap.
"""

from rl_toolkit.autodiff.functions import one_hot
from rl_toolkit.autodiff.tensor import Tensor, arange, where
from rl_toolkit.envs.actions import expect_shape, masked_values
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
    """Probability 1 on the best legal action, and all zeros where none is legal.

    `q`, `mask` and the result are (batch, actions).
    """
    chosen = one_hot(masked_values(q, mask).argmax(1), q.shape[1])
    return (chosen if mask is None else chosen & mask.astype(bool)).astype(q.dtype)


def soft_policy(
    q: Tensor, mask: Tensor | None = None, *, temperature: float
) -> tuple[Tensor, Tensor]:
    """π = softmax(`q` / `temperature`) over the legal actions, and temperature times log π.

    `q`, `mask` and both results are (batch, actions). Both are 0 for an illegal action.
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
    """`alpha` * clip(τ log π(a), `floor`, 0), which Munchausen adds to the reward. Gives (batch,).

    π is the `soft_policy` of `q_t` and `mask_t`, each (batch, actions), with τ the `temperature`.
    `action_t` is (batch,). Vieillard, Pietquin and Geist, "Munchausen reinforcement learning",
    2020.
    """
    expect_shape(q_t.shape[:1], action_t=action_t)
    scaled = soft_policy(q_t, mask_t, temperature=temperature)[1]
    return alpha * where(one_hot(action_t, q_t.shape[1]), scaled, 0).sum(1).clip(floor, 0)


def conservative_penalty(q_t: Tensor, action_t: Tensor, mask_t: Tensor | None = None) -> Tensor:
    """log Σ exp Q over the legal actions, less the Q of the one taken. Gives (batch,).

    `q_t` and `mask_t` are (batch, actions), and `action_t` is (batch,). Kumar et al., "Conservative
    Q-learning for offline reinforcement learning", 2020.
    """
    expect_shape(q_t.shape[:1], action_t=action_t)
    log_policy = soft_policy(q_t, mask_t, temperature=1)[1]
    return -where(one_hot(action_t, q_t.shape[1]), log_policy, 0).sum(1)


def bootstrap(*, reward_t: Tensor, discount: Tensor, returns_next: Tensor) -> Tensor:
    """The Bellman target `reward_t` + `discount` * `returns_next`, as (batch, width).

    The first two are (batch,). A discount of 0 gives the reward, whatever the returns hold. Mnih et
    al., "Human-level control through deep reinforcement learning", 2015.
    """
    expect_shape(returns_next.shape[:1], reward_t=reward_t, discount=discount)
    return reward_t[:, None] + where(discount[:, None] > 0, discount[:, None] * returns_next, 0)


def project(
    *, returns: Tensor, probabilities: Tensor, v_min: float, v_max: float, n_atoms: int
) -> Tensor:
    """Share each return's probability between the two nearest of evenly spaced atoms.

        m[i] = Σ_j p[j] max(0, 1 - |clip(G[j], v_min, v_max) - z[i]| / Δz)

    The `returns` G and their `probabilities` p are (batch, width). The atoms z run from `v_min` to
    `v_max`, and m is (batch, `n_atoms`). Bellemare, Dabney and Munos, "A distributional perspective
    on reinforcement learning", 2017.
    """
    expect_shape(returns.shape, probabilities=probabilities)
    position = (returns.clip(v_min, v_max) - v_min) * ((n_atoms - 1) / (v_max - v_min))
    atoms = arange(n_atoms, returns.device).astype(returns.dtype)
    nearness = (1 - (position[:, :, None] - atoms).abs()).relu()
    return (probabilities[:, :, None] * nearness).sum(1)


def categorical_loss(*, logits_t: Tensor, target: Tensor) -> Tensor:
    """Σ m (log m - log softmax(`logits_t`)), for a projected `target` m. Gives (batch,).

    Both are (batch, atoms). Bellemare et al. (2017) minimise the cross-entropy, which has the same
    gradient; this divergence is 0 at a perfect fit, and so serves as a priority.
    """
    expect_shape(logits_t.shape, target=target)
    return (target * (target.clip(min=1e-30).log() - logits_t.log_softmax(1))).sum(1)


def quantile_loss(
    *, quantiles_t: Tensor, fractions_t: Tensor, target: Tensor, delta: float = 1.0
) -> Tensor:
    """The quantile Huber loss, summed over quantiles and averaged over the target's samples.

        Σ_i mean_j |τ[i] - (u < 0)| huber(u, delta) / delta,  with u = target[j] - quantiles[i]

    `quantiles_t` and their `fractions_t` τ are (batch, n), `target` is (batch, samples), and the
    result (batch,). Dabney et al., "Distributional reinforcement learning with quantile
    regression", 2018. Dividing by `delta` follows their "Implicit quantile networks".
    """
    expect_shape(quantiles_t.shape, fractions_t=fractions_t)
    n_samples = target.shape[1] if target.ndim > 1 else 1
    expect_shape((len(quantiles_t), n_samples), target=target)
    error = target[:, None, :] - quantiles_t[:, :, None]
    weight = where(error < 0, 1 - fractions_t[:, :, None], fractions_t[:, :, None])
    return (weight * huber(error, delta)).sum((1, 2)) / (delta * target.shape[1])
