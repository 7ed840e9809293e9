"""Builds agents, fits them to an environment's spaces, and applies changed settings to them."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar, cast

from rl_toolkit import nn, optim
from rl_toolkit.agents.action_selection import q_values
from rl_toolkit.agents.base import (
    AgentSpec,
    BaseActorCritic,
    BaseAgent,
    LossFunction,
    plain_indexer,
    sets_of,
)
from rl_toolkit.agents.config import (
    ENCODER_SETTINGS,
    HEAD_SETTINGS,
    NETWORK_SETTINGS,
    SET_SETTINGS,
    DQNConfig,
)
from rl_toolkit.agents.encoders import Encoder, InputShapes, set_name
from rl_toolkit.agents.item_network import ItemQNetwork
from rl_toolkit.agents.networks import (
    MAX_PARAMETERS,
    BuiltInNetwork,
    Features,
    QNetwork,
    RecurrentQNetwork,
)
from rl_toolkit.agents.normalizers import return_normalizer_for
from rl_toolkit.agents.recurrent import RecurrentCore, is_recurrent, zero_rnn_state
from rl_toolkit.agents.team_network import TeamNetwork, for_one_player, for_team, is_built_in
from rl_toolkit.autodiff.prepared import as_tensors
from rl_toolkit.autodiff.random import seeded
from rl_toolkit.autodiff.stateful import members_in
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.envs.actions import action_codec, action_indexer, is_continuous
from rl_toolkit.envs.codecs.base import ActionCodec
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.codecs.discrete import ActionIndexer, sizes_of
from rl_toolkit.envs.probing import completed_sets
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.envs.types import AnyEnv
from rl_toolkit.errors import InputError, UnsupportedEnvError, expect_instance, short_repr
from rl_toolkit.names import import_object
from rl_toolkit.settings import changed_settings, conflict

SomeAgent = TypeVar("SomeAgent", bound=BaseAgent)
OPTIMIZERS: dict[str, type[optim.Adam | optim.RMSprop]] = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "radam": optim.RAdam,
    "rmsprop": optim.RMSprop,
}


@dataclass(frozen=True, kw_only=True)
class CustomParts:
    """The parts that the user supplies in place of the built-in ones.

    `model_factory` names, as module:name, a function of the input's shape, and of the number of
    actions or of continuous components.
    """

    model: nn.Module | None = None
    model_factory: str | None = None
    features: Features | None = None
    optimizer: optim.Optimizer | None = None
    loss_fn: LossFunction | None = None

    @property
    def network(self) -> Literal["built-in", "features", "model"]:
        if self.model is not None or self.model_factory:
            return "model"
        return "features" if self.features else "built-in"


def build_agent(
    kind: type[SomeAgent],
    spec: AgentSpec,
    config: DQNConfig,
    custom: CustomParts = CustomParts(),
    *,
    device: str | None = None,
    seed: int | None = None,
    max_parameters: int = MAX_PARAMETERS,
) -> SomeAgent:
    """Return a new agent of class `kind` that fits `spec`."""
    if spec.spaces:
        require_suitable(kind, spec.spaces.actions)
    sizes = spec.actions.sizes if spec.actions and spec.actions.players else None
    config = replace(config, branching=True) if sizes else config
    with seeded(seed):
        model = custom.model
        if model is None:
            model = build_network(spec.spaces, config, custom, max_parameters)
        model = for_team(model, sizes) if sizes else model
        create: Callable[..., SomeAgent] = kind
        agent = create(model, custom.optimizer, device, config, seed=seed, loss_fn=custom.loss_fn)
    agent.spec = replace(spec, spaces=None)
    if spec.spaces:
        bind_spaces(agent, spec.spaces)
    return agent


def require_suitable(kind: type[BaseAgent], actions: Space) -> None:
    """Raise unless this kind of agent can act in the space."""
    if not issubclass(kind, BaseActorCritic):
        action_indexer(actions, None)
    elif not is_continuous(actions):
        raise UnsupportedEnvError(
            f"The action space {short_repr(str(actions))} is discrete, and an actor-critic needs a "
            "Box of floats. Leave `algo` out or set it to dqn, for a DQNAgent."
        )


def build_network(
    spaces: Spaces | None,
    config: DQNConfig,
    custom: CustomParts,
    max_parameters: int = MAX_PARAMETERS,
) -> nn.Module:
    if spaces is None:
        raise InputError("The agent has no spaces to give a factory. Use rl.load with `model=`.")
    shapes: InputShapes = Encoder(spaces.observations, config).shapes
    actions = action_codec(spaces.actions, config.branching)
    if spaces.actions.players:  # They share one network, with enough outputs for each.
        actions = plain_indexer(max(spaces.actions.sizes))
    if custom.model_factory is None and (path := spaces.observations.action_set) is not None:
        if custom.features:
            reason = "`features` gives one vector, and each row needs its own. Pass `model=`."
            raise conflict(reason, item_actions=True)
        return ItemQNetwork(shapes, set_name(path), config, max_parameters)
    if custom.model_factory is None:
        return built_in_network(actions, shapes, config, custom.features, max_parameters)
    size = actions.size if isinstance(actions, ContinuousCodec) else actions.n
    model: nn.Module | None = import_object(custom.model_factory)(shapes, size)
    if model is None:
        raise InputError(f"The model factory {short_repr(custom.model_factory)} returned None.")
    return model


@functools.singledispatch
def built_in_network(
    actions: ActionCodec,
    shapes: InputShapes,
    config: DQNConfig,
    features: Features | None,
    max_parameters: int,
) -> BuiltInNetwork:
    """Return the network that the settings describe for this kind of actions."""
    if config.recurrent == "none":
        return QNetwork(shapes, actions.n, config, features, max_parameters)
    core = functools.partial(RecurrentCore, config.recurrent, cast(ActionIndexer, actions))
    return RecurrentQNetwork(shapes, actions.n, config, features, max_parameters, core)


def default_optimizer(config: DQNConfig) -> optim.Optimizer:
    decay = config.weight_decay if config.optimizer == "adamw" else 0.0
    kind = OPTIMIZERS[config.optimizer]
    return kind(lr=config.learning_rate, eps=config.optimizer_eps, weight_decay=decay)


def bind_spaces(agent: BaseAgent, spaces: Spaces) -> None:
    """Check that the agent fits `spaces`. An agent without spaces adopts them if its model fits."""
    if mine := agent.spec.spaces:
        if not mine.accepts(spaces):
            raise InputError(f"The agent was made for {mine}, but this environment has {spaces}.")
        return
    require_suitable(type(agent), spaces.actions)
    if spaces.actions.players and not isinstance(agent.model, TeamNetwork):
        raise InputError("Make an agent for a team with `DQNAgent.for_env(env, model=...)`.")
    trial = copy.copy(agent)
    trial.spec = replace(agent.spec, spaces=spaces)
    trial.encoder = Encoder(spaces.observations, agent.config).to(agent.device)
    if agent.spec.network != "built-in":
        check_model(trial, spaces)
    agent.spec, agent.encoder = trial.spec, trial.encoder


def completed(config: DQNConfig, env: AnyEnv) -> DQNConfig:
    """Fill in the settings of sets that follow from the environment."""
    return replace(config, **completed_sets(env, sets_of(config))._asdict())


def require_same_actions(agent: BaseAgent, actions: Space) -> None:
    """Raise if the range of `actions` is wider than the agent's, which only acting can allow."""
    if (own := agent.spec.actions) and not actions.accepts(own):
        raise InputError(
            f"An agent that acts in {own} cannot train in {actions}. Make both alike, for example "
            "by giving its dataset the environment's `action_space`."
        )


