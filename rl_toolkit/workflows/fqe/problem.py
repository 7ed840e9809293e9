"""What off-policy evaluation needs to know of a policy on a dataset, whatever its actions are."""

from abc import ABC, abstractmethod

from rl_toolkit.agents.agent import Agent
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.storage import Storage


class Problem(ABC):
    """A policy's choices in a dataset, as transitions from which the usual update fits its values.

    Attributes:
        storage: The transitions.
        fit_weights: The weight of each transition in a fit.
        n_steps: The most rewards that a target may sum.
    """

    storage: Storage
    fit_weights: Array
    n_steps: int

    @abstractmethod
    def new_critic(self, gamma: float, seed: int) -> Agent:
        """Return an agent to fit the values with."""

    @abstractmethod
    def values(self, critic: Agent) -> tuple[Array, Array]:
        """Return the value of the policy's action in each state, and that of each decision."""

    @abstractmethod
    def coverage(self, features: Array) -> tuple[Array, Array]:
        """Compare the policy with the one that logged the data.

        `features` describes each state in numbers. Return the importance weight of each decision,
        up to a factor, and for each state whether the data lacks the policy's action there.
        """
