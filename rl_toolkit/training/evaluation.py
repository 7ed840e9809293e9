"""`evaluate`."""

import copy
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_toolkit.agents.acting import greedy_call
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.building import fit
from rl_toolkit.autodiff.prepared import Prepared
from rl_toolkit.envs.inspection import time_limit
from rl_toolkit.envs.kinds import EnvLike, Raw
from rl_toolkit.envs.making import opened
from rl_toolkit.envs.normalizers import statistics_kept
from rl_toolkit.envs.stepping import Single, Stepper
from rl_toolkit.envs.vectors import Vector
from rl_toolkit.errors import InputError, brief, counted
from rl_toolkit.program.ir import Array
from rl_toolkit.runs.config import MAX_EPISODE_STEPS
from rl_toolkit.settings import as_seed, number
from rl_toolkit.training.seeds import USER, derive_seeds

# Student's t at 97.5% for 1 to 4 degrees of freedom, where the series below is not close enough.
_T_975 = (12.706, 4.303, 3.182, 2.776)
Policy = DQNAgent | Callable[[Raw, Array | None], Raw]
Hook = Callable[[], None] | None


class _Played(NamedTuple):
    total_reward: float
    length: int
    capped: bool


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
        interval = " (95% interval {:.2f} to {:.2f})".format(*self.ci) if n > 1 else ""
        capped = f"; {self.capped} capped at {self.lengths.max():,} steps" if self.capped else ""
        return f"mean return {self.mean:.2f}{interval} over {counted(n, 'episode')}{capped}"


def evaluate(
    policy: Policy,
    env: EnvLike,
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
    policy: Policy,
    env: EnvLike,
    seeds: Sequence[int],
    max_steps: int | None,
    each_step: Hook = None,
) -> Evaluation:
    if not isinstance(policy, DQNAgent) and not callable(policy):
        raise InputError(
            f"`policy` must be an agent or a function of (obs, mask), not {brief(policy)}."
        )
    with opened(env) as made, statistics_kept(made):
        if max_steps is None:
            cap = time_limit(made) or MAX_EPISODE_STEPS
        else:
            cap = number("max_steps", max_steps, int, 1)
        if isinstance(made, VectorEnv):
            played = _play_together(policy, Vector(made), seeds, cap, each_step)
        else:
            stepper = Single(made)
            act = _actor(policy, stepper)
            played = [_play_one(act, stepper, seed, cap, each_step) for seed in seeds]
    returns, lengths, capped = zip(*played, strict=True)
    return Evaluation(np.array(returns), np.array(lengths), int(sum(capped)))


def _actor(policy: Policy, stepper: Stepper) -> Callable[[], Raw]:
    """A function that gives the action, or one per lane, for the stepper's present state."""
    if isinstance(policy, DQNAgent):
        return _Greedy(policy, stepper).act
    if isinstance(stepper, Single):
        return lambda: policy(stepper.raw, stepper.mask)
    return lambda: np.array([policy(*_lane(stepper, i)) for i in range(stepper.lanes)])


class _Greedy:
    def __init__(self, agent: DQNAgent, stepper: Stepper) -> None:
        # An agent without spaces would take on the environment's, so a shallow copy does that.
        self._agent, self._stepper = agent if agent.spec.spaces else copy.copy(agent), stepper
        fit(self._agent, stepper.spaces)
        self._call: Prepared | None = None  # Only a reset shows whether there are masks.
        self._single = isinstance(stepper, Single)

    def act(self) -> Raw:
        now = self._stepper
        if self._call is None:
            if now.mask is None and self._agent.spec.masked:
                raise InputError(
                    "This agent was trained with action masks, but the environment gives none."
                )
            self._call = greedy_call(self._agent, now.lanes, masked=now.mask is not None)
        numbers = self._call.run(now.obs if now.mask is None else [*now.obs, now.mask])[0]
        if self._single:
            return now.actions.own[numbers.item()]
        return now.actions.table[np.asarray(numbers)]


def _lane(stepper: Stepper, i: int) -> tuple[Raw, Array | None]:
    obs = stepper.space.join(part[i] for part in stepper.obs)
    return obs, None if stepper.mask is None else stepper.mask[i]


def _play_one(
    act: Callable[[], Raw], stepper: Single, seed: int, cap: int, each_step: Hook
) -> _Played:
    stepper.reset(seed)
    total = 0.0
    for length in range(1, cap + 1):
        if each_step:
            each_step()
        reward, terminated, truncated = stepper.step(act())
        total += reward
        if terminated or truncated:
            return _Played(total, length, capped=False)
    return _Played(total, cap, capped=True)


def _play_together(
    policy: Policy, stepper: Vector, seeds: Sequence[int], cap: int, each_step: Hook
) -> list[_Played]:
    """One episode per lane at a time: taking the first to end would favour short ones."""
    act, n = _actor(policy, stepper), stepper.lanes
    listed = isinstance(stepper.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    played: list[_Played] = []
    for start in range(0, len(seeds), n):
        wave = list(seeds[start : start + n])
        playing = np.arange(n) < len(wave)
        idle = [0] * (n - len(wave))
        stepper.reset(wave + idle if listed else wave[0])
        totals, lengths = np.zeros(n), np.zeros(n, int)
        while playing.any() and lengths.max() < cap:
            if each_step:
                each_step()
            outcome = stepper.step(act())
            totals, lengths = totals + outcome.reward * playing, lengths + playing
            playing &= ~outcome.ended
        played += map(_Played, totals, lengths, playing)
    return played[: len(seeds)]
