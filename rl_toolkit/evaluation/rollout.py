"""Plays seeded episodes with a policy, in Python or in a compiled loop."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import sets_of
from rl_toolkit.datasets.conversion import refuse_labels
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.atari import StallDetector, is_atari
from rl_toolkit.envs.inspection import preserving_statistics, time_limit
from rl_toolkit.envs.sets import NO_SETS, SetSettings, unpadded
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.envs.stepping import SingleStepper, copy_arrays
from rl_toolkit.envs.team_envs import TeamEnv
from rl_toolkit.envs.teams import team_of
from rl_toolkit.envs.tensor.adapters import TensorTask, TensorVectorEnv, tensor_task_of
from rl_toolkit.envs.types import AnyEnv, Info, Raw, num_envs_of
from rl_toolkit.envs.vector import VectorStepper, stepper_for
from rl_toolkit.envs.vectorize import game_envs_in
from rl_toolkit.errors import InputError
from rl_toolkit.evaluation.policies import (
    EpisodeResult,
    Opponent,
    PolicyLike,
    PolicyRunner,
    branching_of,
    spaces_for,
    with_spaces,
)
from rl_toolkit.evaluation.tensor_rollout import BATCH_EPISODES, TensorRollouts
from rl_toolkit.players import ABSENT, STATUS_KEY
from rl_toolkit.program.ir import Array
from rl_toolkit.progress import Status
from rl_toolkit.recipes.config import MAX_EPISODE_STEPS
from rl_toolkit.replay.schema import MASK, NEXT_MASK, Transition


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """One transition, as `on_step` receives it. Its arrays are copies, which may be kept.

    In a team, the observations and the action are dicts by player.

    Attributes:
        obs: The observation in which the action was taken.
        action: The action, in the environment's own form.
        reward: The environment's reward, before any scaling or clipping.
        next_obs: The next observation. At the end of an episode it is the last one, not a reset's.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether the episode was cut off, as by a time limit.
        info: The `info` dict that `step` returned.
        lane: The index of the sub-environment that took the step.
        time: The number of earlier steps in the episode.
        mask: The legal actions in `obs`, or None without masks.
        next_mask: The legal actions in `next_obs`, or None without masks.
    """

    obs: Raw
    action: Raw
    reward: float
    next_obs: Raw
    terminated: bool
    truncated: bool
    info: Info
    lane: int
    time: int = 0
    mask: Array | None = None
    next_mask: Array | None = None


def step_of(one: Transition, spaces: Spaces, info: Info, time: int, env_index: int = 0) -> Step:
    """Convert one sub-environment's transition to a `Step`."""
    space, action = spaces.observations, copy_arrays(one.action)
    obs, next_obs = (
        unpadded(space, space.join(part.copy()[()] for part in parts))
        for parts in (one.obs, one.next_obs)
    )
    if space.players:
        team = team_of(spaces)
        obs, next_obs = map(team.observations_by_player, (obs, next_obs))
        acted = np.array(team.names, object)[info[STATUS_KEY] != ABSENT]
        action = {name: team.action_of(name, action) for name in acted}
    return Step(
        obs=obs,
        action=action,
        reward=float(one.reward),
        next_obs=next_obs,
        terminated=bool(one.terminated),
        truncated=bool(one.truncated),
        info=info,
        lane=env_index,
        time=time,
        mask=copy.copy(one.extras.get(MASK)),
        next_mask=copy.copy(one.extras.get(NEXT_MASK)),
    )


_PlayEpisodes = Callable[[list[int]], Iterable[EpisodeResult]]  # Plays one episode per seed.


def _as_recorded(action: Raw, space: Space) -> Raw:
    """Copy an action before the environment can change it. A discrete one becomes NumPy's."""
    return copy_arrays(action) if space.children or space.low else np.array(action)[()]


