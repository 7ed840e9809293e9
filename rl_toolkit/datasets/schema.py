"""Records how a table's columns and labels were encoded, so that later tables are read alike."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_toolkit.aliases import RenamedAttributes
from rl_toolkit.datasets.cells import Label
from rl_toolkit.datasets.columns import Column
from rl_toolkit.datasets.in_memory import Name, get_column
from rl_toolkit.datasets.labels import label_indices
from rl_toolkit.envs.spaces import Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import FLOAT32, Array, Shape
from rl_toolkit.storage.archive import Document

NUMBERS, LABELS = "numbers", "labels"  # The keys of an observation that has text columns.


class ColumnSpec(NamedTuple):
    """A column's name, the shape of one cell, and for text its labels in index order."""

    name: Name
    shape: Shape = ()
    labels: tuple[Label, ...] = ()


@dataclass(frozen=True)
class TableSchema(RenamedAttributes):
    """How a table's rows become observations and actions.

    Attributes:
        columns: The columns of an observation.
        actions: The labels of the actions, or () if they are numbers.
        dtype: The dtype of the numbers in an observation.
        booleans: For each column of truth values, its name and its cells for false and true.
    """

    columns: tuple[ColumnSpec, ...]
    actions: tuple[Label, ...] = ()
    dtype: str = "float32"
    booleans: tuple[tuple[Name, Label, Label], ...] = ()

    @property
    def space(self) -> Space:
        width = sum(math.prod(x.shape) for x in self.columns if not x.labels)
        sizes = tuple(len(x.labels) for x in self.columns if x.labels)
        numbers = Space("box", (width,), self.dtype)
        if not sizes:
            return numbers
        labels = Space("discrete", (len(sizes),), "int64", sizes, (0,) * len(sizes))
        return Space("dict", children=((LABELS, labels), (NUMBERS, numbers))[: 1 + bool(width)])

    @property
    def number_names(self) -> list[Name]:
        """The name of the column that each number of an observation comes from."""
        return [x.name for x in self.columns if not x.labels for _ in np.ndindex(x.shape)]

    def encoded(self, columns: list[Column]) -> list[Array]:
        """Return the observation arrays in `space` for the given columns."""
        pairs = list(zip(self.columns, columns, strict=True))
        labels = [label_indices(x.single(), to.labels) for to, x in pairs if to.labels]
        boxes = [x.within(Space("box", to.shape, self.dtype)) for to, x in pairs if not to.labels]
        numbers = [x.reshape(len(x), -1) for x in boxes]
        return [np.column_stack(group) for group in (labels, numbers) if group]

    def decoded(self, parts: list[Array]) -> dict[Name, Array]:
        """Return the table's own cells for a batch of observation arrays."""
        table, labels, numbers = {}, iter(parts[0].T), iter(parts[-1].T)
        words = {name: pair for name, *pair in self.booleans}
        for name, shape, names in self.columns:
            if names:
                table[name] = np.array(names, object)[next(labels)]
                continue
            cells = np.column_stack([next(numbers) for _ in np.ndindex(shape)]).reshape(-1, *shape)
            is_boolean = name in words and np.isin(cells, (0, 1)).all()
            table[name] = (
                np.array(words[name], object)[cells.astype(int)] if is_boolean else _typed(cells)
            )
        return table

    def observation(self, given: Raw) -> Raw:
        """Encode a row or table, given by name or as values in order.

        Pass an observation through.
        """
        space, names = self.space, [x.name for x in self.columns]
        if isinstance(given, list | tuple) or (type(given) is np.ndarray and not given.dtype.names):
            if not space.children and _holds_only_numbers(given):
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
        """Leave out defaults, since the digests of stored datasets were made without them."""
        optional = {x: getattr(self, x) for x in ("dtype", "booleans")}
        given = {k: x for k, x in optional.items() if x != getattr(TableSchema, k)}
        return {"headings": self.columns, "actions": self.actions} | given

    @staticmethod
    def from_json(saved: Document) -> TableSchema:
        columns = (ColumnSpec(name, tuple(a), tuple(b)) for name, a, b in saved["headings"])
        booleans = tuple(map(tuple, saved.get("booleans", ())))
        dtype = saved.get("dtype", TableSchema.dtype)
        return TableSchema(tuple(columns), tuple(saved["actions"]), dtype, booleans)


def _holds_only_numbers(values: Raw) -> bool:
    try:
        return np.asarray(values).dtype.kind in "biuf"
    except ValueError:  # Its rows differ in length.
        return False


def _typed(numbers: Array) -> Array:
    """Undo the storage as floats: whole numbers become integers, and 0.3 is 0.3 again."""
    if (numbers % 1 == 0).all() and np.abs(numbers).max() < 2**53:
        return numbers.astype(np.int64)
    if numbers.dtype != FLOAT32:
        return numbers
    values, codes = np.unique(numbers, return_inverse=True)
    return np.asarray(values.astype(str).astype(float)[codes])
