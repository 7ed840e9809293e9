"""Runs agents, functions and random play through one interface, for evaluation and opponents."""

import copy
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import utils as vector_utils

from rl_toolkit.agents.action_selection import EXPLORED, Exploration, epsilon_greedy
from rl_toolkit.agents.actor import ArrayPolicy
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseAgent, codec_of
from rl_toolkit.agents.builder import bind_spaces
from rl_toolkit.agents.recurrent import zero_rnn_state
from rl_toolkit.envs.actions import gymnasium_spaces, is_continuous, spaces_of
from rl_toolkit.envs.codecs.base import ActionCodec, ArrayOrTensor
from rl_toolkit.envs.games import GameEnv, Turn
from rl_toolkit.envs.sets import SetSettings
from rl_toolkit.envs.spaces import Space, Spaces, is_old_gym
from rl_toolkit.envs.stepping import SingleStepper, Stepper
from rl_toolkit.envs.types import AnyEnv, Info, Raw
from rl_toolkit.envs.vector import VectorStepper
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.schema import MASK, NEXT_MASK, RNN_STATE, Transition

# What users may pass as a policy: an agent, or a function of (obs, mask).
PolicyLike = Agent | Callable[[Raw, Array | None], Raw]
_NEVER_READ = Space("box", (1,), "float32", low=(-1.0,), high=(1.0,))


class EpisodeResult(NamedTuple):
    total_reward: float
    length: int
    capped: bool
    info: Info


def with_spaces(agent: Agent, spaces: Spaces) -> Agent:
    """Check the agent against `spaces`. An agent without spaces is copied and given them."""
    agent = agent if agent.spec.spaces else copy.copy(agent)
    bind_spaces(agent, spaces)
    return agent


def spaces_for(policy: PolicyLike | None, env: AnyEnv, epsilon: float, sets: SetSettings) -> Spaces:
    """Return the spaces to step `env` with. A function that never explores may act in any space."""
    observations, actions = gymnasium_spaces(env)
    try:
        return spaces_of(env, sets)
    except InputError:
        if policy is None or isinstance(policy, Agent) or epsilon or is_old_gym(actions):
            raise
        return Spaces(Space.of(observations), _NEVER_READ)


def branching_of(policy: PolicyLike | None) -> bool | None:
    return policy.config.branching if isinstance(policy, Agent) else None


def require_masks(agent: BaseAgent, given: bool) -> None:
    if agent.spec.masked and not given:
        raise InputError(
            "This agent was trained with action masks, but the environment gives none."
        )


def episode_generator(seed: int) -> np.random.Generator:
    """Return the source of an episode's random actions, which depends on its seed alone."""
    return np.random.default_rng([seed, 1])


def explore_with(
    actions: ActionCodec, mask: ArrayOrTensor | None, uniform: ArrayOrTensor, epsilon: float
) -> Exploration:
    """Apply epsilon-greedy to draws from `episode_generator`, of shape (batch, 1 + components)."""
    index = actions.sample(uniform[:, 1:].reshape(-1, *actions.shape), mask)
    return epsilon_greedy(index, uniform[:, 0], epsilon)