@functools.singledispatch
def check_model(agent: BaseAgent, spaces: Spaces) -> None:
    """Raise unless the model turns an observation into one Q-value per action."""
    observations, actions = spaces
    try:
        arrays = observations.zeros(2), zero_rnn_state(agent.model, 2)
        shape = q_values(agent, *as_tensors(arrays, agent.device)).shape
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The model cannot take {observations}, encoded as {agent.encoder.shapes}: {error}"
        ) from error
    if observations.action_set is not None:
        if shape != (2, rows := dict(observations.sets())[observations.action_set].n_rows):
            raise InputError(f"The model gives {shape[1]} Q-values for a set of {rows} rows.")
    elif shape != (2, n := action_indexer(actions, agent.config.branching).n):
        kind = "choices in all its components" if agent.config.branching else "actions"
        raise InputError(
            f"The model gives {shape[1]} Q-values per observation, but {actions} has {n} {kind}."
        )


def has_noise(model: nn.Module) -> bool:
    return any(isinstance(part, nn.NoisyLinear) for _, part in members_in(model))


@functools.singledispatch
def check_settings(agent: BaseAgent, config: DQNConfig) -> None:
    """Raise if the settings cannot apply to the agent's kind, or to its model."""
    refuse_network_settings(agent.model, config)


