"""Plays episodes with a policy, in one lane or several."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.data.fitting import refuse_labels
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.arcade import StallDetector, is_atari
from rl_toolkit.envs.inspection import time_limit
from rl_toolkit.envs.kinds import SomeEnv, lanes_of
from rl_toolkit.envs.lanes import seats_in
from rl_toolkit.envs.normalizers import statistics_kept
from rl_toolkit.envs.stepping import Single
from rl_toolkit.envs.tensors.adapters import Rules, TensorVector, tensor_rules
from rl_toolkit.envs.vectors import Vector
from rl_toolkit.errors import InputError
from rl_toolkit.progress import Status
from rl_toolkit.replay.transition import Transition
from rl_toolkit.runs.config import MAX_EPISODE_STEPS
from rl_toolkit.training.compiled_play import LANES, CompiledPlay
from rl_toolkit.training.players import Played, Player, Policy, fitted
from rl_toolkit.training.rivals import Rival
from rl_toolkit.training.steps import Step, step_of

_Batch = Callable[[list[int]], Iterable[Played]]
"""Plays an episode for each seed."""


@dataclass(kw_only=True)
class Match:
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
    opponent: Policy | None = None
    """In a game, where None plays at random. An agent has the same `epsilon`."""
    episodes: int = 0
    steps: int = 0

    def status(self, verb: str) -> Status:
        planned = max(self.episodes, len(self.seeds))
        text = f"{verb}: {self.episodes:,}/{planned:,} episodes, {self.steps:,} steps"
        return Status(self.episodes / planned, text)

    def play(self, policy: Policy | None, env: SomeEnv) -> list[Played]:
        """None plays at random."""
        refuse_labels(policy.spec.legend if isinstance(policy, DQNAgent) else None)
        cap, rules = self.max_steps or time_limit(env) or MAX_EPISODE_STEPS, tensor_rules(env)
        if rules and isinstance(policy, DQNAgent) and not self.on_step:
            lanes, play = LANES, self._compiled(fitted(policy, spaces_of(env)), rules, cap)
        else:
            lanes, play = lanes_of(env), self._in_python(policy, env, cap)
        deadline, played = time.perf_counter() + self.seconds, list[Played]()
        every = [*self.seeds, *self.spare_seeds]
        if seats_in(env):  # A seed's last bit is the seat.
            every = [seed & ~1 | i % 2 for i, seed in enumerate(every)]
        with statistics_kept(env), self._seated(env):
            while self._is_unfinished() and not (played and time.perf_counter() > deadline):
                played += play(every[len(played) : len(played) + lanes])
                self.episodes = len(played)
        return played

    def _seated(self, env: SomeEnv) -> ExitStack:
        stack, seats = ExitStack(), seats_in(env)
        if self.opponent is not None and not seats:
            raise InputError("`opponent` is for a two-player game, and this environment is none.")
        epsilon = self.epsilon if isinstance(self.opponent, DQNAgent) else 0.0
        for seat in seats:
            stack.enter_context(seat.facing(Rival(self.opponent, seat, epsilon)))
        return stack

    def _compiled(self, agent: DQNAgent, rules: Rules, cap: int) -> _Batch:
        lanes = CompiledPlay(agent, rules, cap, self.epsilon)

        def play(seeds: list[int]) -> Iterator[Played]:
            """Only those that one lane would have got to."""
            for episode in lanes.play(seeds, self.before_step):
                if self._is_unfinished():
                    self.episodes, self.steps = self.episodes + 1, self.steps + episode.length
                    yield episode

        return play

    def _in_python(self, policy: Policy | None, env: SomeEnv, cap: int) -> _Batch:
        branching = policy.config.branching if isinstance(policy, DQNAgent) else None
        stepper = Vector(env, branching) if isinstance(env, VectorEnv) else Single(env, branching)
        player = Player(policy, stepper, self.epsilon)
        may_stall = is_atari(env) and policy is not None and not self.epsilon

        def play(seeds: list[int]) -> Iterable[Played]:
            stalls = [StallDetector() for _ in seeds] if may_stall else []
            player.begin(seeds)
            if isinstance(stepper, Single):
                return [self._alone(player, stepper, seeds[0], cap, stalls)]
            return self._together(player, stepper, seeds, cap, stalls)

        return play

    def _is_unfinished(self) -> bool:
        return self.episodes < len(self.seeds) or self.steps < self.min_steps

    def _alone(
        self, player: Player, now: Single, seed: int, cap: int, stalls: list[StallDetector]
    ) -> Played:
        now.reset(seed)
        total, length, ended = 0.0, 0, False
        while not ended and length < cap:
            if self.before_step:
                self.before_step()
            obs, mask, action = now.obs, now.mask, player.act()
            reward, terminated, truncated = now.step(action)
            total, length, ended = total + reward, length + 1, terminated or truncated
            self.steps += 1
            if self.on_step:
                taken = np.asarray(action)[()]
                step = Transition(
                    obs, taken, reward, now.obs, terminated, truncated, mask, now.mask
                )
                self.on_step(step_of(step, now.space, now.info(), length - 1))
            if stalls and stalls[0].sees(now.obs[0], reward):
                break
        return Played(total, length, not ended, now.info())

    def _together(
        self, player: Player, now: Vector, seeds: list[int], cap: int, stalls: list[StallDetector]
    ) -> Iterator[Played]:
        """One episode per lane: taking the first to end would favour short ones."""
        listed = isinstance(now.env.unwrapped, SyncVectorEnv | AsyncVectorEnv | TensorVector)
        now.reset(seeds + [0] * (now.lanes - len(seeds)) if listed else seeds[0])
        playing, totals, length = np.arange(now.lanes) < len(seeds), np.zeros(now.lanes), 0
        over: dict[int, Played] = {}
        while playing.any():
            if self.before_step:
                self.before_step()
            obs, mask, actions = now.obs, now.mask, player.act()
            next_obs, legal, reward, terminated, truncated, ended, _ = now.step(actions)
            totals, length, lanes = totals + reward, length + 1, playing.nonzero()[0]
            self.steps += len(lanes)
            if self.on_step:
                steps = Transition(
                    obs, actions, reward, next_obs, terminated, truncated, mask, legal
                )
                for lane in lanes.tolist():
                    step, info = steps.pick(lane), now.info(lane)
                    self.on_step(step_of(step, now.space, info, length - 1, lane))
            done = ended | (length >= cap)
            for lane in lanes.tolist() if stalls else ():
                done[lane] |= stalls[lane].sees(next_obs[0][lane], reward[lane])
            for lane in (playing & done).nonzero()[0].tolist():
                over[lane] = Played(totals[lane], length, not ended[lane], now.info(lane))
            playing &= ~done
        return (over[lane] for lane in range(len(seeds)))
