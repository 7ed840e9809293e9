"""Reads a dataset from a table with named columns, whose episodes may be interleaved."""

from collections.abc import Iterable, Mapping

import numpy as np

from rl_toolkit.datasets.arrays import action_space_for
from rl_toolkit.datasets.episodes import EpisodeData, frames_of
from rl_toolkit.datasets.schema import ColumnSpec, TableSchema, get_column, label_indices
from rl_toolkit.datasets.validation import (
    Column,
    Label,
    discrete_space_spanning,
    read_masks,
    require_legal,
    same_length,
)
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, format_number, logger, short_repr
from rl_toolkit.program.ir import Array

Names = str | int | Iterable[str | int] | None  # The name of one column, or of several.
MAX_LABELS = 1000
_WIDEST_GAPS = 100  # Whole numbers that span this many times their count, as ids do, are labels.


def from_table(table: Raw, roles: Mapping[str, Names]) -> EpisodeData:
    """Read a table. `roles` maps each argument of `Dataset.from_table` to its column names."""
    if isinstance(table, str | bytes) or hasattr(table, "__fspath__"):
        raise InputError("`from_table` takes a table, not a file. Read it with pandas or Polars.")
    found = {
        role: [Column(name, get_column(table, name)) for name in _listed(names)]
        for role, names in roles.items()
    }
    for role in "obs", "action", "reward":
        if not found[role] or (role == "reward" and len(found[role]) > 1):
            raise InputError(f"`{role}` must name a column, not {short_repr(roles[role])}.")
    rows = same_length([x for columns in found.values() for x in columns])
    actions, labels, action, legal = _actions(found["action"], found["mask"])
    table_schema = TableSchema(tuple(map(_column_spec, found["obs"])), labels)
    states, reward = table_schema.encoded(found["obs"]), found["reward"][0].single().numbers()

    episode = _episodes(found["episode"], rows)
    order = np.argsort(episode, kind="stable")
    terminal, truncated = (_any_of(found[x], rows)[order] for x in ("terminated", "truncated"))
    last = terminal | truncated | (np.diff(episode[order], append=-1) != 0)
    terminal = last & ~truncated if roles["terminated"] is True else terminal
    ends = np.flatnonzero(last)
    lengths = np.diff(ends, prepend=-1) - ~terminal[ends]
    if not lengths.any():
        raise InputError(
            "No row has a next one in its episode, so there are no steps to learn from. Check "
            "`episode`. If an episode is over after its last row, pass terminated=True."
        )
    if roles["terminated"] is None:
        _warn_of_final_rewards(reward[order], last)

    steps, kept = order[terminal | ~last], lengths > 0
    # A row that terminates stands for the state after it too, whose value is never used.
    visits = terminal + 1
    visits[ends[~kept]] = 0
    visited = np.repeat(order, visits)
    return EpisodeData(
        spaces=Spaces(table_schema.space, actions),
        table_schema=table_schema,
        frames=frames_of([x[visited] for x in states], lengths[kept]),
        masks=None if legal is None else legal[visited],
        action=action[steps],
        reward=reward[steps].astype(float),
        lengths=lengths[kept],
        terminated=terminal[ends][kept],
        unfollowed=np.where(terminal[ends], 0.0, reward[order[ends]])[kept],
    )


def _listed(names: Names) -> list[str | int]:
    if names is None or isinstance(names, bool):
        return []
    return [names] if isinstance(names, str | int) else list(names)


def _labels(column: Column) -> tuple[Label, ...]:
    values = column.single().factorized.values
    if len(values) > MAX_LABELS:
        raise InputError(
            f"Column {short_repr(column.name)} has {len(values):,} different values, such as "
            f"{short_repr(values[0])}, and the limit for labels is {MAX_LABELS:,}. Put them in "
            "groups."
        )
    usable = np.array([isinstance(x, str | int | float) for x in values])
    column.require(usable[column.factorized.codes], "is neither a number nor text")
    return tuple(sorted(values, key=lambda x: (isinstance(x, str), x)))


def _column_spec(column: Column) -> ColumnSpec:
    name = column.name if isinstance(column.name, int) else str(column.name)
    if column.is_text():
        return ColumnSpec(name, labels=_labels(column))
    return ColumnSpec(name, column.cells.shape[1:])


def _actions(
    columns: list[Column], mask: list[Column]
) -> tuple[Space, tuple[Label, ...], Array, Array | None]:
    """Return the action space, the action labels if any, each row's action, and any masks."""
    first, labels = columns[0], tuple[Label, ...]()
    if len(mask) > 1:
        mask = [Column([x.name for x in mask], np.column_stack([x.booleans() for x in mask]))]
    if len(columns) > 1:
        first = Column([x.name for x in columns], np.column_stack([x.numbers() for x in columns]))
    elif _has_labels(first):
        labels = _labels(first)
    if labels:
        space = Space("discrete", (), "int64", (len(labels),), (0,))
        action = label_indices(first.single(), labels)
    else:
        space = action_space_for(first, mask)
        action = first.within(space)
    if not mask:
        return space, labels, action, None
    legal = read_masks(mask, space)
    require_legal(first, action, legal, space)
    return space, labels, action, legal


def _has_labels(column: Column) -> bool:
    if column.cells.size != len(column):
        return False
    values = column.factorized.values
    if any(isinstance(x, str | bool) for x in values):
        if column.is_text() or discrete_space_spanning(column.numbers()) is None:
            return True
        return any(isinstance(x, bool) or str(x).isalpha() for x in values)  # Booleans.
    span = discrete_space_spanning(column.numbers())
    return span is None or span.sizes[0] > _WIDEST_GAPS * len(values)


def _episodes(columns: list[Column], rows: int) -> Array:
    """Return the episode number of each row. Episodes are numbered in order of appearance."""
    if not columns:
        return np.zeros(rows, np.int64)
    numbers = columns[0].single().factorized.codes
    for column in columns[1:]:
        values, codes = column.single().factorized
        numbers = Column("episode", numbers * len(values) + codes).factorized.codes
    return numbers


def _any_of(columns: list[Column], rows: int) -> Array:
    return np.asarray(np.any([np.zeros(rows, bool), *(x.single().booleans() for x in columns)], 0))


def _warn_of_final_rewards(reward: Array, last: Array) -> None:
    """Warn if last rows hold large rewards, such as a game's outcome, that would be dropped."""
    final, usual = np.abs(reward[last].astype(float)), np.abs(reward[~last].astype(float))
    if final.mean() > usual.mean() + 3 * usual.std():
        logger.warning(
            "Episodes' last rows have rewards of about %s in size, and other rows %s. Nothing "
            "follows a last row, so it is not learned from. If episodes are over there, pass "
            "terminated=True or the name of a column.",
            format_number(final.mean()),
            format_number(usual.mean()),
        )
