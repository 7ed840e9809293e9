"""Chooses the actions of an evaluation."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.acting import greedy_call
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.building import fit
from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.autodiff.prepared import Prepared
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
        self._epsilon = 1.0 if policy is None else epsilon
        self._single = isinstance(stepper, Single)
        self._greedy: Prepared | None = None  # Only a reset shows whether there are masks.
        self._generators: list[np.random.Generator] = []

    def begin(self, seeds: list[int]) -> None:
        if self._epsilon:
            padded = seeds + [0] * (self._now.lanes - len(seeds))
            self._generators = list(map(generator_for, padded))

    def act(self) -> Raw:
        if not self._epsilon:
            return self._chosen()
        now = self._now
        if self._single and not now.actions.shape:
            chance, place = self._generators[0].random(2)
            if chance >= self._epsilon:
                return self._chosen()
            legal = range(now.actions.n) if now.mask is None else np.flatnonzero(now.mask)
            return now.actions.own[int(legal[int(place * len(legal))])]
        draws = np.array([x.random(1 + len(now.actions.branches)) for x in self._generators])
        greedy, places = draws[:, 0] >= self._epsilon, draws[:, 1:].reshape(-1, *now.actions.shape)
        actions = now.actions[now.actions.at(places, now.choices())]
        if self._single:
            return self._chosen() if greedy[0] else actions[0]
        if greedy.any():
            actions[greedy] = self._chosen()[greedy]
        return actions

    def _chosen(self) -> Raw:
        policy, now = self._policy, self._now
        assert policy is not None
        if isinstance(policy, DQNAgent):
            greedy = self._greedy or self._prepare(policy)
            numbers = greedy.run(now.obs if now.mask is None else [*now.obs, now.mask])[0]
            if self._single and not now.actions.shape:
                return now.actions.own[numbers.item()]
            return now.actions[np.asarray(numbers)[0] if self._single else np.asarray(numbers)]
        if isinstance(now, Single):
            return policy(now.raw, now.mask)
        return np.array([policy(*self._lane(i)) for i in range(now.lanes)])

    def _prepare(self, agent: DQNAgent) -> Prepared:
        masked = self._now.mask is not None
        require_masks(agent, masked)
        self._greedy = greedy_call(agent, self._now.lanes, masked)
        return self._greedy

    def _lane(self, i: int) -> tuple[Raw, Array | None]:
        now = self._now
        return now.space.join(x[i] for x in now.obs), None if now.mask is None else now.mask[i]
