"""`rl.check`: what an environment looks like to the toolkit."""

import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoding import require_clear_layouts
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.envs import infos
from rl_toolkit.envs.inspection import note_left_out, time_limit
from rl_toolkit.envs.kinds import EnvLike, Lanes, SomeEnv
from rl_toolkit.envs.lanes import Lane
from rl_toolkit.envs.making import opened
from rl_toolkit.envs.normalizers import statistics_kept
from rl_toolkit.envs.spaces import MASK_KEY, Space
from rl_toolkit.errors import InputError, format_number, pluralize
from rl_toolkit.progress import Status, show_progress
from rl_toolkit.settings import as_seed, parse_number
from rl_toolkit.storage import archive
from rl_toolkit.training.present import Present
from rl_toolkit.training.sources.base import Episode, Needs, Source
from rl_toolkit.training.sources.gymnasium import GymnasiumSource
from rl_toolkit.training.sources.in_turn import InTurnSource
from rl_toolkit.training.sources.vector import VectorSource

PATIENCE = 10.0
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
    first, again, as_lane = _Walk("playing", steps), _Walk("seeding", 0), _Walk("resuming", 0)
    with opened(env) as made, show_progress(lambda: _status(first, again, as_lane), progress):
        note_left_out(made)
        with statistics_kept(made):
            now = first.play(_source(made, seed), seed, PATIENCE).now
        affordable = math.ceil(PATIENCE / 4 * first.taken / first.seconds)
        again.steps = as_lane.steps = min(first.taken, affordable, _COMPARED_STEPS)
        with statistics_kept(made):
            again.play(_source(made, seed), seed)
        with statistics_kept(made):
            lane = as_lane.play(VectorSource(_as_lanes(made), seed, Needs()), seed)
            resumes_exactly = _is_restored(lane)
    returns = [episode.total_reward for episode in first.episodes]
    keys = (key for episode in first.episodes for key in infos.numeric_keys(episode.info))
    return Report(
        observation_space=str(now.space),
        action_space=str(now.actions.space),
        n_actions=math.prod(now.actions.sizes),
        masks=now.mask is not None,
        time_limit=time_limit(made),
        step_microseconds=first.seconds / first.taken * 1e6,
        seeding_works=first.log[: len(again.log)] == again.log,
        episodes=len(returns),
        mean_return=float(np.mean(returns)) if returns else None,
        observation_range=(min(first.values), max(first.values)) if first.values else None,
        reward_range=(min(first.rewards), max(first.rewards)),
        info_keys=tuple(dict.fromkeys(keys)),
        resumes_exactly=resumes_exactly,
        needs_image_layout=_is_ambiguous(now.space),
        steps=first.taken,
        stopped_early=first.taken < steps,
    )


class _Walk:
    """Random play, and what it met."""

    def __init__(self, purpose: str, steps: int) -> None:
        self.purpose, self.steps = purpose, steps
        self.taken, self.seconds = 0, 0.0
        self.episodes: list[Episode] = []
        self.log: list[object] = []
        self.values: list[float] = []
        self.rewards: list[float] = []

    def play(self, source: GymnasiumSource, seed: int, patience: float = math.inf) -> Source:
        now, step, generator = source.now, source.now.in_memory(), np.random.default_rng(seed)
        boxes = [x.kind == "box" and MASK_KEY not in path for path, x in now.space.leaves()]
        deadline, move_on = time.perf_counter() + patience, PreparedCall(Present.move_on, now)
        while self.taken < self.steps and not (self.episodes and time.perf_counter() > deadline):
            choices = now.choices()
            mask = None if choices is None else choices.numpy()
            now.numbers.assign(now.actions.at(generator.random(now.numbers.shape), mask))
            start = time.perf_counter()
            source.take_step()
            self.seconds += time.perf_counter() - start
            move_on.run()
            source.advance()
            real = now.real.numpy()
            self.taken, rewards = now.step, step.reward[real].tolist()
            self.episodes += [episode for _, episode in source.take_episodes()]
            if len(self.log) < _COMPARED_STEPS:
                self.log.append((rewards, [hash(part.tobytes()) for part in step.next_obs]))
            seen = [x for x, is_box in zip(step.next_obs, boxes, strict=True) if is_box and x.size]
            self.values = _extremes(self.values + [f(x) for x in seen for f in (np.min, np.max)])
            self.rewards = _extremes(self.rewards + rewards)
        return source


def _extremes(values: list[float]) -> list[float]:
    return [float(min(values)), float(max(values))] if values else []


def _status(*walks: _Walk) -> Status:
    walk = next((x for x in reversed(walks) if x.taken), walks[0])
    text = f"checking ({walk.purpose}): {walk.taken:,}/{walk.steps:,} steps"
    return Status(min(walk.taken / walk.steps, 1), text)


def _source(env: SomeEnv, seed: int) -> GymnasiumSource:
    if isinstance(env, VectorEnv):
        return VectorSource(env, seed, Needs())
    return InTurnSource(env, [env], seed, recorded=False, can_retry=False, needs=Needs())


def _as_lanes(env: SomeEnv) -> Lanes:
    """One lane takes the same path as several, and needs no second simulator."""
    if isinstance(env, VectorEnv):
        return env
    return SyncVectorEnv([lambda: Lane(env)], autoreset_mode=AutoresetMode.SAME_STEP)


def _is_restored(source: Source) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        archive.write(file := Path(scratch, "episode"), "checkpoint", source.state())
        return source.load(archive.read(file, "checkpoint")) is None


def _is_ambiguous(space: Space) -> bool:
    try:
        require_clear_layouts(space, DQNConfig())
    except InputError:
        return True
    return False
