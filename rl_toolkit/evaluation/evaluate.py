"""Scores a policy by playing episodes with it."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.envs import infos
from rl_toolkit.envs.factory import opened_env
from rl_toolkit.envs.games import MARGIN_KEY, SEAT_KEY, SEATS
from rl_toolkit.envs.types import AnyEnv, EnvLike, Info
from rl_toolkit.errors import InputError, pluralize, short_repr
from rl_toolkit.evaluation.policies import PolicyLike
from rl_toolkit.evaluation.rollout import Rollouts, Step
from rl_toolkit.program.ir import Array
from rl_toolkit.progress import show_progress
from rl_toolkit.settings import as_seed, parse_number

# Student's t at 97.5% for 1 to 4 degrees of freedom, where the series below is not close enough.
_T_975 = (12.706, 4.303, 3.182, 2.776)
_OUTCOMES = "wins", "draws", "losses"


def student_t(dof: int) -> float:
    """Return the 97.5% quantile of Student's t with `dof` degrees of freedom."""
    z = statistics.NormalDist().inv_cdf(0.975)
    series = z + (z**3 + z) / (4 * dof) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * dof**2)
    series += (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * dof**3)
    return _T_975[dof - 1] if dof <= len(_T_975) else series


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The results of the episodes that `evaluate` played.

    Attributes:
        returns: The total reward of each episode, shape (episodes,).
        lengths: The number of steps in each episode, shape (episodes,).
        capped: How many episodes were cut short, at `max_steps` or as a stalled Atari game.
        infos: The last `info` dict of each episode.
    """

    returns: Array
    lengths: Array
    capped: int = 0
    infos: tuple[Info, ...] = field(default=(), repr=False)

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def ci(self) -> tuple[float, float]:
        """The 95% Student-t confidence interval of the mean. It is infinite for one episode."""
        dof = len(self.returns) - 1
        if not dof:
            return -math.inf, math.inf
        half = student_t(dof) * float(self.returns.std(ddof=1)) / math.sqrt(dof + 1)
        return self.mean - half, self.mean + half

    @property
    def outcomes(self) -> dict[str, dict[str, int]]:
        """The wins, draws and losses in a game, for the "first" seat and for the "second"."""
        counts: dict[str, dict[str, int]] = {}
        for info in self.infos:
            if MARGIN_KEY in info:
                seat = counts.setdefault(SEATS[info[SEAT_KEY]], dict.fromkeys(_OUTCOMES, 0))
                seat[_OUTCOMES[1 - int(np.sign(info[MARGIN_KEY]))]] += 1
        return counts

    def __str__(self) -> str:
        n = len(self.returns)
        interval = " (95% interval {:.2f} to {:.2f})".format(*self.ci) if n > 1 else ""
        capped = f"; {self.capped} capped at {self.lengths.max():,} steps" if self.capped else ""
        rates = infos.means(self.infos, [infos.SUCCESS]).values()
        success = "".join(f"; {rate:.0%} success" for rate in rates)
        seats = "".join(
            f"; as {seat} player: " + ", ".join(f"{name} {k:,}" for name, k in counts.items())
            for seat, counts in self.outcomes.items()
        )
        over = f"over {pluralize(n, 'episode')}{capped}{success}{seats}"
        return f"mean return {self.mean:.2f}{interval} {over}"


def evaluate(
    policy: PolicyLike,
    env: EnvLike,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    *,
    epsilon: float = 0.0,
    on_step: Callable[[Step], None] | None = None,
    progress: bool | None = None,
    opponent: PolicyLike | None = None,
) -> Evaluation:
    """Play episodes with a policy, and return their results as an `Evaluation`.

    Args:
        policy: An agent, or a function from `(obs, mask)` to an action.
        env: An environment, an id, a factory or a PettingZoo game, in which the seats alternate.
        episodes: The number of episodes to play.
        seed: The seed of the episodes. For one seed, episode i starts alike for every policy.
        max_steps: The longest episode, by default the environment's time limit or else 10,000.
        epsilon: The probability of a random action.
        on_step: A function that is called with each transition, as a `Step`.
        progress: Whether to show progress. By default it is shown on a terminal or in a notebook.
        opponent: In a game, an agent or function for the other seat. By default it plays randomly.
    """
    for name, given in ("policy", policy), ("opponent", policy if opponent is None else opponent):
        if not isinstance(given, Agent) and not callable(given):
            raise InputError(
                f"`{name}` must be an agent or a function of (obs, mask), not {short_repr(given)}."
            )
    if not (on_step is None or callable(on_step)):
        raise InputError(
            f"`on_step` must be a function of a transition, not {short_repr(on_step)}."
        )
    episodes = parse_number("episodes", episodes, int, 1, 10**7)
    rollouts = Rollouts(
        seeds=derive_seeds(episodes, as_seed(seed), USER_SEEDS),
        max_steps=None if max_steps is None else parse_number("max_steps", max_steps, int, 1),
        epsilon=parse_number("epsilon", epsilon, float, 0, 1),
        on_step=on_step,
        opponent=opponent,
    )
    with opened_env(env) as made, show_progress(lambda: rollouts.status("evaluating"), progress):
        return play(policy, made, rollouts)


def play(policy: PolicyLike | None, env: AnyEnv, rollouts: Rollouts) -> Evaluation:
    returns, lengths, capped, last = zip(*rollouts.play(policy, env), strict=True)
    return Evaluation(np.array(returns), np.array(lengths), sum(capped), last)


USER_SEEDS, SELECTION_SEEDS, REPORT_SEEDS, TRAINING_SEEDS = range(4)


def derive_seeds(n: int, *key: int) -> list[int]:
    """Return the first `n` seeds of the sequence that `key` identifies."""
    return list((np.random.SeedSequence(key).generate_state(n) >> 1).tolist())


class ReturnSample(NamedTuple):
    """The mean, variance and size of a sample of returns."""

    mean: float
    variance: float
    size: int

    @staticmethod
    def of(values: Sequence[float]) -> "ReturnSample":
        variance = statistics.variance(values) if len(values) > 1 else 0.0
        return ReturnSample(statistics.fmean(values), variance, len(values))

    def beats(self, other: "ReturnSample") -> bool:
        """Return whether this mean exceeds the other by more than two standard errors."""
        error = math.sqrt(self.variance / self.size + other.variance / other.size)
        return self.mean - other.mean > 2 * error + 1e-9 * abs(other.mean)
