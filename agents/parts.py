"""The state of an agent, which acting and learning are functions of."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rl_toolkit import nn, optim
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoding import Encoder
from rl_toolkit.agents.spec import Spec
from rl_toolkit.agents.units import units_for
from rl_toolkit.autodiff.prepared import Execution
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.devices import Device
from rl_toolkit.envs.actions import Actions, actions_of
from rl_toolkit.program.ir import Array

LossFunction = Callable[..., object]
"""(agent, batch, target) to a `Loss` or a scalar tensor."""


class AgentParts(Stateful):
    """All that `DQNAgent` holds, without its methods."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        config: DQNConfig,
        loss_fn: LossFunction | None,
    ) -> None:
        # Seeding restarts the random streams in this order.
        self.model, self.optimizer, self.config, self.loss_fn = model, optimizer, config, loss_fn
        self.encoder = Encoder(None, config)
        self.units = units_for(config)
        self.stream = nn.RandomStream()
        self.spec = Spec()

    @property
    def device(self) -> Device:
        """Where the model and the optimizer's state are. `to` moves them."""
        return self.stream.device

    def __execution__(self) -> Execution:
        return Execution(self.config.jit, self.config.threads, self.device)

    def _members(self) -> list[tuple[str, object]]:
        # Compiled code depends on no more of the spec, so agents of any origin share a trace.
        members = dict(super()._members())
        return list((members | {"spec": self.spec.spaces}).items())


def actions_for(agent: AgentParts) -> Actions | None:
    """None for an agent without spaces."""
    space = agent.spec.actions
    return None if space is None else actions_of(space, agent.config.branching)


def answers(agent: AgentParts, numbers: Array) -> Array:
    """A batch of actions as the user knows them."""
    if labels := agent.spec.labels:
        return np.array(labels, object)[numbers]
    return np.asarray(actions[numbers]) if (actions := actions_for(agent)) else numbers


def mark_masked(agent: AgentParts) -> None:
    """From now on, the agent refuses to act without a mask."""
    if not agent.spec.masked:
        agent.spec = replace(agent.spec, masked=True)
