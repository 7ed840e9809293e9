"""`evaluate`."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.agent import DQNAgent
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


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Played episodes: their `returns` and `lengths` as arrays, and the last of their `infos`.

    `capped` counts those that were cut short.
    """

    returns: Array
    lengths: Array
    capped: int = 0
    """How many episodes were cut short: at `max_steps`, or as a stalled Atari game."""
    infos: tuple[Info, ...] = field(default=(), repr=False)
    """Each episode's last `info`."""

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def ci(self) -> tuple[float, float]:
        """The 95% Student-t interval of the mean. One episode gives an endless one."""
        free = len(self.returns) - 1
        if not free:
            return -math.inf, math.inf
        z = statistics.NormalDist().inv_cdf(0.975)
        series = z + (z**3 + z) / (4 * free) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * free**2)
        series += (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * free**3)
        t = _T_975[free - 1] if free <= len(_T_975) else series
        half = t * float(self.returns.std(ddof=1)) / math.sqrt(free + 1)
        return self.mean - half, self.mean + half

    @property
    def outcomes(self) -> dict[str, dict[str, int]]:
        """For a game: the wins, draws and losses in the "first" seat and in the "second"."""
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
        game_envs = "".join(
            f"; as {seat} player: " + ", ".join(f"{name} {k:,}" for name, k in counts.items())
            for seat, counts in self.outcomes.items()
        )
        over = f"over {pluralize(n, 'episode')}{capped}{success}{game_envs}"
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
    """Play `episodes` of `env` with a `policy`: an agent, greedily, or a function of (obs, mask).

    Gives an `Evaluation`. For one `seed`, episode i is the same for every policy. `max_steps` is by
    default the environment's time limit, or 10,000 if it has none. `epsilon` is the chance of a
    random action, and `on_step` is given each transition. `progress` is by default shown on a
    terminal and in a notebook.

    In a two-player game the seats alternate, and `opponent` is an agent, a function, or by default
    a random player.
    """
    for name, given in ("policy", policy), ("opponent", policy if opponent is None else opponent):
        if not isinstance(given, DQNAgent) and not callable(given):
            raise InputError(
                f"`{name}` must be an agent or a function of (obs, mask), not {short_repr(given)}."
            )
    if not (on_step is None or callable(on_step)):
        raise InputError(
            f"`on_step` must be a function of a transition, not {short_repr(on_step)}."
        )
    rollouts = Rollouts(
        seeds=derive_seeds(
            parse_number("episodes", episodes, int, 1, 10**7), as_seed(seed), USER_SEEDS
        ),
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
    """The first seeds of a sequence that `key` names."""
    return list((np.random.SeedSequence(key).generate_state(n) >> 1).tolist())


class ReturnSample(NamedTuple):
    """Some returns."""

    mean: float
    variance: float
    size: int

    @staticmethod
    def of(values: Sequence[float]) -> "ReturnSample":
        variance = statistics.variance(values) if len(values) > 1 else 0.0
        return ReturnSample(statistics.fmean(values), variance, len(values))

    def beats(self, other: "ReturnSample") -> bool:
        """By two standard errors."""
        error = math.sqrt(self.variance / self.size + other.variance / other.size)
        return self.mean - other.mean > 2 * error + 1e-9 * abs(other.mean)
