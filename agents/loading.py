"""Loads an agent from a file or a run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_toolkit import nn, optim
from rl_toolkit.agents.actor_critic.agent import ActorCriticAgent
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import AgentSpec, LossFunction
from rl_toolkit.agents.builder import CustomParts, build_agent
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.dqn import DQNAgent
from rl_toolkit.agents.networks import Features
from rl_toolkit.agents.serialization import AGENT_FILE
from rl_toolkit.devices import find_device
from rl_toolkit.errors import FileError, InputError, logger
from rl_toolkit.optim.serialization import rebuild_optimizer, restore_optimizer, schedule_of
from rl_toolkit.program.ir import Array
from rl_toolkit.storage import archive
from rl_toolkit.storage.atomic import PathLike


def load(
    path: PathLike,
    device: str = "cpu",
    *,
    model: nn.Module | None = None,
    features: Features | None = None,
    optimizer: optim.Optimizer | None = None,
    loss_fn: LossFunction | None = None,
) -> Any:
    """Return a saved `DQNAgent` or `ActorCriticAgent`.

    Files hold no code, so pass again any part that was your own.

    Args:
        path: An agent file, or the folder of a run.
        device: The device to put the agent on.
        model: Your own network, into which the saved weights are loaded.
        features: Your own function that builds the feature extractor.
        optimizer: Your own optimizer, into which the saved state is loaded.
        loss_fn: Your own loss function, which is only needed for further training.
    """
    place = find_device(device)
    custom = CustomParts(model=model, features=features, optimizer=optimizer, loss_fn=loss_fn)
    return SavedAgent(path).restore(custom).to(place)


class SavedAgent:
    """The contents of an agent file, before an agent is built from them."""

    def __init__(self, path: PathLike) -> None:
        self.file = Path(path, AGENT_FILE) if Path(path).is_dir() else Path(path)
        self._document = archive.read(self.file, "agent")
        with self._file_errors():
            self.spec = AgentSpec.from_document(self._document)
            self.config = DQNConfig(**self._document["config"])
            self.state: dict[str, Array] = self._document["state"]

    def restore(self, custom: CustomParts) -> Agent:
        with self._file_errors():
            optimizer = self._document["optimizer"]
            # The file's own size bounds the network, whatever its settings claim.
            size = sum(array.size for array in self.state.values())
            custom = self._completed(custom)
            kind = ActorCriticAgent if self._document.get("actor_critic") else DQNAgent
            agent: Agent = build_agent(
                kind, self.spec, self.config, custom, seed=0, max_parameters=size
            )
            agent.load_state_dict(self.state)
            for path, parameter in agent.model.named_parameters():
                if f"model.{path}" in self._document.get("frozen", ()):
                    parameter.requires_grad = False
            restore_optimizer(agent.optimizer, optimizer)
        if optimizer["schedule"] and schedule_of(agent.optimizer) is None:
            agent.optimizer.lr = optimizer["lr"]
            logger.warning(
                "'%s' had a schedule of your own. Its last learning rate now stays fixed.",
                self.file,
            )
        return agent

    def _completed(self, custom: CustomParts) -> CustomParts:
        """Fill in the parts that were not passed with those that the file describes."""
        network, optimizer = self.spec.network, self._document["optimizer"]
        whole = custom.model is not None or custom.model_factory is not None
        if not (whole or network == "built-in" or (network == "features" and custom.features)):
            raise InputError(
                f"Its network is your own, so pass `{network}=` as you did when you made it."
            )
        if custom.optimizer is None:
            if optimizer["kind"] is None:
                raise InputError("Its optimizer is your own, so pass one as `optimizer=`.")
            custom = replace(custom, optimizer=rebuild_optimizer(optimizer))
        if custom.loss_fn is None and self._document["own_loss"]:
            custom = replace(custom, loss_fn=_missing_loss)
        return custom

    @contextmanager
    def _file_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise FileError(f"Cannot load '{self.file}'. {error}") from error
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise FileError(
                f"Cannot load '{self.file}'. Its contents are not a valid agent ({error!r})."
            ) from error


def _missing_loss(*_: object) -> None:
    raise InputError(
        "This agent learned with a loss of your own. To train on, load it with `loss_fn=`, or "
        "set `agent.loss_fn = None`."
    )
