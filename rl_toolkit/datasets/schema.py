"""Records how a table's columns and labels were encoded, so that an agent can use them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_toolkit.aliases import RenamedAttributes
from rl_toolkit.datasets.validation import Column, Label
from rl_toolkit.envs.spaces import Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, did_you_mean, short_repr
from rl_toolkit.program.ir import Array, Shape
from rl_toolkit.storage.archive import Document

NUMBERS, LABELS = "numbers", "labels"  # The keys of an observation that has text columns.


class ColumnSpec(NamedTuple):
    """A column's name, the shape of one cell, and for text its labels in index order."""

    name: str | int
    shape: Shape = ()
    labels: tuple[Label, ...] = ()


def label_indices(column: Column, labels: tuple[Label, ...]) -> Array:
    values, codes = column.factorized
    places = {label: i for i, label in enumerate(labels)}
    numbers = np.array([places.get(x, -1) for x in values])[codes]
    column.require(numbers >= 0, f"is none of the labels {short_repr(labels)}")
    return np.asarray(numbers)


def get_column(table: Raw, name: object) -> Raw:
    """Return a column of a table, or a value of a row, by name."""
    try:
        return table[name]
    except Exception:  # Each library has an error of its own for this.
        known = map(str, table if isinstance(table, Mapping) else getattr(table, "columns", ()))
        raise InputError(
            f"There is no column {short_repr(name)} in this {type(table).__name__}"
            f"{did_you_mean(str(name), known)}"
        ) from None


@dataclass(frozen=True)
class TableSchema(RenamedAttributes):
    """The observation columns of a table, and its action labels if the actions are text."""

    columns: tuple[ColumnSpec, ...]
    actions: tuple[Label, ...] = ()

    @property
    def space(self) -> Space:
        width = sum(math.prod(x.shape) for x in self.columns if not x.labels)
        sizes = tuple(len(x.labels) for x in self.columns if x.labels)
        numbers = Space("box", (width,), "float32")
        if not sizes:
            return numbers
        labels = Space("discrete", (len(sizes),), "int64", sizes, (0,) * len(sizes))
        return Space("dict", children=((LABELS, labels), (NUMBERS, numbers))[: 1 + bool(width)])

    def encoded(self, columns: list[Column]) -> list[Array]:
        """Return the observation arrays in `space` for the given columns."""
        pairs = list(zip(self.columns, columns, strict=True))
        labels = [label_indices(x.single(), to.labels) for to, x in pairs if to.labels]
        boxes = [x.within(Space("box", to.shape, "float32")) for to, x in pairs if not to.labels]
        numbers = [x.reshape(len(x), -1) for x in boxes]
        return [np.column_stack(group) for group in (labels, numbers) if group]

    def observation(self, given: Raw) -> Raw:
        """Encode a row or table, given by name or as values in order.

        Pass an observation through.
        """
        space, names = self.space, [x.name for x in self.columns]
        if isinstance(given, list | tuple) or (type(given) is np.ndarray and not given.dtype.names):
            if not space.children:
                return given
            cells = np.array(given, object)
            if cells.ndim not in (1, 2) or cells.shape[-1] != len(names):
                raise InputError(
                    f"Expected values for {short_repr(names)}, not {short_repr(given)}."
                )
            given = dict(zip(names, cells.T, strict=True))
        elif isinstance(given, dict) and given.keys() == dict(space.children).keys() != set(names):
            return given
        values = [get_column(given, name) for name in names]
        alone = np.ndim(values[0]) == len(self.columns[0].shape)
        parts = self.encoded(
            [Column(x, [y] if alone else y) for x, y in zip(names, values, strict=True)]
        )
        return space.join(x[0] if alone else x for x in parts)

    def to_json(self) -> Document:
        return {"headings": self.columns, "actions": self.actions}

    @staticmethod
    def from_json(saved: Document) -> TableSchema:
        columns = (ColumnSpec(name, tuple(a), tuple(b)) for name, a, b in saved["headings"])
        return TableSchema(tuple(columns), tuple(saved["actions"]))
