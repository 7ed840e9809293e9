"""Gives an agent other settings: all of them apply, or none does."""

import copy
from dataclasses import replace

from rl_toolkit import nn
from rl_toolkit.agents import building
from rl_toolkit.agents.config import ENCODER_SETTINGS, HEAD_SETTINGS, NETWORK_SETTINGS, DQNConfig
from rl_toolkit.agents.encoding import Encoder
from rl_toolkit.agents.networks import QNetwork
from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.agents.units import units_for
from rl_toolkit.autodiff.random import seeded
from rl_toolkit.autodiff.stateful import members_in
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.envs.actions import sizes_of
from rl_toolkit.errors import InputError, expect_instance
from rl_toolkit.settings import changed_settings


def make_ready(agent: AgentParts, config: object) -> None:
    """Bring the optimizer in line with `config`, unless some part cannot follow that."""
    expect_instance("config", config, DQNConfig)
    assert isinstance(config, DQNConfig)
    changed = changed_settings(agent.config, config)
    if stuck := [name for name in changed if not _can_follow(agent, config, name)]:
        raise InputError(
            f"`{'`, `'.join(stuck)}` cannot change once an agent is built, so its settings are "
            "as before. Build a new agent; for another optimizer, set `agent.optimizer`."
        )
    if not isinstance(agent.model, QNetwork):
        building.refuse_network_settings(agent.model, config)
        if agent.spec.spaces and set(changed) & set(HEAD_SETTINGS):
            trial = copy.copy(agent)
            vars(trial)["config"] = config
            building.try_model(trial, agent.spec.spaces)
    if "learning_rate" in changed:
        agent.optimizer.lr = config.learning_rate
    if "optimizer_eps" in changed:
        agent.optimizer.eps = config.optimizer_eps


def _can_follow(agent: AgentParts, config: DQNConfig, name: str) -> bool:
    """Whether the parts that exist are the ones that this setting's new value would build."""
    model, spaces = agent.model, agent.spec.spaces
    if name == "optimizer":
        return type(agent.optimizer) is building.OPTIMIZERS[config.optimizer]
    if name == "optimizer_eps":
        return hasattr(agent.optimizer, "eps")
    if name == "noisy_sigma":
        return not config.noisy
    if name in ("normalize_returns", "recurrent"):
        return False
    if name in ("v_min", "v_max"):
        return type(units_for(config)) is type(agent.units)
    if name == "branching" and spaces:
        return len(sizes_of(spaces.actions)) == 1
    if name in ENCODER_SETTINGS and spaces:
        return Encoder(spaces.observations, config).plan == agent.encoder.plan
    if name in (*NETWORK_SETTINGS, *HEAD_SETTINGS) and isinstance(model, QNetwork):
        if name == "head" or spaces is None:
            return False
        features = (lambda _: model.features) if agent.spec.network == "features" else None
        other = replace(agent.config, **{name: getattr(config, name)})
        with seeded(0):
            built = building.build_network(spaces, other, building.OwnParts(features=features))
        return _layers(built) == _layers(model)
    return True


def _layers(model: nn.Module) -> list[tuple[str, object]]:
    return [
        (path, x.shape if isinstance(x, Variable) else type(x)) for path, x in members_in(model)
    ]
