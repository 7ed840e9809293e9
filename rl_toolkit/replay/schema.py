"""The row schema, which declares the columns that replay stores for each transition.

Beyond the observations, action, reward and `terminated`, every column is an extra. Storage, the
writer and checkpoints treat all extras alike, and a loss finds them in `batch.extras`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_toolkit.autodiff import trees
from rl_toolkit.players import REWARDS_KEY, STATUS_KEY
from rl_toolkit.program.ir import BOOL, DTYPES, FLOAT32, INT64, Array, Shape, Type

# The extras that the toolkit itself uses. These names are keys in checkpoints.
MASK, NEXT_MASK, RNN_STATE = "mask", "next_mask", "memory"
LIVES = "lives"  # `info["lives"]` after the step. With this column, a lost life counts as terminal.
INFO_PREFIX = "info."  # A column with this prefix holds the entry of that name in a step's `info`.
# With these columns, each player of a team learns from its own rewards.
PLAYER_REWARDS, PLAYER_STATUS = INFO_PREFIX + REWARDS_KEY, INFO_PREFIX + STATUS_KEY

PerEnv = Any  # One value, or an array or tensor with a row for each sub-environment.


@dataclass(frozen=True)
class RowSchema:
    """The shapes and dtypes of one transition.

    Attributes:
        treedef: How the leaves of an observation nest.
        observations: The type of each leaf.
        actions: The type of each leaf of an action, in the environment's own units.
        extras: The name and type of each further column.
        action_treedef: How the leaves of an action nest.
    """

    treedef: trees.TreeDef
    observations: tuple[Type, ...]
    actions: tuple[Type, ...]
    extras: tuple[tuple[str, Type], ...] = ()
    action_treedef: trees.TreeDef = None

    @staticmethod
    def like(
        treedef: trees.TreeDef, obs: Sequence[Array], action: trees.Tree, extras: Mapping[str, Type]
    ) -> "RowSchema":
        """Return the schema for transitions with such an observation and action."""
        parts: list[Array] = []
        action_treedef = trees.flatten(action, parts, trees.records)
        return RowSchema(
            treedef,
            tuple(Type(x.shape, x.dtype if x.dtype in DTYPES else FLOAT32) for x in obs),
            tuple(Type(x.shape, FLOAT32 if x.dtype.kind == "f" else INT64) for x in parts),
            tuple(extras.items()),
            action_treedef,
        )

    @property
    def action_columns(self) -> dict[str, Type]:
        """The type of each leaf of an action, by the name of its column."""
        return {f"action{i or ''}": type_ for i, type_ in enumerate(self.actions)}

    def by_column(self, action: trees.Tree) -> dict[str, PerEnv]:
        """Return the leaves of an action, or of a batch of them, by the name of their column."""
        return dict(zip(self.action_columns, trees.pick(self.action_treedef, action), strict=True))

    def extra(self, name: str) -> Type | None:
        return dict(self.extras).get(name)


def mask_extras(shape: Shape | None) -> dict[str, Type]:
    """Return the extra columns for action masks of this shape, or none if there are no masks."""
    return {} if shape is None else dict.fromkeys((MASK, NEXT_MASK), Type(shape, BOOL))


@dataclass(slots=True)
class Transition:
    """A checked step. Observations are lists of leaves, and actions are the environment's own."""

    obs: Sequence[PerEnv]
    action: PerEnv
    reward: PerEnv
    next_obs: Sequence[PerEnv]
    terminated: PerEnv
    truncated: PerEnv
    extras: dict[str, PerEnv]

    def of_env(self, index: int) -> "Transition":
        """Return one sub-environment's row of a transition that has a batch axis."""
        return trees.map_leaves(lambda x: x if x is None else x[index], self)