def refuse_network_settings(model: nn.Module, config: DQNConfig) -> None:
    if config.recurrent != "none" and not is_recurrent(model):
        raise InputError(
            "`recurrent` cannot apply to your own model, which is the whole network. Give it "
            "`initial_state(n)` and `forward(x, state)`, or pass your layers as `features=`."
        )
    given = [name for name in NETWORK_SETTINGS if getattr(config, name) != getattr(DQNConfig, name)]
    if has_noise(model):
        given = [name for name in given if name != "noisy"]
    if given and not is_built_in(model):
        usual = ", ".join(f"{name}={getattr(DQNConfig, name)}" for name in given)
        raise conflict(
            f"your own model is the whole network. Set {usual}, or pass `features=` to put your "
            "layers under the built-in head.",
            **dict.fromkeys(given),
        )


def reconfigure(agent: BaseAgent, config: object) -> None:
    """Apply a new config to the optimizer, or raise if a setting cannot change any more."""
    expect_instance("config", config, DQNConfig)
    assert isinstance(config, DQNConfig)
    changed = changed_settings(agent.config, config)
    if stuck := [name for name in changed if not _can_change(agent, config, name)]:
        raise InputError(
            f"`{'`, `'.join(stuck)}` cannot change once an agent is built, so its settings are "
            "as before. Build a new agent; for another optimizer, set `agent.optimizer`."
        )
    check_settings(agent, config)
    is_custom = not is_built_in(agent.model)
    if is_custom and agent.spec.spaces and set(changed) & set(HEAD_SETTINGS):
        trial = copy.copy(agent)
        vars(trial)["config"] = config
        check_model(trial, agent.spec.spaces)
    if "learning_rate" in changed:
        agent.optimizer.lr = config.learning_rate
    if "optimizer_eps" in changed:
        agent.optimizer.eps = config.optimizer_eps
    if "weight_decay" in changed and isinstance(agent.optimizer, optim.AdamW):
        agent.optimizer.weight_decay = config.weight_decay


def _can_change(agent: BaseAgent, config: DQNConfig, name: str) -> bool:
    """Return whether the new value of a setting would build the parts that already exist."""
    model, spaces = for_one_player(agent.model), agent.spec.spaces
    if name == "optimizer":
        return type(agent.optimizer) is OPTIMIZERS[config.optimizer]
    if name == "optimizer_eps":
        return hasattr(agent.optimizer, "eps")
    if name == "noisy_sigma":
        return not config.noisy
    if name in ("normalize_returns", "recurrent", "max_entropy", *SET_SETTINGS):
        return False
    if name in ("v_min", "v_max", "return_normalizer"):
        return type(return_normalizer_for(config)) is type(agent.units)
    if name == "branching" and spaces:
        return is_continuous(spaces.actions) or len(sizes_of(spaces.actions)) == 1
    if name in ENCODER_SETTINGS and spaces:
        return Encoder(spaces.observations, config).plan == agent.encoder.plan
    if name in (*NETWORK_SETTINGS, *HEAD_SETTINGS) and isinstance(model, BuiltInNetwork):
        if name == "head" or spaces is None:
            return False
        features = (lambda _: model.features) if agent.spec.network == "features" else None
        other = replace(agent.config, **{name: getattr(config, name)})
        with seeded(0):
            built = build_network(spaces, other, CustomParts(features=features))
        return _layers(built) == _layers(model)
    return True


def _layers(model: nn.Module) -> dict[str, object]:
    return {path: x.shape if isinstance(x, Variable) else type(x) for path, x in members_in(model)}
