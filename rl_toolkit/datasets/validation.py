"""Reads and checks one column of a dataset. An error names the column and its first bad row."""

import numbers
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.codecs.base import MAX_ACTIONS, ActionCodec, encoded_actions
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.codecs.discrete import BranchedIndexer, JointIndexer
from rl_toolkit.envs.spaces import BOUND_TOLERANCE, Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import DTYPES, Array
from rl_toolkit.settings import BOOLEAN_WORDS

Label = str | float | bool
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MISSING = "has no value"


class Factorized(NamedTuple):
    """A column as its distinct values, and each row's index among them."""

    values: list[Any]
    codes: Array


class Column:
    def __init__(self, name: object, given: Raw) -> None:
        self.name = name
        try:
            self.cells = np.asarray(given)
            if isinstance(given, list | tuple) and self.cells.dtype.kind == "U":
                self.cells = np.array(given, object)  # Or a NaN among text would be text too.
            if self.cells.dtype == object and self.cells.size and np.ndim(self.cells.flat[0]):
                self.cells = np.array(self.cells.tolist())
        except ValueError:
            shapes = [np.shape(x) for x in given]
            row = next((i for i, x in enumerate(shapes) if x != shapes[0]), 0)
            raise InputError(
                f"Column {short_repr(name)}, row {row}, has shape {shapes[row]}, but the first row "
                f"has {shapes[0]}."
            ) from None
        if not self.cells.ndim:
            raise InputError(
                f"{short_repr(name)} must have a value for each row, not {short_repr(given)}."
            )

    def __len__(self) -> int:
        return len(self.cells)

    def require(self, fine: Array, problem: str) -> None:
        if not fine.all():
            row = int(np.unravel_index(fine.argmin(), fine.shape)[0])
            found = short_repr(self.cells[row : row + 1].tolist()[0])
            raise InputError(f"Column {short_repr(self.name)}, row {row}, {problem}: {found}.")

    @cached_property
    def factorized(self) -> Factorized:
        """The distinct values in order of appearance, with text stripped, and each row's index."""
        if self.cells.dtype.kind in "mM":
            self.require(~np.isnat(self.cells), _MISSING)
        cells = self.cells.ravel().tolist()
        try:
            found = dict.fromkeys(cells)
        except TypeError:
            raise InputError(f"Column {short_repr(self.name)} must hold numbers or text.") from None
        plain = [None if _is_missing(x) else _plain(x) for x in found]
        places = {value: i for i, value in enumerate(dict.fromkeys(plain))}
        place_of = dict(zip(found, map(places.get, plain), strict=True))
        codes = np.fromiter(map(place_of.get, cells), np.int64).reshape(self.cells.shape)
        self.require(codes != places.get(None, -1), _MISSING)
        return Factorized(list(places), codes)

    def is_text(self) -> bool:
        """Return whether the column holds labels, as opposed to numbers that were read as text."""
        if self._as_floats().dtype.kind not in "OUST":
            return False
        values = self.factorized.values
        words = sum(isinstance(x, str) and _as_number(x) is None for x in values)
        return 2 * words >= len(values)

    def _as_floats(self) -> Array:
        """Return the cells as floats if NumPy can convert them all, or else unchanged."""
        try:
            return self.cells.astype(float) if self.cells.dtype.kind in "OU" else self.cells
        except (TypeError, ValueError, OverflowError):
            return self.cells

    def numbers(self) -> Array:
        array = self._as_floats()
        if array.dtype.kind in "OUST":
            values, codes = self.factorized
            read = list(map(_as_number, values))
            self.require(np.array([x is not None for x in read])[codes], "is not a number")
            array = np.array(read)[codes]
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"Column {short_repr(self.name)} holds {array.dtype}. Turn it into numbers or text."
            )
        if array.dtype.kind == "f":
            self.require(~np.isnan(array), _MISSING)
            self.require(np.abs(array) <= np.finfo(np.float32).max, "is too large")
        return array if array.dtype in DTYPES else array.astype(np.float32)

    def booleans(self) -> Array:
        array = self.numbers()
        self.require((array == 0) | (array == 1), "is neither true nor false")
        return array.astype(bool)

    def single(self) -> "Column":
        """Return the column as a vector, or raise if a row has several values."""
        if self.cells.size != len(self):
            raise InputError(
                f"Column {short_repr(self.name)} must have one value in each row, but has shape "
                f"{self.cells.shape}."
            )
        return self if self.cells.ndim == 1 else Column(self.name, self.cells.reshape(-1))

    def within(self, space: Space) -> Array:
        """Return the values in the space's storage dtype, or raise if one is not in the space."""
        array, shape = self.numbers(), (len(self), *space.shape)
        if np.squeeze(array[0]).shape != np.empty(space.shape, bool).squeeze().shape:
            raise InputError(
                f"Column {short_repr(self.name)} has rows of shape {array.shape[1:]}, which are "
                f"not in {space}."
            )
        array = array.reshape(shape)
        with np.errstate(invalid="ignore"):
            stored = array.astype(space.storage, copy=False)
        if stored.dtype.kind != "f" and stored is not array:
            self.require(stored == array, f"is not in {space}")
        if space.kind != "box" or space.low:
            self.require(space.holds(stored, BOUND_TOLERANCE), f"is not in {space}")
        return stored


