"""Tests that something which can change unannounced is as it was when a call was traced."""

import operator
import zlib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import CellType
from typing import Any

import numpy as np

from rl_toolkit.program.ir import Array

Guard = Callable[[], bool]
UNBOUND = object()


def contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def same_reading(read: Callable[[], object], value: object) -> Guard:
    return lambda: (now := read()) is value or (_is_number(now, value) and now == value)


def _is_number(now: object, value: object) -> bool:
    return type(now) is type(value) and type(now) in (int, float)


def entry(names: Mapping[str, object], name: str) -> Callable[[], object]:
    return partial(names.get, name, UNBOUND)


def _flat(container: Collection[object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def same_items(container: Collection[object]) -> Guard:
    size, items = len(container), _flat(container)
    return lambda: len(container) == size and all(map(operator.is_, _flat(container), items))


def same_places(container: Any, pairs: list[tuple[object, object]]) -> Guard:
    def holds() -> bool:
        try:
            return all(container[place] is value for place, value in pairs)
        except LookupError:
            return False

    return holds


def digest(array: Array) -> tuple[object, ...]:
    """Two sums, since one of 32 bits would now and then miss a change."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return array.shape, array.dtype, zlib.crc32(data), zlib.adler32(data)
