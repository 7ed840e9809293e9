"""`rl.check`: what an environment looks like to the toolkit."""

import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import require_clear_layouts
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.envs import infos
from rl_toolkit.envs.factory import opened_env
from rl_toolkit.envs.inspection import preserving_statistics, time_limit, warn_of_ignored_parts
from rl_toolkit.envs.spaces import MASK_KEY, Space
from rl_toolkit.envs.types import AnyEnv, AnyVectorEnv, EnvLike
from rl_toolkit.envs.vectorize import SubEnv
from rl_toolkit.errors import InputError, format_number, pluralize
from rl_toolkit.progress import Status, show_progress
from rl_toolkit.settings import as_seed, parse_number
from rl_toolkit.storage import archive
from rl_toolkit.training.collectors.base import Collector, Episode
from rl_toolkit.training.collectors.gymnasium import GymnasiumCollector
from rl_toolkit.training.collectors.sync import SyncCollector
from rl_toolkit.training.collectors.vector import VectorCollector
from rl_toolkit.training.step_state import PolicySpec, StepState

MAX_SECONDS = 10.0
"""Seconds, after which a slow simulator is played no further than an episode's end."""
_COMPARED_STEPS = 300
Range = tuple[float, float]


@dataclass(frozen=True)
class Report:
    """What `check` has found. Printing it gives a line for each of its fields that matters."""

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
    observation_range: Range | None
    """The least and the greatest number seen in a Box; None without one."""
    reward_range: Range
    info_keys: tuple[str, ...]
    """Those that had a number at an episode's end."""
    resumes_exactly: bool
    needs_image_layout: bool
    steps: int
    stopped_early: bool

    def __str__(self) -> str:
        score = "no episode ended"
        if self.mean_return is not None:
            score = f"{format_number(self.mean_return)} over {pluralize(self.episodes, 'episode')}"
        lines = {
            "observations": self.observation_space,
            "their values": _span(self.observation_range) if self.observation_range else "discrete",
            "actions": f"{self.action_space}, {_count(self.n_actions)} in all",
            "action masks": "yes" if self.masks else "no",
            "rewards": _span(self.reward_range),
            "info": ", ".join(self.info_keys) or "no numbers",
            "time limit": f"{self.time_limit} steps" if self.time_limit else "no TimeLimit wrapper",
            "step cost": f"{self.step_microseconds:,.0f} microseconds",
            "seeding": "works",
            "resuming": "exact" if self.resumes_exactly else "goes on from a new episode",
            "random return": score,
        }
        if not self.seeding_works:
            lines["seeding"] = (
                "DOES NOT WORK: draw from self.np_random, after super().reset(seed=seed)"
            )
        if self.needs_image_layout:
            lines["image layout"] = "ambiguous: training needs `image_layout`"
        if self.stopped_early:
            lines["stopped early"] = f"after {pluralize(self.steps, 'step')}, as it is slow"
        return "\n".join(f"{name:14} {value}" for name, value in lines.items())


def _count(n: int) -> str:
    return str(n) if n < 10**12 else f"about 10^{math.log10(n):.0f}"


def _span(bounds: Range) -> str:
    return "from {} to {}".format(*map(format_number, bounds))