def _is_missing(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is np.ma.masked or str(value) in ("nan", "NaN", "NaT", "<NA>")


def _plain(value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    value = value.decode() if isinstance(value, bytes) else value
    return value.strip() if isinstance(value, str) else value


def _as_number(value: object) -> float | None:
    if isinstance(value, str):
        if _NUMBER.fullmatch(value):
            return float(value)
        return BOOLEAN_WORDS.get(value.lower())
    return float(value) if isinstance(value, numbers.Real | Decimal) else None


def same_length(columns: list[Column]) -> int:
    first = columns[0]
    for other in columns:
        if len(other) != len(first):
            short, long = sorted([first, other], key=len)
            raise InputError(
                f"Column {short_repr(short.name)} has no row {len(short)}: it has {len(short):,} "
                f"rows, and {short_repr(long.name)} has {len(long):,}."
            )
    if not len(first):
        raise InputError("The data has no rows.")
    return len(first)


def discrete_space_spanning(array: Array) -> Space | None:
    """Return the smallest discrete space that holds the values, or None if there is none."""
    low, high = array.min(0).astype(float), array.max(0).astype(float)
    if (array % 1 != 0).any() or (high - low + 1).sum() > MAX_ACTIONS or abs(low).max() > 2**53:
        return None
    sizes, starts = (tuple(np.ravel(x).astype(int).tolist()) for x in (high - low + 1, low))
    return Space("discrete", array.shape[1:], "int64", sizes, starts)


def observation_space_for(name: str, obs: Raw, next_obs: Raw) -> Space:
    """Infer an observation space: Discrete for one integer per row, and a Box otherwise."""
    if not isinstance(obs, Mapping | tuple):
        arrays = [Column(x, y).numbers() for x, y in ((name, obs), (f"next_{name}", next_obs))]
        dtype, shape = np.result_type(*arrays), arrays[0].shape[1:]
        counts = dtype.kind in "iu" and arrays[0].ndim == arrays[1].ndim == 1 and arrays[0].size
        box = Space("box", shape, dtype.name, pixels=dtype == np.uint8 and len(shape) > 1)
        return (discrete_space_spanning(np.concatenate(arrays)) if counts else None) or box
    keys = sorted(obs) if isinstance(obs, Mapping) else range(len(obs))
    try:
        parts = [(x, observation_space_for(f"{name}[{x!r}]", obs[x], next_obs[x])) for x in keys]
    except (LookupError, TypeError):
        parts = []
    if not parts:
        raise InputError(f"`{name}` and `next_{name}` must have the same parts, and at least one.")
    return Space("dict" if isinstance(obs, Mapping) else "tuple", children=tuple(parts))


def parts_of(name: str, given: Raw, space: Space) -> list[Column]:
    """Return one column for each leaf of the space."""
    names = (name + "".join(f"[{key!r}]" for key in path) for path, _ in space.leaves())
    what = "an action" if name == "action" else "an observation"
    return list(map(Column, names, space.split(given, what)))


def actions_within(columns: list[Column], space: Space) -> Raw:
    """Return checked actions in the structure of `space`, given a column for each leaf."""
    return space.join(map(Column.within, columns, space.parts))


def mask_columns(name: str, given: Raw) -> list[Column]:
    """Return no column for None, one for an array, and one per component for a tuple."""
    parts = () if given is None else given if isinstance(given, tuple) else (given,)
    return [Column(name, x) for x in parts]


def read_masks(columns: list[Column], space: Space) -> Array:
    parts = tuple(x.booleans() for x in columns)
    try:
        return action_codec(space, None).mask(parts if len(parts) > 1 else parts[0], len(parts[0]))
    except InputError as error:
        raise InputError(f"In column {short_repr(columns[0].name)}, {error}.") from None


def require_legal(column: Column, action: Raw, masks: Array, space: Space) -> None:
    codec = action_codec(space, None)
    index = encoded_actions(codec, action)
    index = codec.split(index)[1] if isinstance(codec, ContinuousCodec) else index
    numbers = np.reshape(index, (len(masks), -1))
    column.require(np.take_along_axis(masks, numbers, 1), "is illegal by its mask")


def masks_for(actions: ActionCodec, masks: Array | None) -> Array | None:
    """Convert a dataset's masks to the columns of an agent that may use `branching`."""
    joint = action_codec(actions.space, None)
    if masks is None or not (
        isinstance(actions, BranchedIndexer) and isinstance(joint, JointIndexer)
    ):
        return masks
    each = np.stack([masks[:, (joint.components == i).any(1)].any(1) for i in range(actions.n)], 1)
    if (each[:, joint.components].all(-1) != masks).any():
        raise InputError(
            "The data's masks rule out combinations of actions, which `branching` cannot do."
        )
    return each
