"""Chooses the actions of an evaluation."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.acting import greedy_call
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.building import fit
from rl_toolkit.agents.memory import blank_memory
from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.envs.kinds import Info, Raw
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.stepping import Single, Stepper
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array

Policy = DQNAgent | Callable[[Raw, Array | None], Raw]


class Played(NamedTuple):
    total_reward: float
    length: int
    capped: bool
    info: Info


def fitted(agent: DQNAgent, spaces: Spaces) -> DQNAgent:
    """An agent without spaces would take on the environment's, so a shallow copy does that."""
    agent = agent if agent.spec.spaces else copy.copy(agent)
    fit(agent, spaces)
    return agent


def require_masks(agent: AgentParts, given: bool) -> None:
    if agent.spec.masked and not given:
        raise InputError(
            "This agent was trained with action masks, but the environment gives none."
        )


def generator_for(seed: int) -> np.random.Generator:
    """An episode's random actions follow from its seed, in whichever lane it is played."""
    return np.random.default_rng([seed, 1])


class Player:
    """Gives the action, or one per lane, for the stepper's present state."""

    def __init__(self, policy: Policy | None, stepper: Stepper, epsilon: float) -> None:
        policy = fitted(policy, stepper.spaces) if isinstance(policy, DQNAgent) else policy
        self._policy, self._now = policy, stepper
        self.epsilon = 1.0 if policy is None else epsilon
        self._single = isinstance(stepper, Single)
        self._greedy: PreparedCall | None = None  # Only a reset shows whether there are masks.
        self.memory = (
            blank_memory(policy.model, stepper.lanes) if isinstance(policy, DQNAgent) else None
        )
        self._generators: list[np.random.Generator] = []
        self.explored = False
        """Whether the last action was a random one, in every lane."""

    def begin(self, seeds: list[int]) -> None:
        if self.epsilon:
            padded = seeds + [0] * (self._now.lanes - len(seeds))
            self._generators = list(map(generator_for, padded))
        if self.memory is not None:
            self.memory = np.zeros_like(self.memory)

    def act(self) -> Raw:
        now, policy = self._now, self._policy
        forced = self._drawn() if self.epsilon else None
        self.explored = forced is not None and bool(forced.min() >= 0)
        if forced is not None and self.explored and self.memory is None:
            numbers = forced
        elif isinstance(policy, DQNAgent):
            numbers = self._by_agent(policy, forced)
        else:
            return self._by_function(forced)
        if self._single and not now.actions.shape:
            return now.actions.own[numbers.item()]
        return now.actions[np.asarray(numbers)[0] if self._single else np.asarray(numbers)]

    def _drawn(self) -> Array:
        """The numbers of each lane's random action, or -1 where it is to take none."""
        now = self._now
        draws = np.array([x.random(1 + len(now.actions.branches)) for x in self._generators])
        numbers = now.actions.at(draws[:, 1:].reshape(-1, *now.actions.shape), now.choices())
        numbers[draws[:, 0] >= self.epsilon] = -1
        return numbers

    def _by_agent(self, agent: DQNAgent, forced: Array | None) -> Array:
        now = self._now
        if self._greedy is None:
            require_masks(agent, now.mask is not None)
            self._greedy = greedy_call(agent, now.lanes, now.mask is not None)
        seen = now.obs if now.mask is None else [*now.obs, now.mask]
        if self.memory is not None:
            numbers, self.memory = self._greedy.run(
                [*seen, self.memory, -1 if forced is None else forced]
            )
            return numbers
        best = self._greedy.run(seen)[0]
        return best if forced is None else np.where(forced < 0, best, forced)

    def _by_function(self, forced: Array | None) -> Raw:
        policy, now = self._policy, self._now
        assert callable(policy)
        if isinstance(now, Single):
            return policy(now.raw, now.mask)
        actions = np.array([policy(*self._lane(i)) for i in range(now.lanes)])
        if forced is not None:
            random = forced.reshape(now.lanes, -1)[:, 0] >= 0
            actions[random] = now.actions[forced[random]]
        return actions

    def _lane(self, i: int) -> tuple[Raw, Array | None]:
        now = self._now
        return now.space.join(x[i] for x in now.obs), None if now.mask is None else now.mask[i]
