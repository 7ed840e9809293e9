"""`evaluate`."""

import copy
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_toolkit.agents.acting import Chooser
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.envs.inspection import time_limit
from rl_toolkit.envs.making import open_env
from rl_toolkit.envs.normalizers import statistics_kept
from rl_toolkit.envs.stepping import Single, Stepper
from rl_toolkit.envs.vectors import Vector
from rl_toolkit.errors import InputError, brief
from rl_toolkit.program.ir import Array
from rl_toolkit.runs.config import MAX_EPISODE_STEPS
from rl_toolkit.settings import as_seed, number

# Student's t at 97.5% for 1 to 4 degrees of freedom, where the series below is not close enough.
_T_975 = (12.706, 4.303, 3.182, 2.776)
# The purposes that seeds are drawn for. Their episodes never coincide.
USER, SELECTION, REPORT, TRAINING = range(4)


@dataclass(frozen=True, eq=False)
class Evaluation:
    returns: Array
    lengths: Array
    capped: int = 0
    """How many episodes were cut short at `max_steps`."""

    @property
    def mean(self) -> float:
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

    def __str__(self) -> str:
        n = len(self.returns)
        interval = " (95% interval {:.2f} to {:.2f})".format(*self.ci) * (n > 1)
        capped = f"; {self.capped} capped at {self.lengths.max():,} steps" * bool(self.capped)
        return f"mean return {self.mean:.2f}{interval} over {n:,} episode{'s' * (n > 1)}{capped}"


def derive_seeds(n: int, *key: int) -> list[int]:
    """The first seeds of a sequence that `key` names."""
    return list((np.random.SeedSequence(key).generate_state(n) >> 1).tolist())


def evaluate(
    policy: DQNAgent | Callable[[Any, Any], Any],
    env: Any,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
) -> Evaluation:
    """Play episodes with an agent, greedily, or with a function of `(obs, mask)`.

    Episode i has the same seed for every policy. `max_steps` is by default the environment's time
    limit, or 10,000 if it has none.
    """
    seeds = derive_seeds(number("episodes", episodes, int, 1, 10**7), as_seed(seed), USER)
    return play(policy, env, seeds, max_steps)


def play(
    policy: Any,
    env: Any,
    seeds: Sequence[int],
    max_steps: int | None,
    each_step: Callable[[], None] | None = None,
) -> Evaluation:
    if not isinstance(policy, DQNAgent) and not callable(policy):
        raise InputError(
            f"`policy` must be an agent or a function of (obs, mask), not {brief(policy)}."
        )
    with ExitStack() as stack:
        opened = open_env(env)
        if opened is not env:
            stack.callback(opened.close)
        stack.enter_context(statistics_kept(opened))
        cap = (
            time_limit(opened) or MAX_EPISODE_STEPS
            if max_steps is None
            else number("max_steps", max_steps, int, 1)
        )
        if isinstance(opened, VectorEnv):
            rows = _play_together(policy, Vector(opened), seeds, cap, each_step)
        else:
            stepper = Single(opened)
            act = _actor(policy, stepper)
            rows = [_play_one(act, stepper, seed, cap, each_step) for seed in seeds]
    returns, lengths, capped = zip(*rows, strict=True)
    return Evaluation(np.array(returns), np.array(lengths), int(sum(capped)))


def _actor(policy: Any, stepper: Stepper) -> Callable[[], Any]:
    """A function that gives the action, or one per lane, for the stepper's present state."""
    actions, lanes = stepper.actions, stepper.lanes if isinstance(stepper, Vector) else 0
    if not isinstance(policy, DQNAgent):
        if isinstance(stepper, Single):
            return lambda: policy(stepper.raw, stepper.mask)
        return lambda: np.array([policy(*_lane(stepper, i)) for i in range(lanes)])
    # An agent without spaces would take on the environment's, so a shallow copy does that.
    agent = policy if policy._observation_space else copy.copy(policy)
    agent._require(stepper.space, actions.space)
    choose = Chooser().choose

    def act() -> Any:
        if stepper.mask is None and agent._masked:
            raise InputError(
                "This agent was trained with action masks, but the environment gives none."
            )
        numbers = choose(agent, stepper.obs, stepper.mask, 0.0, lanes)
        return actions.table[np.asarray(numbers)] if lanes else actions.own[numbers.item()]

    return act


def _lane(stepper: Stepper, i: int) -> tuple[Any, Any]:
    obs = stepper.space.join(part[i] for part in stepper.obs)
    return obs, None if stepper.mask is None else stepper.mask[i]


def _play_one(
    act: Callable[[], Any], stepper: Single, seed: int, cap: int, each_step: Any
) -> tuple[float, int, bool]:
    stepper.reset(seed)
    total = 0.0
    for length in range(1, cap + 1):
        if each_step:
            each_step()
        reward, terminated, truncated = stepper.step(act())
        total += reward
        if terminated or truncated:
            return total, length, False
    return total, cap, True


def _play_together(
    policy: Any, stepper: Vector, seeds: Sequence[int], cap: int, each_step: Any
) -> list[Any]:
    """One episode per lane at a time: taking the first to end would favour short ones."""
    act, n = _actor(policy, stepper), stepper.lanes
    rows: list[Any] = []
    for start in range(0, len(seeds), n):
        wave = [*seeds[start : start + n], *[0] * n][:n]
        listed = isinstance(stepper.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        stepper.reset(wave if listed else wave[0])
        totals, lengths, playing = (
            np.zeros(n),
            np.zeros(n, int),
            np.arange(start, start + n) < len(seeds),
        )
        while playing.any() and lengths.max() < cap:
            if each_step:
                each_step()
            outcome = stepper.step(act())
            totals, lengths = totals + outcome.reward * playing, lengths + playing
            playing &= ~outcome.ended
        rows += zip(totals, lengths, playing, strict=True)
    return rows[: len(seeds)]
