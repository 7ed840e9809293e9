"""The state that every agent holds, and the description of what it was built for."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from rl_toolkit import nn, optim
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import Encoder
from rl_toolkit.agents.normalizers import return_normalizer_for
from rl_toolkit.aliases import RenamedAttributes
from rl_toolkit.autodiff.prepared import Execution
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, tensor, where
from rl_toolkit.autodiff.trees import map_leaves
from rl_toolkit.datasets.cells import Label
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.schema import TableSchema
from rl_toolkit.datasets.support import Support
from rl_toolkit.devices import Device
from rl_toolkit.envs.actions import action_codec, action_indexer
from rl_toolkit.envs.codecs.base import ActionCodec
from rl_toolkit.envs.codecs.discrete import ActionIndexer, JointIndexer
from rl_toolkit.envs.sets import MAX_ITEMS, SetSettings, item_mask
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.envs.teams import Team, team_of
from rl_toolkit.envs.types import Raw
from rl_toolkit.program.ir import Array
from rl_toolkit.storage.archive import Document


@dataclass(frozen=True)
class AgentSpec(RenamedAttributes):
    """What an agent was built for.

    Attributes:
        spaces: The environment's spaces, or None for an agent that takes plain float arrays.
        masked: Whether the agent has learned with action masks.
        network: How much of the network is the user's own, and so must be passed to `load`.
        origin: The names of the preset, model and environment in the agent's recipe.
        table_schema: The columns and labels, for an agent that learned from a table.
        support: The actions and inputs that the data had, for an agent that learned from no more.
    """

    spaces: Spaces | None = None
    masked: bool = False
    network: Literal["built-in", "features", "model"] = "model"
    origin: Document = field(default_factory=dict)
    table_schema: TableSchema | None = None
    support: Support | None = None

    @property
    def labels(self) -> tuple[Label, ...]:
        """The labels that the agent returns as actions, or () if it returns numbers."""
        return self.table_schema.actions if self.table_schema else ()

    @property
    def gaps(self) -> frozenset[int]:
        """The values in the action space that are no actions. See `Support`."""
        return self.support.gaps if self.support else frozenset()

    @property
    def observations(self) -> Space | None:
        return self.spaces.observations if self.spaces else None

    @property
    def actions(self) -> Space | None:
        return self.spaces.actions if self.spaces else None

    @property
    def team(self) -> Team | None:
        return team_of(self.spaces) if self.spaces and self.spaces.actions.players else None

    @property
    def chooses_items(self) -> bool:
        """Whether the actions are the rows of a set, so that their number varies."""
        return self.spaces is not None and self.spaces.observations.action_set is not None

    def to_document(self) -> Document:
        return {
            "spaces": [space.to_json() for space in self.spaces or ()],
            "masked": self.masked,
            "network": self.network,
            "origin": json.dumps(self.origin),  # As text, since its keys are the user's.
            "legend": self.table_schema and json.dumps(self.table_schema.to_json()),
            "support": self.support and self.support.to_document(),
        }

    @staticmethod
    def from_document(saved: Document) -> "AgentSpec":
        spaces = Spaces(*map(Space.from_json, saved["spaces"])) if saved["spaces"] else None
        origin = dict(json.loads(saved["origin"]))
        table_json = saved.get("legend")
        table_schema = TableSchema.from_json(json.loads(table_json)) if table_json else None
        support = Support.from_document(saved["support"]) if saved.get("support") else None
        masked, network = bool(saved["masked"]), saved["network"]
        return AgentSpec(spaces, masked, network, origin, table_schema, support)


def spec_for_data(episodes: EpisodeData) -> AgentSpec:
    """Return the spec of an agent that knows its task only from this dataset."""
    return AgentSpec(
        episodes.spaces, table_schema=episodes.table_schema, support=Support.of(episodes)
    )


LossFunction = Callable[..., object]  # Maps (agent, batch, target) to a `Loss` or a scalar.


class BaseAgent(Stateful):
    """The state of an agent, on which the functions of this package work.

    `units` is the return normaliser. Its name is part of the paths in saved files.
    """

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
        self.units = return_normalizer_for(config)
        self.stream = nn.RandomStream()
        self.spec = AgentSpec()

    @property
    def device(self) -> Device:
        """The device that holds the model and the optimizer's state. `to` moves them."""
        return self.stream.device

    def __execution__(self) -> Execution:
        return Execution(self.config.jit, self.config.threads, self.device)

    def _members(self) -> list[tuple[str, object]]:
        # Compiled code depends on no more of the spec, so agents of any origin share a trace.
        members = dict(super()._members()) | {"spec": self.spec.spaces}
        return list((members | ({"gaps": self.spec.gaps} if self.spec.gaps else {})).items())


