"""The one builder of agents, and fitting an agent to an environment's spaces."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from rl_toolkit import nn, optim
from rl_toolkit.agents import policy
from rl_toolkit.agents.config import NETWORK_SETTINGS, DQNConfig
from rl_toolkit.agents.cores import Core
from rl_toolkit.agents.encoding import Encoder, InputShapes
from rl_toolkit.agents.memory import blank_memory, is_recurrent
from rl_toolkit.agents.networks import MAX_PARAMETERS, Features, QNetwork, RecurrentQNetwork
from rl_toolkit.agents.parts import AgentParts, LossFunction
from rl_toolkit.agents.spec import Spec
from rl_toolkit.autodiff.prepared import as_tensors
from rl_toolkit.autodiff.random import seeded
from rl_toolkit.autodiff.stateful import members_in
from rl_toolkit.envs.actions import actions_of
from rl_toolkit.envs.blueprints import import_object
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.errors import InputError, short_repr

Agent = TypeVar("Agent", bound=AgentParts)
OPTIMIZERS: dict[str, type[optim.Adam | optim.RMSprop]] = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "radam": optim.RAdam,
    "rmsprop": optim.RMSprop,
}


@dataclass(frozen=True, kw_only=True)
class OwnParts:
    """What the user brings in place of the built-in parts."""

    model: nn.Module | None = None
    model_factory: str | None = None
    """module:name, of a function of the input's shape and the number of actions."""
    features: Features | None = None
    optimizer: optim.Optimizer | None = None
    loss_fn: LossFunction | None = None

    @property
    def network(self) -> Literal["built-in", "features", "model"]:
        if self.model is not None or self.model_factory:
            return "model"
        return "features" if self.features else "built-in"


def build(
    kind: Callable[..., Agent],
    spec: Spec,
    config: DQNConfig,
    own: OwnParts = OwnParts(),
    *,
    device: str | None = None,
    seed: int | None = None,
    max_parameters: int = MAX_PARAMETERS,
) -> Agent:
    """An agent of class `kind` as the spec describes it, with new weights."""
    with seeded(seed):
        model = own.model
        if model is None:
            model = build_network(spec.spaces, config, own, max_parameters)
        agent = kind(model, own.optimizer, device, config, seed=seed, loss_fn=own.loss_fn)
    agent.spec = replace(spec, spaces=None)
    if spec.spaces:
        fit(agent, spec.spaces)
    return agent


def build_network(
    spaces: Spaces | None, config: DQNConfig, own: OwnParts, max_parameters: int = MAX_PARAMETERS
) -> nn.Module:
    if spaces is None:
        raise InputError("The agent has no spaces to give a factory. Use rl.load with `model=`.")
    shapes: InputShapes = Encoder(spaces.observations, config).shapes
    actions = actions_of(spaces.actions, config.branching)
    if own.model_factory is None and config.recurrent == "none":
        return QNetwork(shapes, actions.n, config, own.features, max_parameters)
    if own.model_factory is None:
        core = functools.partial(Core, config.recurrent, actions)
        return RecurrentQNetwork(shapes, actions.n, config, own.features, max_parameters, core)
    model: nn.Module | None = import_object(own.model_factory)(shapes, actions.n)
    if model is None:
        raise InputError(f"The model factory {short_repr(own.model_factory)} returned None.")
    return model


def default_optimizer(config: DQNConfig) -> optim.Optimizer:
    return OPTIMIZERS[config.optimizer](lr=config.learning_rate, eps=config.optimizer_eps)


def fit(agent: AgentParts, spaces: Spaces) -> None:
    """Require the agent's spaces to be these. One that has none takes them, if its model fits."""
    if mine := agent.spec.spaces:
        if not mine.accepts(spaces):
            raise InputError(f"The agent was made for {mine}, but this environment has {spaces}.")
        return
    trial = copy.copy(agent)
    trial.spec = replace(agent.spec, spaces=spaces)
    trial.encoder = Encoder(spaces.observations, agent.config).to(agent.device)
    if agent.spec.network != "built-in":
        try_model(trial, spaces)
    agent.spec, agent.encoder = trial.spec, trial.encoder


def try_model(agent: AgentParts, spaces: Spaces) -> None:
    """Raise unless the model turns an observation into one Q-value per action."""
    observations, actions = spaces
    try:
        parts, memory = as_tensors(
            (observations.zeros(2), blank_memory(agent.model, 2)), agent.device
        )
        shape = policy.q_values(agent, parts, memory=memory).shape
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The model cannot take {observations}, encoded as {agent.encoder.shapes}: {error}"
        ) from error
    if shape != (2, n := actions_of(actions, agent.config.branching).n):
        kind = "choices in all its components" if agent.config.branching else "actions"
        raise InputError(
            f"The model gives {shape[1]} Q-values per observation, but {actions} has {n} {kind}."
        )


def has_noise(model: nn.Module) -> bool:
    return any(isinstance(part, nn.NoisyLinear) for _, part in members_in(model))


def refuse_network_settings(model: nn.Module, config: DQNConfig) -> None:
    if config.recurrent != "none" and not is_recurrent(model):
        raise InputError(
            "`recurrent` cannot apply to your own model, which is the whole network. Give it "
            "`initial_state(n)` and `forward(x, state)`, or pass your layers as `features=`."
        )
    given = [name for name in NETWORK_SETTINGS if getattr(config, name) != getattr(DQNConfig, name)]
    if has_noise(model):
        given = [name for name in given if name != "noisy"]
    if given and not isinstance(model, QNetwork):
        raise InputError(
            f"`{'`, `'.join(given)}` cannot apply to your own model, which is the whole network. "
            "Leave that out, or pass `features=` to put your layers under the built-in head."
        )