def check(
    env: EnvLike, steps: int = 2000, seed: int = 0, *, progress: bool | None = None
) -> Report:
    """Play `steps` random legal actions in `env` from `seed`, with all the checks of training.

    Gives a `Report`. It also plays as one of several lanes, and saves and restores an episode as a
    run folder does. `progress` is as in `evaluate`.
    """
    steps, seed = parse_number("steps", steps, int, 1), as_seed(seed)
    first, again, as_sub_env = (
        _RandomRollout("playing", steps),
        _RandomRollout("seeding", 0),
        _RandomRollout("resuming", 0),
    )
    with (
        opened_env(env) as made,
        show_progress(lambda: _status(first, again, as_sub_env), progress),
    ):
        warn_of_ignored_parts(made)
        with preserving_statistics(made):
            current = first.play(_source(made, seed), seed, MAX_SECONDS).current
        affordable = math.ceil(MAX_SECONDS / 4 * first.taken / first.seconds)
        again.steps = as_sub_env.steps = min(first.taken, affordable, _COMPARED_STEPS)
        with preserving_statistics(made):
            again.play(_source(made, seed), seed)
        with preserving_statistics(made):
            env_index = as_sub_env.play(
                VectorCollector(_as_vector_env(made), seed, PolicySpec()), seed
            )
            resumes_exactly = _is_restored(env_index)
    returns = [episode.total_reward for episode in first.episodes]
    keys = (key for episode in first.episodes for key in infos.numeric_keys(episode.info))
    return Report(
        observation_space=str(current.space),
        action_space=str(current.actions.space),
        n_actions=math.prod(current.actions.sizes),
        masks=current.mask is not None,
        time_limit=time_limit(made),
        step_microseconds=first.seconds / first.taken * 1e6,
        seeding_works=first.log[: len(again.log)] == again.log,
        episodes=len(returns),
        mean_return=float(np.mean(returns)) if returns else None,
        observation_range=(min(first.values), max(first.values)) if first.values else None,
        reward_range=(min(first.rewards), max(first.rewards)),
        info_keys=tuple(dict.fromkeys(keys)),
        resumes_exactly=resumes_exactly,
        needs_image_layout=_is_ambiguous(current.space),
        steps=first.taken,
        stopped_early=first.taken < steps,
    )


class _RandomRollout:
    """Random play, and what it met."""

    def __init__(self, purpose: str, steps: int) -> None:
        self.purpose, self.steps = purpose, steps
        self.taken, self.seconds = 0, 0.0
        self.episodes: list[Episode] = []
        self.log: list[object] = []
        self.values: list[float] = []
        self.rewards: list[float] = []

    def play(
        self, collector: GymnasiumCollector, seed: int, patience: float = math.inf
    ) -> Collector:
        current, step, generator = (
            collector.current,
            collector.current.host_arrays(),
            np.random.default_rng(seed),
        )
        boxes = [x.kind == "box" and MASK_KEY not in path for path, x in current.space.leaves()]
        deadline, advance = time.perf_counter() + patience, PreparedCall(StepState.advance, current)
        while self.taken < self.steps and not (self.episodes and time.perf_counter() > deadline):
            choices = current.legal_actions()
            mask = None if choices is None else choices.numpy()
            current.action_index.assign(
                current.actions.sample(generator.random(current.action_index.shape), mask)
            )
            start = time.perf_counter()
            collector.take_step()
            self.seconds += time.perf_counter() - start
            advance.run()
            collector.reset_ended()
            valid = current.valid.numpy()
            self.taken, rewards = current.step, step.reward[valid].tolist()
            self.episodes += [episode for _, episode in collector.take_episodes()]
            if len(self.log) < _COMPARED_STEPS:
                self.log.append((rewards, [hash(part.tobytes()) for part in step.next_obs]))
            seen = [x for x, is_box in zip(step.next_obs, boxes, strict=True) if is_box and x.size]
            self.values = _extremes(self.values + [f(x) for x in seen for f in (np.min, np.max)])
            self.rewards = _extremes(self.rewards + rewards)
        return collector


def _extremes(values: list[float]) -> list[float]:
    return [float(min(values)), float(max(values))] if values else []


def _status(*walks: _RandomRollout) -> Status:
    walk = next((x for x in reversed(walks) if x.taken), walks[0])
    text = f"checking ({walk.purpose}): {walk.taken:,}/{walk.steps:,} steps"
    return Status(min(walk.taken / walk.steps, 1), text)


def _source(env: AnyEnv, seed: int) -> GymnasiumCollector:
    if isinstance(env, VectorEnv):
        return VectorCollector(env, seed, PolicySpec())
    return SyncCollector(env, [env], seed, recorded=False, can_retry=False, policy=PolicySpec())


def _as_vector_env(env: AnyEnv) -> AnyVectorEnv:
    """One lane takes the same path as several, and needs no second simulator."""
    if isinstance(env, VectorEnv):
        return env
    return SyncVectorEnv([lambda: SubEnv(env)], autoreset_mode=AutoresetMode.SAME_STEP)


def _is_restored(collector: Collector) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        archive.write(file := Path(scratch, "episode"), "checkpoint", collector.state_dict())
        return collector.load_state_dict(archive.read(file, "checkpoint")) is None


def _is_ambiguous(space: Space) -> bool:
    try:
        require_clear_layouts(space, DQNConfig())
    except InputError:
        return True
    return False
