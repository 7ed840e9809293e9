"""Converts a dataset to the spaces and the table schema of an agent or an environment."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rl_toolkit.datasets.columns import Column
from rl_toolkit.datasets.episodes import EpisodeData, frames_of
from rl_toolkit.datasets.labels import label_indices
from rl_toolkit.datasets.schema import TableSchema
from rl_toolkit.datasets.validation import actions_within, parts_of
from rl_toolkit.envs.actions import action_indexer
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr


def convert_to_spaces(
    episodes: EpisodeData, spaces: Spaces, table_schema: TableSchema | None
) -> EpisodeData:
    """Return the data in `spaces`, which may be wider than those inferred from the data.

    If both sides have a table schema, columns are matched by name and labels by value.
    """
    old, new = episodes.table_schema, table_schema
    if episodes.spaces == spaces and new in (None, old):
        return episodes

    def converted(action: Raw) -> Raw:
        if old and new and old.actions:
            action = np.array(old.actions, object)[action]
        if old and new and new.actions:
            action = label_indices(Column("action", action), new.actions)
        return actions_within(parts_of("action", action, spaces.actions), spaces.actions)

    try:
        states = episodes.parts(np.arange(len(episodes.episode_of_state)))
        if old and new:
            states = new.space.split(new.observation(old.decoded(states)))
        elif episodes.spaces.observations.treedef != spaces.observations.treedef:
            raise InputError("Their observations have other parts.")
        leaves = zip(states, spaces.observations.leaves(), strict=True)
        states = [Column("obs", x).within(leaf) for x, (_, leaf) in leaves]
        if episodes.spaces.actions.treedef != spaces.actions.treedef:
            raise InputError("Their actions have other parts.")
        action = converted(episodes.action)
        _require_same_columns(episodes, spaces, new)
    except InputError as error:
        if old and new:
            raise InputError(f"The data does not fit the agent's table. {error}") from None
        raise InputError(
            f"The data has {episodes.spaces}, but {spaces} are needed. {error}"
        ) from None
    final_action = None
    with suppress(InputError):  # Nothing is learned from a last row, so its action may be new.
        final_action = None if episodes.final_action is None else converted(episodes.final_action)
    return replace(
        episodes,
        spaces=spaces,
        table_schema=new,
        frames=frames_of(states, episodes.lengths),
        action=action,
        final_action=final_action,
    )


def _discrete_choices(actions: Space) -> list[tuple[int, int]]:
    """Return the number of choices and the lowest value of each discrete component."""
    indexers = (action_indexer(x, None) for x in actions.parts if x.kind != "box")
    return [pair for x in indexers for pair in zip(x.sizes, x.starts, strict=True)]


def _require_same_columns(
    episodes: EpisodeData, spaces: Spaces, table_schema: TableSchema | None
) -> None:
    ours, theirs = (_discrete_choices(x.actions) for x in (episodes.spaces, spaces))
    old, new = episodes.table_schema, table_schema
    relabelled = old and new and old.actions != new.actions
    if episodes.masks is not None and (relabelled or ours != theirs):
        raise InputError("Its masks are over other actions.")


def refuse_labels(table_schema: TableSchema | None) -> None:
    """Refuse text actions for an environment, since nothing says which number each one is."""
    if table_schema and table_schema.actions:
        raise InputError(
            f"The actions are labels, {short_repr(table_schema.actions)}, and an environment takes "
            "numbers. Put its numbers in the table's column, or evaluate a function that turns the "
            "agent's answer into one."
        )
