"""Checks an environment by playing it at random, and reports what the toolkit sees."""

import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from rl_toolkit.agents.encoders import guessed_layouts
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.envs import infos
from rl_toolkit.envs.actions import is_team, own_observation_space, spaces_of
from rl_toolkit.envs.codecs.discrete import ActionIndexer
from rl_toolkit.envs.factory import opened_env
from rl_toolkit.envs.inspection import preserving_statistics, time_limit, warn_of_ignored_parts
from rl_toolkit.envs.probing import completed_sets
from rl_toolkit.envs.sets import SetSettings, sequences_in
from rl_toolkit.envs.spaces import MASK_KEY, Space
from rl_toolkit.envs.types import AnyEnv, EnvLike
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

MAX_SECONDS = 10.0  # After this long, a slow simulator is only played to the end of its episode.
_COMPARED_STEPS = 300
_PURPOSES = "playing", "seeding", "resuming"
Range = tuple[float, float]


@dataclass(frozen=True)
class Report:
    """What `check` found out about an environment. Print it for a readable summary.

    Attributes:
        observation_space: A description of the observation space.
        action_space: A description of the action space.
        n_actions: The number of distinct actions, or None if they are continuous.
        masks: Whether the environment gives action masks.
        time_limit: The limit of its `TimeLimit` wrapper, or None.
        step_microseconds: The mean time of one step.
        seeding_works: Whether the same seed and actions gave the same steps again.
        episodes: The number of episodes that ended.
        mean_return: The mean return of random play, or None if no episode ended.
        observation_range: The smallest and largest value seen in a Box, or None without a Box.
        reward_range: The smallest and largest reward seen.
        info_keys: The keys of `info` that held a number at the end of an episode.
        resumes_exactly: Whether a checkpoint can restore an episode in progress.
        needs_image_layout: Whether it is ambiguous which axis of an image holds the channels.
        steps: The number of steps that were played.
        stopped_early: Whether play stopped before the requested steps, because it was slow.
    """

    observation_space: str
    action_space: str
    n_actions: int | None
    masks: bool
    time_limit: int | None
    step_microseconds: float
    seeding_works: bool
    episodes: int
    mean_return: float | None
    observation_range: Range | None
    reward_range: Range
    info_keys: tuple[str, ...]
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
            "actions": f"{self.action_space}, {_count(self.n_actions)}",
            "action masks": "yes" if self.masks else "no",
            "rewards": _span(self.reward_range),
            "info": ", ".join(self.info_keys) or "no numbers",
            "time limit": f"{self.time_limit} steps" if self.time_limit else "no TimeLimit wrapper",
            "step cost": f"{self.step_microseconds:,.0f} microseconds",
            "seeding": "works",
            "resuming": "exact" if self.resumes_exactly else "continues from a new episode",
            "random return": score,
        }
        if not self.seeding_works:
            lines["seeding"] = "DOES NOT WORK: use self.np_random, after super().reset(seed=seed)"
        if self.needs_image_layout:
            lines["image layout"] = "ambiguous: set `image_layout`"
        if self.stopped_early:
            lines["stopped early"] = f"after {pluralize(self.steps, 'step')}, as it is slow"
        return "\n".join(f"{name:14} {value}" for name, value in lines.items())


def _count(n: int | None) -> str:
    if n is None:
        return "continuous"
    return f"{n} in all" if n < 10**12 else f"about 10^{math.log10(n):.0f} in all"


def _span(bounds: Range) -> str:
    return "from {} to {}".format(*map(format_number, bounds))


def check(
    env: EnvLike, steps: int = 2000, seed: int = 0, *, progress: bool | None = None
) -> Report:
    """Play an environment at random with all the checks of training, and return a `Report`.

    It also steps the environment inside a vector environment, and saves and restores an episode.

    Args:
        env: An environment, an id, a factory or a PettingZoo game.
        steps: The number of steps to play.
        seed: The seed of the environment and of the random actions.
        progress: Whether to show progress. By default it is shown on a terminal or in a notebook.
    """
    steps, seed = parse_number("steps", steps, int, 1), as_seed(seed)
    first, again, vectorized = plays = [_RandomRollout(x, steps) for x in _PURPOSES]
    with opened_env(env) as made, show_progress(lambda: _status(plays), progress):
        policy = PolicySpec(sets=_sets_of(made))
        warn_of_ignored_parts(made, spaces_of(made, policy.sets).observations)
        with preserving_statistics(made):
            current = first.play(_collector_for(made, seed, policy), seed, MAX_SECONDS).current
        affordable = math.ceil(MAX_SECONDS / 4 * first.taken / first.seconds)
        again.steps = vectorized.steps = min(first.taken, affordable, _COMPARED_STEPS)
        with preserving_statistics(made):
            again.play(_collector_for(made, seed, policy), seed)
        with preserving_statistics(made):
            collector = _resumable_collector(made, seed, policy)
            resumes_exactly = _is_restored(vectorized.play(collector, seed))
    actions = current.actions
    returns = [episode.total_reward for episode in first.episodes]
    keys = (key for episode in first.episodes for key in infos.numeric_keys(episode.info))
    return Report(
        observation_space=str(current.space),
        action_space=str(actions.space),
        n_actions=math.prod(actions.sizes) if isinstance(actions, ActionIndexer) else None,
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
    """Plays random legal actions, and records what they led to."""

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
        current, generator = collector.current, np.random.default_rng(seed)
        step = current.host_arrays()
        boxes = [x.kind == "box" and MASK_KEY not in path for path, x in current.space.leaves()]
        deadline, advance = time.perf_counter() + patience, PreparedCall(StepState.advance, current)
        while self.taken < self.steps and not (self.episodes and time.perf_counter() > deadline):
            choices = current.legal_actions()
            mask = None if choices is None else choices.numpy()
            uniform = generator.random(current.action.shape)
            current.action.assign(current.actions.sample(uniform, mask))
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


def _status(plays: list[_RandomRollout]) -> Status:
    play = next((x for x in reversed(plays) if x.taken), plays[0])
    text = f"checking ({play.purpose}): {play.taken:,}/{play.steps:,} steps"
    return Status(min(play.taken / play.steps, 1), text)


def _sets_of(env: AnyEnv) -> SetSettings:
    """Take each Sequence as a set, as the auto recipe does."""
    names = (
        ()
        if isinstance(env, VectorEnv) or is_team(env)
        else sequences_in(own_observation_space(env))
    )
    return completed_sets(env, SetSettings(names))


def _collector_for(env: AnyEnv, seed: int, policy: PolicySpec) -> GymnasiumCollector:
    if isinstance(env, VectorEnv):
        return VectorCollector(env, seed, policy)
    return SyncCollector(env, seed, policy, recorded=False)


def _resumable_collector(env: AnyEnv, seed: int, policy: PolicySpec) -> GymnasiumCollector:
    """Step `env` as a vector of one, which tests the vector path without a second simulator."""
    if isinstance(env, VectorEnv):
        return VectorCollector(env, seed, policy)
    if policy.sets.set_obs:  # A vector cannot batch a Sequence.
        return SyncCollector(env, seed, policy, recorded=True)
    vector = SyncVectorEnv([lambda: SubEnv(env)], autoreset_mode=AutoresetMode.SAME_STEP)
    return VectorCollector(vector, seed, policy)


def _is_restored(collector: Collector) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        archive.write(file := Path(scratch, "episode"), "checkpoint", collector.state_dict())
        return collector.load_state_dict(archive.read(file, "checkpoint")) is None


def _is_ambiguous(space: Space) -> bool:
    try:
        return bool(guessed_layouts(space))
    except InputError:
        return True
