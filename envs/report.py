"""`rl.check`: what an environment looks like to the toolkit."""

import time
from dataclasses import dataclass

import numpy as np
from gymnasium.vector import VectorEnv

from rl_toolkit.envs.inspection import time_limit
from rl_toolkit.envs.kinds import EnvLike
from rl_toolkit.envs.making import opened
from rl_toolkit.envs.normalizers import statistics_kept
from rl_toolkit.envs.stepping import Single
from rl_toolkit.errors import InputError
from rl_toolkit.settings import as_seed, number


@dataclass(frozen=True)
class Report:
    observation_space: str
    action_space: str
    n_actions: int
    masks: bool
    time_limit: int | None
    step_microseconds: float
    seeding_works: bool
    episodes: int
    mean_return: float | None
    """A random policy's; None if no episode ended."""

    def __str__(self) -> str:
        score = (
            "no episode ended"
            if self.mean_return is None
            else f"{self.mean_return:.2f} over {self.episodes} episodes"
        )
        lines = {
            "observations": self.observation_space,
            "actions": f"{self.action_space}, {self.n_actions} in all",
            "action masks": "yes" if self.masks else "no",
            "time limit": f"{self.time_limit} steps" if self.time_limit else "no TimeLimit wrapper",
            "step cost": f"{self.step_microseconds:.0f} microseconds",
            "seeding": "works"
            if self.seeding_works
            else "DOES NOT WORK: draw from self.np_random, after super().reset(seed=seed)",
            "random return": score,
        }
        return "\n".join(f"{name:14} {value}" for name, value in lines.items())


def check(env: EnvLike, steps: int = 2000, seed: int = 0) -> Report:
    """Play random legal actions, with all the checks of training, and report what was found."""
    steps, seed = number("steps", steps, int, 1), as_seed(seed)
    with opened(env) as made:
        if isinstance(made, VectorEnv):
            raise InputError("`check` takes one environment, not a vector environment.")
        stepper = Single(made)
        with statistics_kept(made):
            first, returns, seconds = _play(stepper, steps, seed)
        with statistics_kept(made):
            second, _, _ = _play(stepper, len(first), seed)
    return Report(
        observation_space=str(stepper.space),
        action_space=str(stepper.actions.space),
        n_actions=stepper.actions.n,
        masks=stepper.mask is not None,
        time_limit=time_limit(made),
        step_microseconds=seconds / steps * 1e6,
        seeding_works=first == second,
        episodes=len(returns),
        mean_return=float(np.mean(returns)) if returns else None,
    )


def _play(stepper: Single, steps: int, seed: int) -> tuple[list[object], list[float], float]:
    generator, total, seconds = np.random.default_rng(seed), 0.0, 0.0
    log: list[object] = []
    returns = []
    stepper.reset(seed)
    for step in range(steps):
        legal = stepper.actions.n if stepper.mask is None else np.flatnonzero(stepper.mask)
        action, start = stepper.actions[generator.choice(legal)], time.perf_counter()
        reward, terminated, truncated = stepper.step(action)
        seconds, total = seconds + time.perf_counter() - start, total + reward
        if step < 300:
            log.append((reward, [part.tobytes() for part in stepper.obs]))
        if terminated or truncated:
            returns.append(total)
            total = 0.0
            stepper.reset()
    return log, returns, seconds