class BaseActorCritic(BaseAgent):
    """The state of an `ActorCriticAgent`. Functions that differ for it dispatch on this class."""


def sets_of(config: DQNConfig) -> SetSettings:
    return SetSettings(config.set_obs, config.max_items, config.item_actions)


def plain_indexer(n: int) -> ActionIndexer:
    """Return the indexer of the actions 0 to `n` - 1."""
    return JointIndexer(Space("discrete", (), "int64", (n,), (0,)))


def indexer_of(agent: BaseAgent, n_outputs: int | None = None) -> ActionIndexer:
    """Return a DQN's action indexer. Without spaces or with a set, it has `n_outputs` actions."""
    space = agent.spec.actions
    if space is None:
        return plain_indexer(n_outputs or 2**62)
    if agent.spec.chooses_items and n_outputs:
        space = replace(space, sizes=(n_outputs,))
    return action_indexer(space, agent.config.branching)


def legal_actions(agent: BaseAgent, obs: Raw, mask: Tensor | None, size: int) -> Tensor | None:
    """Add what the agent itself knows to the mask for a batch of `size` observations."""
    if agent.spec.observations and agent.spec.chooses_items:
        return None if obs is None else item_mask(agent.spec.observations, obs, mask)
    return without_gaps(agent, mask, size)


def without_gaps(agent: BaseAgent, mask: Tensor | None, rows: int) -> Tensor | None:
    """Return a mask, shape (rows, actions), that also rules out the gaps in the action space."""
    if not (agent.spec.support and agent.spec.gaps):
        return mask
    existing = tensor(agent.spec.support.existing(indexer_of(agent)), device=agent.device)
    if mask is None:
        return existing.broadcast_to((rows, len(existing)))
    both = mask.astype(bool) & existing
    return where(both.any(1, keepdims=True), both, mask.astype(bool))


def codec_of(agent: BaseAgent) -> ActionCodec:
    """Return the action codec of either kind of agent. Without spaces, actions are indices."""
    space = agent.spec.actions
    return indexer_of(agent) if space is None else action_codec(space, agent.config.branching)


def to_user_actions(agent: BaseAgent, encoded: Array) -> Raw:
    """Convert a batch of encoded actions to the environment's actions, or to a table's labels."""
    if labels := agent.spec.labels:
        return np.array(labels, object)[encoded]
    if agent.spec.chooses_items:
        return indexer_of(agent, MAX_ITEMS)[encoded]
    return codec_of(agent)[encoded] if agent.spec.spaces else encoded


def to_user_action(agent: BaseAgent, encoded: Array) -> Raw:
    """Convert a batch of one. A single discrete choice becomes a plain Python value."""

    def first(x: Array) -> Raw:
        return x.item(0) if x.ndim == 1 and x.dtype.kind != "f" else x[0, ...].copy()

    return map_leaves(first, to_user_actions(agent, encoded))


def policy_delay_of(agent: BaseAgent) -> int:
    """Return the number of updates in which an agent trains its policy once."""
    return agent.config.policy_delay if isinstance(agent, BaseActorCritic) else 1


def mark_masked(agent: BaseAgent) -> None:
    """Make the agent refuse to act without an action mask from now on."""
    if not agent.spec.masked:
        agent.spec = replace(agent.spec, masked=True)
