"""`load`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rl_toolkit import nn, optim
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.base import AgentSpec, LossFunction
from rl_toolkit.agents.builder import CustomParts, build_agent
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.networks import Features
from rl_toolkit.agents.serialization import AGENT_FILE
from rl_toolkit.devices import find_device
from rl_toolkit.errors import FileError, InputError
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
) -> DQNAgent:
    """The agent in `path`, a file or a run folder, on `device`.

    Pass again whatever was your own code: `model`, `features`, `optimizer` and `loss_fn`. The
    file's weights and state are loaded into those.
    """
    place = find_device(device)
    own = CustomParts(model=model, features=features, optimizer=optimizer, loss_fn=loss_fn)
    return SavedAgent(path).restore(own).to(place)


class SavedAgent:
    """The contents of an agent file, or of a run folder's, before any agent is built."""

    def __init__(self, path: PathLike) -> None:
        self.file = Path(path, AGENT_FILE) if Path(path).is_dir() else Path(path)
        self._document = archive.read(self.file, "agent")
        with self._blaming_the_file():
            self.spec = AgentSpec.from_document(self._document)
            self.config = DQNConfig(**self._document["config"])
            self.state: dict[str, Array] = self._document["state"]

    def restore(self, own: CustomParts) -> DQNAgent:
        with self._blaming_the_file():
            optimizer = self._document["optimizer"]
            # The file's own size bounds the network, whatever its settings claim.
            size = sum(array.size for array in self.state.values())
            own = self._completed(own)
            agent = build_agent(DQNAgent, self.spec, self.config, own, seed=0, max_parameters=size)
            agent.load_state_dict(self.state)
            for path, parameter in agent.model.named_parameters():
                if f"model.{path}" in self._document.get("frozen", ()):
                    parameter.requires_grad = False
            restore_optimizer(agent.optimizer, optimizer)
        if optimizer["schedule"] and schedule_of(agent.optimizer) is None:
            agent.optimizer.lr = optimizer["lr"]
            logging.getLogger("rl_toolkit").warning(
                "'%s' had a schedule of your own. Its last rate holds until you set one.", self.file
            )
        return agent

    def _completed(self, own: CustomParts) -> CustomParts:
        """With what the file can build in place of the parts that were not passed."""
        network, optimizer = self.spec.network, self._document["optimizer"]
        whole = own.model is not None or own.model_factory is not None
        if not (whole or network == "built-in" or (network == "features" and own.features)):
            raise InputError(
                f"Its network is your own, so pass `{network}=` as you did when you made it."
            )
        if own.optimizer is None:
            if optimizer["kind"] is None:
                raise InputError("Its optimizer is your own, so pass one as `optimizer=`.")
            own = replace(own, optimizer=rebuild_optimizer(optimizer))
        if own.loss_fn is None and self._document["own_loss"]:
            own = replace(own, loss_fn=_missing_loss)
        return own

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise FileError(f"Cannot load '{self.file}'. {error}") from error
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise FileError(
                f"Cannot load '{self.file}'. Its contents make no agent ({error!r})."
            ) from error


def _missing_loss(*_: object) -> None:
    raise InputError(
        "This agent learned with a loss of your own. To train on, load it with `loss_fn=`, or "
        "set `agent.loss_fn = None`."
    )
