"""`DQNAgent`, the agent for discrete actions."""

from typing import Any

import numpy as np

from rl_toolkit.agents import inputs
from rl_toolkit.agents.action_selection import distribution, q_values
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import (
    AgentSpec,
    BaseAgent,
    indexer_of,
)
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import Encoder
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import leaves_of
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array


class DQNAgent(Agent):
    """A Q-learning agent, which bundles a model, an optimizer and a device.

    A target network is a clone of the agent. An agent that is built directly takes float arrays and
    returns action indices; use `for_env` for one that knows an environment's spaces.

    Args:
        model: The Q-network, from (batch, ...) to (batch, actions), or to the shape of its head.
        optimizer: The optimizer, by default the one that `config` describes.
        device: The device to move everything to, by default the model's.
        config: The settings of the head, the loss and the update, as a `DQNConfig`.
        seed: The seed of the agent's random numbers.
        loss_fn: A function `(agent, batch, target)` that replaces `td_loss`.
    """

    def q_values(self, obs: Raw) -> Array:
        """Return the Q-value of every action, legal or not: shape (actions,), or (batch, actions).

        `obs` is one observation or a batch. With `branching`, the columns are the choices of each
        component in turn, and an action's value is the mean over its components. With
        `item_actions`, there is one value for each row of the set. A team gets a dict by player.
        """
        parts, single = inputs.observations(self.spec, obs)
        q: Array = inputs.by_action(
            self.spec, obs, parts, call(q_values, self, parts).numpy(), single
        )
        return q

    def q_by_action(self, obs: Raw) -> dict[Any, Any]:
        """Return the Q-values in a dict by action: by label, by number, or by tuple of numbers.

        A value is a float for one `obs`, and has shape (batch,) for a batch or a table. Numbers
        that a dataset's actions skip are left out.
        """
        if self.spec.team:
            raise InputError("A team's Q-values are by player. Use `q_values`.")
        q = self.q_values(obs)
        actions, support = indexer_of(self, q.shape[-1]), self.spec.support
        if actions.shape:
            raise InputError("With `branching`, Q-values are by component. Use `q_values`.")
        rows = actions.table.reshape(actions.n, -1).tolist()
        names = self.spec.labels or [tuple(x) if len(x) > 1 else x[0] for x in rows]
        columns = np.flatnonzero(support.existing(actions)) if support else range(q.shape[-1])
        return {names[i]: q[:, i] if q.ndim > 1 else q.item(i) for i in columns}

    def action_index(self, action: Raw) -> Raw:
        """Return the column of Q for each `action` in a batch.

        The shape is (batch,), or (batch, branches) with `branching`. The result is a tensor if
        `action` holds tensors, and an array otherwise.
        """
        given = inputs.action(self.spec, action)
        if not all(x.ndim for x in leaves_of(given)):
            raise InputError("`action` must be a batch of actions, along its first axis.")
        index = indexer_of(self).encode(given)
        return index if isinstance(leaves_of(action)[0], Tensor) else index.numpy()

    def distribution(self, obs: Raw) -> tuple[Array, Array]:
        """Return the possible returns and their probabilities, for a distributional head.

        Both have shape (actions, n) for one `obs`, and (batch, actions, n) for a batch.
        """
        if self.config.head == "scalar":
            raise InputError(
                "A scalar head learns only the mean. Use a categorical, quantile or implicit "
                "`head`."
            )
        parts, single = inputs.observations(self.spec, obs)
        found = (x.numpy() for x in call(distribution, self, parts))
        returns, probabilities = (inputs.by_action(self.spec, obs, parts, x, single) for x in found)
        return returns, probabilities

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "spec" not in state:  # The first release had neither a spec nor a return normaliser.
            config, space = DQNConfig(**vars(state["config"])), state["_observation_space"]
            BaseAgent.__init__(self, state["model"], state["optimizer"], config, state["loss_fn"])
            self.encoder, self.stream = Encoder(space, config), state["stream"]
            self.encoder.statistics = state["encoder"].statistics
            spaces = space and Spaces(space, state["_action_space"])
            self.spec = AgentSpec(spaces, state["_masked"], state["_network"], state["_origin"])
        else:
            super().__setstate__(state)