class PolicyRunner:
    """Chooses the actions for a stepper's episodes, and keeps their recurrent state.

    Args:
        policy: An agent, a function of (obs, mask), or None for random play.
        stepper: The source of the current observations and masks.
        epsilon: The probability of a random action.
    """

    def __init__(self, policy: PolicyLike | None, stepper: Stepper, epsilon: float) -> None:
        self._stepper, self.epsilon = stepper, 1.0 if policy is None else epsilon
        self._function = None if isinstance(policy, Agent) else policy
        self._agent = with_spaces(policy, stepper.spaces) if isinstance(policy, Agent) else None
        self._policy = self._agent and ArrayPolicy(self._agent)
        self.rnn_state = zero_rnn_state(self._agent.model, stepper.n_envs) if self._agent else None
        self._generators: list[np.random.Generator] = []
        # An agent may keep to a narrower range of actions than the environment allows.
        has_own = self._agent and not self._agent.spec.chooses_items
        self._actions = codec_of(cast(Agent, self._agent)) if has_own else stepper.actions
        self._converts = (
            is_continuous(self._actions.space) and self._actions.space != stepper.spaces.actions
        )

    def begin(self, seeds: list[int]) -> None:
        """Start a new episode in each sub-environment."""
        if self.epsilon:
            padded = seeds + [0] * (self._stepper.n_envs - len(seeds))
            self._generators = list(map(episode_generator, padded))
        if self.rnn_state is not None:
            self.rnn_state = np.zeros_like(self.rnn_state)

    def act(self) -> tuple[Raw, bool]:
        """Return the action, or one for each sub-environment, and whether all were random."""
        stepper, actions, exploration = self._stepper, self._actions, None
        if self.epsilon:
            uniform = np.array([x.random(1 + math.prod(actions.shape)) for x in self._generators])
            exploration = explore_with(actions, stepper.choices(), uniform, self.epsilon)
        explored = exploration is not None and bool(exploration.explored.all())
        if exploration and explored and self.rnn_state is None:
            index = exploration.action
        elif self._agent and self._policy:
            require_masks(self._agent, stepper.mask is not None)
            obs, mask = stepper.batched_obs(), stepper.mask
            mask = None if mask is None else mask.reshape(stepper.n_envs, -1)
            index, self.rnn_state, _ = self._policy(obs, mask, self.rnn_state, exploration)
        else:
            return self._call_function(exploration), False
        action = actions.lookup[index[0]] if isinstance(stepper, SingleStepper) else actions[index]
        return stepper.spaces.actions.nearest(action) if self._converts else action, explored

    def _call_function(self, exploration: Exploration | None) -> Raw:
        function, stepper, masks = self._function, self._stepper, self._stepper.mask
        assert function
        if isinstance(stepper, SingleStepper):
            return function(stepper.raw, masks)
        rows = (stepper.space.join(x[i] for x in stepper.obs) for i in range(stepper.n_envs))
        actions = list(map(function, rows, itertools.repeat(None) if masks is None else masks))
        for i in exploration.explored.nonzero()[0] if exploration else ():
            actions[i] = stepper.actions[cast(Exploration, exploration).action[i]]
        assert isinstance(stepper, VectorStepper)
        space = stepper.env.single_action_space
        if isinstance(
            space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary
        ):
            return np.array(actions)  # The environment sees an invalid action as it was given.
        empty: Raw = vector_utils.create_empty_array(space, len(actions))
        return vector_utils.concatenate(space, actions, empty)


class Opponent:
    """Plays the other side of a two-player game with a policy.

    Attributes:
        steps: Its transitions in the current game, which self-play learns from.
    """

    def __init__(self, policy: PolicyLike | None, game_env: GameEnv, epsilon: float = 0.0) -> None:
        self._stepper = SingleStepper(game_env, branching_of(policy))
        self.runner = PolicyRunner(policy, self._stepper, epsilon)
        self.steps: list[Transition] = []

    def begin(self, seed: int) -> None:
        self.runner.begin([seed])
        self.steps = []

    def reply(self, turn: Turn) -> Raw:
        stepper, rnn_state = self._stepper, self.runner.rnn_state
        stepper.observe(turn.obs, turn.info, turn.over)
        if self.steps:  # This turn is the outcome of its last move.
            last = self.steps[-1]
            last.reward += turn.reward
            last.terminated, last.truncated = turn.terminated, turn.truncated
            last.next_obs, last.extras[NEXT_MASK] = stepper.obs, stepper.mask
        if turn.over:
            return None
        (action, explored), reward = self.runner.act(), 0.0 if self.steps else turn.reward
        extras = {MASK: stepper.mask, NEXT_MASK: stepper.mask, EXPLORED: explored}
        extras[RNN_STATE] = None if rnn_state is None else rnn_state[0]
        self.steps.append(Transition(stepper.obs, action, reward, stepper.obs, False, True, extras))
        return action
