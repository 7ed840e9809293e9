"""Chooses the actions of an evaluation."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.actor import greedy_call
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.base import BaseAgent
from rl_toolkit.agents.builder import bind_spaces
from rl_toolkit.agents.recurrent import zero_rnn_state
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.envs.games import GameEnv, Turn
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.stepping import SingleStepper, Stepper
from rl_toolkit.envs.types import Info, Raw
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.schema import Transition

PolicyLike = DQNAgent | Callable[[Raw, Array | None], Raw]


class EpisodeResult(NamedTuple):
    total_reward: float
    length: int
    capped: bool
    info: Info


def with_spaces(agent: DQNAgent, spaces: Spaces) -> DQNAgent:
    """An agent without spaces would take on the environment's, so a shallow copy does that."""
    agent = agent if agent.spec.spaces else copy.copy(agent)
    bind_spaces(agent, spaces)
    return agent


def require_masks(agent: BaseAgent, given: bool) -> None:
    if agent.spec.masked and not given:
        raise InputError(
            "This agent was trained with action masks, but the environment gives none."
        )


def episode_generator(seed: int) -> np.random.Generator:
    """An episode's random actions follow from its seed, in whichever lane it is played."""
    return np.random.default_rng([seed, 1])


class Player:
    """Gives the action, or one per lane, for the stepper's present state."""

    def __init__(self, policy: PolicyLike | None, stepper: Stepper, epsilon: float) -> None:
        policy = with_spaces(policy, stepper.spaces) if isinstance(policy, DQNAgent) else policy
        self._policy, self._now = policy, stepper
        self.epsilon = 1.0 if policy is None else epsilon
        self._single = isinstance(stepper, SingleStepper)
        self._greedy: PreparedCall | None = None  # Only a reset shows whether there are masks.
        self.memory = (
            zero_rnn_state(policy.model, stepper.n_envs) if isinstance(policy, DQNAgent) else None
        )
        self._generators: list[np.random.Generator] = []
        self.explored = False
        """Whether the last action was a random one, in every lane."""

    def begin(self, seeds: list[int]) -> None:
        if self.epsilon:
            padded = seeds + [0] * (self._now.n_envs - len(seeds))
            self._generators = list(map(episode_generator, padded))
        if self.memory is not None:
            self.memory = np.zeros_like(self.memory)

    def act(self) -> Raw:
        current, policy = self._now, self._policy
        forced = self._drawn() if self.epsilon else None
        self.explored = forced is not None and bool(forced.min() >= 0)
        if forced is not None and self.explored and self.memory is None:
            numbers = forced
        elif isinstance(policy, DQNAgent):
            numbers = self._by_agent(policy, forced)
        else:
            return self._by_function(forced)
        if self._single and not current.actions.shape:
            return current.actions.own[numbers.item()]
        return current.actions[np.asarray(numbers)[0] if self._single else np.asarray(numbers)]

    def _drawn(self) -> Array:
        """The numbers of each lane's random action, or -1 where it is to take none."""
        current = self._now
        draws = np.array([x.random(1 + len(current.actions.branches)) for x in self._generators])
        numbers = current.actions.at(
            draws[:, 1:].reshape(-1, *current.actions.shape), current.choices()
        )
        numbers[draws[:, 0] >= self.epsilon] = -1
        return numbers

    def _by_agent(self, agent: DQNAgent, forced: Array | None) -> Array:
        current = self._now
        if self._greedy is None:
            require_masks(agent, current.mask is not None)
            self._greedy = greedy_call(agent, current.n_envs, current.mask is not None)
        seen = current.obs if current.mask is None else [*current.obs, current.mask]
        if self.memory is not None:
            numbers, self.memory = self._greedy.run(
                [*seen, self.memory, -1 if forced is None else forced]
            )
            return numbers
        best = self._greedy.run(seen)[0]
        return best if forced is None else np.where(forced < 0, best, forced)

    def _by_function(self, forced: Array | None) -> Raw:
        policy, current = self._policy, self._now
        assert callable(policy)
        if isinstance(current, SingleStepper):
            return policy(current.raw, current.mask)
        actions = np.array([policy(*self._env_index(i)) for i in range(current.n_envs)])
        if forced is not None:
            random = forced.reshape(current.n_envs, -1)[:, 0] >= 0
            actions[random] = current.actions[forced[random]]
        return actions

    def _env_index(self, i: int) -> tuple[Raw, Array | None]:
        current = self._now
        return current.space.join(
            x[i] for x in current.obs
        ), None if current.mask is None else current.mask[i]


class Opponent:
    def __init__(self, policy: PolicyLike | None, seat: GameEnv, epsilon: float = 0.0) -> None:
        self._view = SingleStepper(
            seat, policy.config.branching if isinstance(policy, DQNAgent) else None
        )
        self.player = Player(policy, self._view, epsilon)
        self.steps: list[tuple[Transition, bool]] = []
        """Those of the present game, each with whether its action was a random one."""

    def begin(self, seed: int) -> None:
        self.player.begin([seed])
        self.steps = []

    def reply(self, turn: Turn) -> Raw:
        view, player = self._view, self.player
        view.observe(turn.obs, turn.info, turn.over)
        if self.steps:
            last, _ = self.steps[-1]
            last.reward += turn.reward
            last.terminated, last.truncated = turn.terminated, turn.truncated
            last.next_obs, last.next_mask = view.obs, view.mask
        if turn.over:
            return None
        memory = None if player.memory is None else np.array(player.memory)[0]
        action, early = player.act(), 0.0 if self.steps else turn.reward
        step = Transition(
            view.obs, action, early, view.obs, False, True, view.mask, view.mask, memory
        )
        self.steps.append((step, player.explored))
        return action
