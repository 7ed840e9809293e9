"""Saves an agent. A file holds only data: it names no code that loading would import or run."""

from dataclasses import asdict, replace
from pathlib import Path

from rl_toolkit.agents.base import BaseActorCritic, BaseAgent
from rl_toolkit.agents.team_network import is_built_in
from rl_toolkit.autodiff.stateful import members_in
from rl_toolkit.errors import InputError
from rl_toolkit.nn import Parameter
from rl_toolkit.optim.serialization import describe_optimizer
from rl_toolkit.storage import archive
from rl_toolkit.storage.atomic import PathLike

AGENT_FILE = "agent.safetensors"


def frozen_paths(agent: BaseAgent) -> list[str]:
    parameters = ((path, x) for path, x in members_in(agent) if isinstance(x, Parameter))
    return [path for path, x in parameters if not x.requires_grad]


def save_agent(agent: BaseAgent, path: PathLike) -> None:
    if Path(path).is_dir():
        raise InputError(f"'{path}' is a folder. Name a file, such as '{Path(path, AGENT_FILE)}'.")
    spec = agent.spec
    if not is_built_in(agent.model):  # It may have been replaced.
        spec = replace(spec, network="model")
    document = spec.to_document() | {
        "actor_critic": isinstance(agent, BaseActorCritic),
        "config": asdict(agent.config),
        "optimizer": describe_optimizer(agent.optimizer),
        "own_loss": agent.loss_fn is not None,
        "frozen": frozen_paths(agent),
        "state": agent.state_dict(),
    }
    archive.write(path, "agent", document)
