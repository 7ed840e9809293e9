"""The inputs of an agent, under the names that its user knows."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.base import BaseAgent
from rl_toolkit.datasets.cells import Label
from rl_toolkit.datasets.in_memory import Name
from rl_toolkit.datasets.schema import TableSchema
from rl_toolkit.envs.spaces import Key
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array, Shape

# A part of the observation that has more numbers than this counts as one input.
MAX_BOARD, MAX_VECTOR = 128, 1000


class Input(NamedTuple):
    """One number in an observation, or one whole image.

    Attributes:
        leaf: The position of its array among the leaves of the observation.
        position: Its position in the flattened array, or None if it is the whole array.
        is_discrete: Whether its values may be categories, with no order.
        labels: For a table's column of labels or truth values, the label of each value.
    """

    name: Name
    leaf: int
    position: int | None
    is_discrete: bool = False
    labels: tuple[Label, ...] = ()

    def values(self, parts: Sequence[Array]) -> Array:
        """Return a view of this input in a batch of observations, given as contiguous leaves."""
        part = parts[self.leaf]
        return part if self.position is None else part.reshape(len(part), -1)[:, self.position]

    def text_of(self, value: float) -> str:
        return str(self.labels[int(value)]) if self.labels else f"{value:.12g}"


def inputs_of(agent: BaseAgent, names: Sequence[str] | None = None) -> list[Input]:
    """Return the inputs in the order of the observation, under `names` if those are given."""
    schema = agent.spec.table_schema
    inputs = list(_table_inputs(schema) if schema else _space_inputs(agent))
    if names is None:
        return inputs
    listed = [] if isinstance(names, str) else list(map(str, names))
    if not len(set(listed)) == len(listed) == len(inputs):
        raise InputError(
            f"`names` must list {len(inputs):,} different names, for the inputs "
            f"{short_repr([x.name for x in inputs])}, not {short_repr(names)}."
        )
    return [x._replace(name=name) for x, name in zip(inputs, listed, strict=True)]


def name_of_leaf(path: tuple[Key, ...]) -> str:
    steps = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return f"obs{''.join(steps)}".removeprefix("obs.")


def _names_within(name: Name, shape: Shape) -> list[Name]:
    if math.prod(shape) == 1:
        return [name]
    return [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)]


def _space_inputs(agent: BaseAgent) -> Iterator[Input]:
    assert agent.spec.observations
    leaves = zip(agent.spec.observations.leaves(), agent.encoder.plan, strict=True)
    for leaf, ((path, space), encoding) in enumerate(leaves):
        if encoding.name is None:  # It is a mask, which the network never sees.
            continue
        if math.prod(space.shape) > (MAX_BOARD if encoding.layout else MAX_VECTOR):
            yield Input(name_of_leaf(path), leaf, None)
            continue
        for index, name in enumerate(_names_within(name_of_leaf(path), space.shape)):
            yield Input(name, leaf, index, space.kind == "discrete")


def _table_inputs(schema: TableSchema) -> Iterator[Input]:
    words = {name: tuple(pair) for name, *pair in schema.booleans}
    numbers_leaf, n_labels, n_numbers = len(schema.space.parts) - 1, 0, 0
    for column in schema.columns:
        if column.labels:
            yield Input(column.name, 0, n_labels, True, column.labels)
            n_labels += 1
            continue
        for name in _names_within(column.name, column.shape):
            yield Input(name, numbers_leaf, n_numbers, name in words, words.get(name, ()))
            n_numbers += 1
