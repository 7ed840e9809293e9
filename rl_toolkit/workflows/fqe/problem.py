"""What FQE needs to know of a policy on a dataset, whatever its kind of actions."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.storage import Storage

_BATCH = 256


class Problem(ABC):
    """A policy's choices in a dataset, as transitions from which the usual update fits its values.

    Attributes:
        storage: The transitions.
        weights: The mean weight of each transition in a fit.
        n_steps: The most rewards that a target may sum.
    """

    storage: Storage
    weights: Array
    n_steps: int

    @abstractmethod
    def new_critic(self, seed: int) -> Agent:
        """Return an agent to fit the values with."""

    @abstractmethod
    def values(self, critic: Agent, states: Array) -> Array:
        """Return the critic's value of the policy's action in each of these first states."""

    @abstractmethod
    def uncovered(self) -> float:
        """Return the fraction of steps where the data hardly has the policy's action."""


def in_batches(function: Callable[[Array], Array], states: Array) -> Array:
    """Apply `function` to batches of one size, so that it compiles once, and join its results."""
    batches = np.resize(states, (-(-len(states) // _BATCH), _BATCH))
    return np.concatenate(list(map(function, batches)))[: len(states)]
