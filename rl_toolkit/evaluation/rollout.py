"""`Step`: one transition, as a user's `on_step` gets it."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.datasets.episodes import refuse_labels
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.atari import StallDetector, is_atari
from rl_toolkit.envs.inspection import preserving_statistics, time_limit
from rl_toolkit.envs.spaces import Space
from rl_toolkit.envs.stepping import SingleStepper
from rl_toolkit.envs.tensor.adapters import TensorTask, TensorVectorEnv, tensor_task_of
from rl_toolkit.envs.types import AnyEnv, Info, Raw, num_envs_of
from rl_toolkit.envs.vector import VectorStepper
from rl_toolkit.envs.vectorize import game_envs_in
from rl_toolkit.errors import InputError
from rl_toolkit.evaluation.policies import (
    EpisodeResult,
    Opponent,
    PolicyLike,
    PolicyRunner,
    with_spaces,
)
from rl_toolkit.evaluation.tensor_rollout import BATCH_EPISODES, TensorRollouts
from rl_toolkit.program.ir import Array
from rl_toolkit.progress import Status
from rl_toolkit.recipes.config import MAX_EPISODE_STEPS
from rl_toolkit.replay.schema import MASK, NEXT_MASK, Transition


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """Its arrays are copies, which may be kept or changed."""

    obs: Raw
    action: Raw
    reward: float
    """The environment's own, before any scaling or clipping."""
    next_obs: Raw
    """At an episode's end, its last observation."""
    terminated: bool
    truncated: bool
    info: Info
    lane: int
    """Which of several environments took it."""
    time: int = 0
    """How many steps of its episode came before it."""
    mask: Array | None = None
    """The legal actions in `obs`, and below in `next_obs`."""
    next_mask: Array | None = None


def step_of(one: Transition, space: Space, info: Info, time: int, env_index: int = 0) -> Step:
    """From one lane's transition."""

    def joined(parts: Sequence[Array]) -> Raw:
        return space.join(part.copy()[()] for part in parts)

    return Step(
        obs=joined(one.obs),
        action=one.action.copy(),
        reward=float(one.reward),
        next_obs=joined(one.next_obs),
        terminated=bool(one.terminated),
        truncated=bool(one.truncated),
        info=info,
        lane=env_index,
        time=time,
        mask=copy.copy(one.extras.get(MASK)),
        next_mask=copy.copy(one.extras.get(NEXT_MASK)),
    )


_Batch = Callable[[list[int]], Iterable[EpisodeResult]]
"""Plays an episode for each seed."""