@dataclass(kw_only=True)
class Rollouts:
    """The episodes to play, one per seed, and the progress made on them.

    Attributes:
        spare_seeds: Further episodes, which are played only while `steps` is below `min_steps`.
        seconds: The time after which no further episode begins.
        opponent: The other player in a game, or None for random play. An agent shares `epsilon`.
        like: For random play, an agent whose sets tell which actions there are.
    """

    seeds: Sequence[int]
    max_steps: int | None = None
    spare_seeds: Sequence[int] = ()
    min_steps: int = 0
    epsilon: float = 0.0
    seconds: float = math.inf
    before_step: Callable[[], None] | None = None
    on_step: Callable[[Step], None] | None = None
    opponent: PolicyLike | None = None
    like: Agent | None = None
    episodes: int = 0
    steps: int = 0

    def status(self, verb: str) -> Status:
        planned = max(self.episodes, len(self.seeds))
        text = f"{verb}: {self.episodes:,}/{planned:,} episodes, {self.steps:,} steps"
        return Status(self.episodes / planned, text)

    def play(self, policy: PolicyLike | None, env: AnyEnv) -> list[EpisodeResult]:
        """Play the episodes with `policy`, or with random actions if it is None."""
        refuse_labels(policy.spec.table_schema if isinstance(policy, Agent) else None)
        cap, task = self.max_steps or time_limit(env) or MAX_EPISODE_STEPS, tensor_task_of(env)
        owner = policy if isinstance(policy, Agent) else self.like
        sets = sets_of(owner.config) if owner else NO_SETS
        needs_python = self.on_step or env.render_mode or sets.item_actions
        if task and isinstance(policy, Agent) and not needs_python:
            agent = with_spaces(policy, spaces_of(env, sets))
            n_envs, play = BATCH_EPISODES, self._compiled(agent, task, cap)
        else:
            n_envs, play = num_envs_of(env), self._in_python(policy, env, cap, sets)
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
            raise InputError(
                "`opponent` is for a two-player game, but this environment is not one."
            )
        epsilon = self.epsilon if isinstance(self.opponent, Agent) else 0.0
        for seat in game_envs:
            stack.enter_context(seat.facing(Opponent(self.opponent, seat, epsilon)))
        return stack

    def _compiled(self, agent: Agent, task: TensorTask, cap: int) -> _PlayEpisodes:
        rollouts = TensorRollouts(agent, task, cap, self.epsilon)

        def play(seeds: list[int]) -> Iterator[EpisodeResult]:
            """Yield only the episodes that playing one at a time would have reached."""
            for episode in rollouts.play(seeds, self.before_step):
                if self._is_unfinished():
                    self.episodes, self.steps = self.episodes + 1, self.steps + episode.length
                    yield episode

        return play

    def _in_python(
        self, policy: PolicyLike | None, env: AnyEnv, cap: int, sets: SetSettings
    ) -> _PlayEpisodes:
        if isinstance(env.unwrapped, TeamEnv) and policy and not isinstance(policy, Agent):
            policy = env.unwrapped.stacked_policy(policy)
        spaces = spaces_for(policy, env, self.epsilon, sets)
        stepper = stepper_for(env, branching_of(policy), spaces)
        runner = PolicyRunner(policy, stepper, self.epsilon)
        may_stall = is_atari(env) and policy is not None and not self.epsilon

        def play(seeds: list[int]) -> Iterable[EpisodeResult]:
            stalls = [StallDetector() for _ in seeds] if may_stall else []
            runner.begin(seeds)
            if isinstance(stepper, SingleStepper):
                stepper.reset(seeds[0])
                return [self._play_one(runner, stepper, cap, stalls)]
            return self._play_batch(runner, stepper, seeds, cap, stalls)

        return play

    def _is_unfinished(self) -> bool:
        spare = len(self.seeds) + len(self.spare_seeds) - self.episodes
        return self.episodes < len(self.seeds) or (self.steps < self.min_steps and spare > 0)

    def _play_one(
        self, runner: PolicyRunner, env: SingleStepper, cap: int, stalls: list[StallDetector]
    ) -> EpisodeResult:
        total, length, ended = 0.0, 0, False
        while not ended and length < cap:
            if self.before_step:
                self.before_step()
            obs, mask, action = env.obs, env.mask, runner.act()[0]
            taken = _as_recorded(action, env.spaces.actions) if self.on_step else None
            reward, terminated, truncated = env.step(action)
            total, length, ended = total + reward, length + 1, terminated or truncated
            self.steps += 1
            if self.on_step:
                masks = {MASK: mask, NEXT_MASK: env.mask}
                step = Transition(obs, taken, reward, env.obs, terminated, truncated, masks)
                self.on_step(step_of(step, env.spaces, env.info(), length - 1))
            if stalls and stalls[0].observe(env.obs[0], reward):
                break
        return EpisodeResult(total, length, not ended, env.info())

    def _play_batch(
        self,
        runner: PolicyRunner,
        env: VectorStepper,
        seeds: list[int],
        cap: int,
        stalls: list[StallDetector],
    ) -> Iterator[EpisodeResult]:
        """Play one episode per sub-environment. Taking the first to end would favour short ones."""
        takes_list = isinstance(env.env.unwrapped, SyncVectorEnv | AsyncVectorEnv | TensorVectorEnv)
        env.reset(seeds + [0] * (env.n_envs - len(seeds)) if takes_list else seeds[0])
        playing, totals, length = np.arange(env.n_envs) < len(seeds), np.zeros(env.n_envs), 0
        results: dict[int, EpisodeResult] = {}
        while playing.any():
            if self.before_step:
                self.before_step()
            obs, mask, actions = env.obs, env.mask, runner.act()[0]
            next_obs, next_mask, reward, terminated, truncated, ended, _ = env.step(actions)
            totals, length, active = totals + reward, length + 1, playing.nonzero()[0].tolist()
            self.steps += len(active)
            if self.on_step:
                masks = {MASK: mask, NEXT_MASK: next_mask}
                steps = Transition(obs, actions, reward, next_obs, terminated, truncated, masks)
                for i in active:
                    self.on_step(step_of(steps.of_env(i), env.spaces, env.info(i), length - 1, i))
            done = ended | (length >= cap)
            for i in active if stalls else ():
                done[i] |= stalls[i].observe(next_obs[0][i], reward[i])
            for i in (playing & done).nonzero()[0].tolist():
                results[i] = EpisodeResult(totals[i], length, not ended[i], env.info(i))
            playing &= ~done
        return (results[i] for i in range(len(seeds)))
