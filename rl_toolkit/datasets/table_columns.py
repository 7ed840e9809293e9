"""Reads a table's columns in their roles: the observation, the action with its masks, and ids."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from rl_toolkit.datasets.arrays import action_space_for
from rl_toolkit.datasets.cells import Label
from rl_toolkit.datasets.columns import Column
from rl_toolkit.datasets.findings import Findings
from rl_toolkit.datasets.labels import (
    LABELS_ADVICE,
    boolean_words,
    holds_labels,
    label_indices,
    labels_of,
    notice_lookalikes,
)
from rl_toolkit.datasets.schema import ColumnSpec, TableSchema
from rl_toolkit.datasets.validation import discrete_space_spanning, read_masks, require_legal
from rl_toolkit.envs.codecs.base import MAX_ACTIONS
from rl_toolkit.envs.spaces import Space
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array

MAX_LABELS = 1000  # In a column of the observation, where each label is an input of the network.
_WIDEST_GAPS = 100  # Whole numbers that span this many times their count, as ids do, are labels.
_RESOLUTION = 1e-3  # The rounding error that a column may have, in its standard deviations.


class Actions(NamedTuple):
    """The action space, its labels if it has any, each row's action, and any masks."""

    space: Space
    labels: tuple[Label, ...]
    taken: Array
    legal: Array | None


def column_spec(column: Column, labelled: Container[object], findings: Findings) -> ColumnSpec:
    """Check a column of the observation, and decide how it is encoded."""
    name = column.name if isinstance(column.name, int) else str(column.name)
    if column.name in labelled or holds_labels(column, findings):
        return ColumnSpec(name, labels=labels_of(column, MAX_LABELS, findings))
    column.numbers(LABELS_ADVICE)
    if column.cells.dtype.kind in "iu" and _merges(column.cells, np.float64):
        findings.notices.append(
            f"{column} has whole numbers so large that some become equal as floats. Subtract the "
            "smallest from all of them."
        )
    return ColumnSpec(name, column.cells.shape[1:])


def _merges(numbers: Array, dtype: type) -> bool:
    exact = np.abs(numbers).max() < 2**53
    return not exact and len(np.unique(numbers.astype(dtype))) < len(np.unique(numbers))


def schema_for(columns: list[Column], specs: list[ColumnSpec], actions: Actions) -> TableSchema:
    numeric = [(x, spec.name) for x, spec in zip(columns, specs, strict=True) if not spec.labels]
    precise = any(_needs_float64(x.numbers().astype(float)) for x, _ in numeric)
    booleans = tuple((name, *words) for x, name in numeric if (words := boolean_words(x)))
    return TableSchema(tuple(specs), actions.labels, "float64" if precise else "float32", booleans)


def _needs_float64(numbers: Array) -> bool:
    """Return whether float32 would change whole numbers, or blur the differences of others."""
    error, spread = np.abs(numbers.astype(np.float32) - numbers).max(0), numbers.std(0)
    allowed = np.where((numbers % 1 == 0).all(0), 0, _RESOLUTION * spread)
    return bool(((error > allowed) & (np.ptp(numbers, axis=0) > 0)).any())


def read_actions(
    columns: list[Column], mask: list[Column], labelled: Container[object], findings: Findings
) -> Actions:
    first, labels = columns[0], tuple[Label, ...]()
    if len(mask) > 1:
        mask = [_joined(mask, [x.booleans() for x in mask])]
    if len(columns) > 1:
        if any(x.name in labelled for x in columns):
            raise InputError("An action of several columns must be numbers. Join them into one.")
        first = _joined(columns, [x.numbers() for x in columns])
    elif first.name in labelled or _has_labels(first, findings):
        labels = labels_of(first, MAX_ACTIONS, findings)
    if labels:
        space = Space("discrete", (), "int64", (len(labels),), (0,))
        taken = label_indices(first.single(), labels)
    else:
        space = action_space_for(first, mask)
        taken = first.within(space)
    legal = read_masks(mask, space) if mask else None
    if legal is not None:
        require_legal(first, taken, legal, space)
    return Actions(space, labels, taken, legal)


def _joined(columns: list[Column], arrays: list[Array]) -> Column:
    return Column([x.name for x in columns], np.column_stack(arrays), columns[0].origin)


def _has_labels(column: Column, findings: Findings) -> bool:
    """Return whether a column of actions is anything but whole numbers that lie close together."""
    if column.cells.size != len(column):
        return False
    of_numbers = column.is_typed and column.cells.dtype != bool  # Even if they are categories.
    if not of_numbers and (boolean_words(column) or holds_labels(column, findings, is_action=True)):
        return True
    numbers = column.numbers(LABELS_ADVICE)
    span, count = discrete_space_spanning(numbers), len(np.unique(numbers))
    if span is None and count > MAX_LABELS and (numbers % 1 != 0).any():
        raise InputError(
            f"{column} has {count:,} different fractions, and the limit for such actions is "
            f"{MAX_LABELS:,}. Put them in groups. For a continuous action, give each cell as a "
            "list of numbers, or make the `Dataset` from arrays."
        )
    return span is None or span.sizes[0] > _WIDEST_GAPS * count


def id_numbers(column: Column, findings: Findings) -> Array:
    """Number the ids in a column in order of appearance."""
    notice_lookalikes(column, findings)
    return column.single().factorized.codes


def episode_numbers(ids: list[Array], rows: int) -> Array:
    """Number the combinations of several columns' `id_numbers` in order of appearance."""
    numbers = ids[0] if ids else np.zeros(rows, np.int64)
    for codes in ids[1:]:
        numbers = Column("episode", numbers * (codes.max() + 1) + codes).factorized.codes
    return numbers