@dataclass(kw_only=True)
class Rollouts:
    """Episodes to play, one for each seed, and how far that has got."""

    seeds: Sequence[int]
    max_steps: int | None = None
    spare_seeds: Sequence[int] = ()
    """Further episodes, which are played only while there have been fewer than `min_steps`."""
    min_steps: int = 0
    epsilon: float = 0.0
    seconds: float = math.inf
    """No episode but the first begins after this long."""
    before_step: Callable[[], None] | None = None
    on_step: Callable[[Step], None] | None = None
    opponent: PolicyLike | None = None
    """In a game, where None plays at random. An agent has the same `epsilon`."""
    episodes: int = 0
    steps: int = 0

    def status(self, verb: str) -> Status:
        planned = max(self.episodes, len(self.seeds))
        text = f"{verb}: {self.episodes:,}/{planned:,} episodes, {self.steps:,} steps"
        return Status(self.episodes / planned, text)

    def play(self, policy: PolicyLike | None, env: AnyEnv) -> list[EpisodeResult]:
        """None plays at random."""
        refuse_labels(policy.spec.table_schema if isinstance(policy, DQNAgent) else None)
        cap, task = self.max_steps or time_limit(env) or MAX_EPISODE_STEPS, tensor_task_of(env)
        if task and isinstance(policy, DQNAgent) and not self.on_step:
            n_envs, play = (
                BATCH_EPISODES,
                self._compiled(with_spaces(policy, spaces_of(env)), task, cap),
            )
        else:
            n_envs, play = num_envs_of(env), self._in_python(policy, env, cap)
        deadline, played = time.perf_counter() + self.seconds, list[EpisodeResult]()
        every = [*self.seeds, *self.spare_seeds]
        if game_envs_in(env):  # A seed's last bit is the seat.
            every = [seed & ~1 | i % 2 for i, seed in enumerate(every)]
        with preserving_statistics(env), self._with_opponents(env):
            while self._is_unfinished() and not (played and time.perf_counter() > deadline):
                played += play(every[len(played) : len(played) + n_envs])
                self.episodes = len(played)
        return played

    def _with_opponents(self, env: AnyEnv) -> ExitStack:
        stack, game_envs = ExitStack(), game_envs_in(env)
        if self.opponent is not None and not game_envs:
            raise InputError("`opponent` is for a two-player game, and this environment is none.")
        epsilon = self.epsilon if isinstance(self.opponent, DQNAgent) else 0.0
        for seat in game_envs:
            stack.enter_context(seat.facing(Opponent(self.opponent, seat, epsilon)))
        return stack

    def _compiled(self, agent: DQNAgent, task: TensorTask, cap: int) -> _Batch:
        n_envs = TensorRollouts(agent, task, cap, self.epsilon)

        def play(seeds: list[int]) -> Iterator[EpisodeResult]:
            """Only those that one lane would have got to."""
            for episode in n_envs.play(seeds, self.before_step):
                if self._is_unfinished():
                    self.episodes, self.steps = self.episodes + 1, self.steps + episode.length
                    yield episode

        return play

    def _in_python(self, policy: PolicyLike | None, env: AnyEnv, cap: int) -> _Batch:
        branching = policy.config.branching if isinstance(policy, DQNAgent) else None
        stepper = (
            VectorStepper(env, branching)
            if isinstance(env, VectorEnv)
            else SingleStepper(env, branching)
        )
        runner = PolicyRunner(policy, stepper, self.epsilon)
        may_stall = is_atari(env) and policy is not None and not self.epsilon

        def play(seeds: list[int]) -> Iterable[EpisodeResult]:
            stalls = [StallDetector() for _ in seeds] if may_stall else []
            runner.begin(seeds)
            if isinstance(stepper, SingleStepper):
                return [self._play_one(runner, stepper, seeds[0], cap, stalls)]
            return self._play_batch(runner, stepper, seeds, cap, stalls)

        return play

    def _is_unfinished(self) -> bool:
        return self.episodes < len(self.seeds) or self.steps < self.min_steps

    def _play_one(
        self,
        runner: PolicyRunner,
        current: SingleStepper,
        seed: int,
        cap: int,
        stalls: list[StallDetector],
    ) -> EpisodeResult:
        current.reset(seed)
        total, length, ended = 0.0, 0, False
        while not ended and length < cap:
            if self.before_step:
                self.before_step()
            obs, mask, action = current.obs, current.mask, runner.act()[0]
            reward, terminated, truncated = current.step(action)
            total, length, ended = total + reward, length + 1, terminated or truncated
            self.steps += 1
            if self.on_step:
                taken = np.asarray(action)[()]
                step = Transition(
                    obs,
                    taken,
                    reward,
                    current.obs,
                    terminated,
                    truncated,
                    {MASK: mask, NEXT_MASK: current.mask},
                )
                self.on_step(step_of(step, current.space, current.info(), length - 1))
            if stalls and stalls[0].observe(current.obs[0], reward):
                break
        return EpisodeResult(total, length, not ended, current.info())

    def _play_batch(
        self,
        runner: PolicyRunner,
        current: VectorStepper,
        seeds: list[int],
        cap: int,
        stalls: list[StallDetector],
    ) -> Iterator[EpisodeResult]:
        """One episode per lane: taking the first to end would favour short ones."""
        listed = isinstance(current.env.unwrapped, SyncVectorEnv | AsyncVectorEnv | TensorVectorEnv)
        current.reset(seeds + [0] * (current.n_envs - len(seeds)) if listed else seeds[0])
        playing, totals, length = (
            np.arange(current.n_envs) < len(seeds),
            np.zeros(current.n_envs),
            0,
        )
        over: dict[int, EpisodeResult] = {}
        while playing.any():
            if self.before_step:
                self.before_step()
            obs, mask, actions = current.obs, current.mask, runner.act()[0]
            next_obs, legal, reward, terminated, truncated, ended, _ = current.step(actions)
            totals, length, n_envs = totals + reward, length + 1, playing.nonzero()[0]
            self.steps += len(n_envs)
            if self.on_step:
                steps = Transition(
                    obs,
                    actions,
                    reward,
                    next_obs,
                    terminated,
                    truncated,
                    {MASK: mask, NEXT_MASK: legal},
                )
                for env_index in n_envs.tolist():
                    step, info = steps.of_env(env_index), current.info(env_index)
                    self.on_step(step_of(step, current.space, info, length - 1, env_index))
            done = ended | (length >= cap)
            for env_index in n_envs.tolist() if stalls else ():
                done[env_index] |= stalls[env_index].observe(
                    next_obs[0][env_index], reward[env_index]
                )
            for env_index in (playing & done).nonzero()[0].tolist():
                over[env_index] = EpisodeResult(
                    totals[env_index], length, not ended[env_index], current.info(env_index)
                )
            playing &= ~done
        return (over[env_index] for env_index in range(len(seeds)))
