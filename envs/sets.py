"""Observations whose rows are an unordered set, and the padding that makes arrays of them.

A 2-D Box is a set as it is. A Sequence becomes a dict of its padded `items`, and of the booleans
`present`, which are false for the padding.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rl_toolkit.autodiff.functions import concatenate
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor, full, tensor, where
from rl_toolkit.envs.spaces import (
    ACTION_SET,
    ITEMS,
    MASK_KEY,
    PRESENT,
    SET,
    Path,
    Space,
    Spaces,
    is_unusable,
    parts_of,
)
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, did_you_mean, short_repr
from rl_toolkit.program.ir import BOOL
from rl_toolkit.settings import conflict

WHOLE = "."
MAX_ITEMS = 65_536
_BEYOND_THE_ROWS = (
    "The mask allows only actions beyond the rows of the set. With `item_actions`, each action "
    "needs a row, so add one for an action such as waiting."
)


class SetSettings(NamedTuple):
    """The settings that say which parts of an observation are sets. See `DQNConfig`."""

    set_obs: tuple[str, ...] = ()
    max_items: int | None = None
    item_actions: bool = False


NO_SETS = SetSettings()


def name_of(path: Path) -> str:
    return ".".join(map(str, path)) or WHOLE


def possible_sets(space: object, path: Path = ()) -> Iterator[tuple[str, object]]:
    """Yield the name and the space of each part of a Gymnasium space that can be a set."""
    if isinstance(space, spaces.Sequence):
        item = space.feature_space
        # A stacked Sequence of Tuples could not be told from a tuple of items.
        if not (is_unusable(item) or isinstance(item, spaces.Tuple)):
            yield name_of(path), space
    elif isinstance(space, spaces.Box) and len(space.shape) == 2:
        yield name_of(path), space
    for key, part in parts_of(space):
        yield from possible_sets(part, (*path, key))


def sequences_in(space: object) -> tuple[str, ...]:
    return tuple(name for name, part in possible_sets(space) if isinstance(part, spaces.Sequence))


def with_sets(observations: object, actions: Space, sets: SetSettings) -> Space:
    """Describe a Gymnasium observation space, in which the parts in `set_obs` are sets."""
    possible = dict(possible_sets(observations))
    for name in sets.set_obs:
        if name not in possible:
            choices = f"Choose from {', '.join(map(repr, possible))}" if possible else "It has none"
            raise conflict(
                f"{name!r} is not a Sequence of Boxes or Dicts, nor a 2-D Box, in the observation "
                f"space {short_repr(observations)}. {choices}{did_you_mean(name, possible)}",
                set_obs=sets.set_obs,
            )
    if sets.item_actions and (actions.kind != "discrete" or actions.shape):
        reason = f"the action must be one Discrete choice, but it is {short_repr(str(actions))}."
        raise conflict(reason, item_actions=True)

    def describe(space: object, path: Path) -> Space | None:
        if name_of(path) in sets.set_obs:
            chosen = sets.item_actions and name_of(path) == sets.set_obs[0]
            return _set_of(space, sets.max_items or 1, actions.sizes[0] if chosen else None)
        if not any(name in sets.set_obs for name, _ in possible_sets(space, path)):
            return None if is_unusable(space) else Space.of(space)
        found = ((key, describe(part, (*path, key))) for key, part in parts_of(space))
        children = tuple((key, part) for key, part in sorted(found) if part)
        if isinstance(space, spaces.Tuple) and len(children) < len(space):
            return Space.of(space)  # This raises, since a Tuple cannot leave a part out.
        return Space("tuple" if isinstance(space, spaces.Tuple) else "dict", children=children)

    return describe(observations, ()) or Space.of(observations)


def _set_of(space: object, rows: int, n_actions: int | None) -> Space:
    role = SET if n_actions is None else ACTION_SET
    if isinstance(space, spaces.Sequence):
        row = ((ITEMS, Space.of(space.feature_space)), (PRESENT, Space("binary", (), "bool")))
        return replace(Space("dict", children=row).stacked(min(rows, n_actions or rows)), role=role)
    box = replace(Space.of(space), role=role)
    if n_actions is not None and box.shape[0] > n_actions:
        reason = f"the set has {box.shape[0]:,} rows, but there are only {n_actions:,} actions."
        raise conflict(reason, item_actions=True)
    return box


def has_sequences(space: Space) -> bool:
    return any(part.children for _, part in space.sets())


def _at(value: Raw, path: Path) -> Raw:
    return functools.reduce(lambda holder, key: holder[key], path, value)


def _replaced(value: Raw, path: Path, new: Raw) -> Raw:
    """Return a copy of nested dicts and tuples, with `new` at `path`."""
    if not path:
        return new
    copy = dict(value) if isinstance(value, Mapping) else list(value)
    copy[path[0]] = _replaced(value[path[0]], path[1:], new)  # type: ignore[index]
    return copy if isinstance(copy, dict) else tuple(copy)


def _columns(item: Space, value: Raw) -> list[Raw]:
    """Return an array for each leaf of an item, whether or not the Sequence is stacked."""
    if not item.children or isinstance(value, Mapping):
        return [np.asarray(x) for x in item.split(value)]
    rows = [item.split(row) for row in value]
    return [np.asarray([row[i] for row in rows]) for i in range(len(item.parts))]


class Padder:
    """Pads the Sequences in observations, to their rows in `space` or to a multiple of those.

    Args:
        space: An observation space with sets.
        grows: Whether a Sequence may have more items than `space` has rows. The padding then
            doubles, so that few sizes need compiling.
    """

    def __init__(self, space: Space, grows: bool) -> None:
        self._space, self._grows = space, grows
        self._sets = list(space.sets())
        self._items = {p: dict(x.row.children)[ITEMS] for p, x in self._sets if x.children}
        if space.action_set is not None and space.mask_space:  # It has an entry for each row.
            self._sets.append(((MASK_KEY,), space.mask_space))
        self._spaces: dict[tuple[int, ...], Space] = {}

    def __call__(self, obs: Raw) -> tuple[Space, Raw]:
        """Return the space of the padded observation, and that observation.

        A Sequence that is padded already stays as it is, and may have a batch axis.
        """
        sizes = []
        for path, part in self._sets:
            try:
                value = _at(obs, path)
                if part.children:
                    if not (isinstance(value, dict) and value.keys() == {ITEMS, PRESENT}):
                        value = self._padded(value, path, part.n_rows)
                        obs = _replaced(obs, path, value)
                    sizes.append(np.shape(value[PRESENT])[-1])
                else:
                    sizes.append(np.shape(value)[-len(part.shape)] if self._grows else part.n_rows)
            except _TooManyItemsError:
                raise
            except (LookupError, TypeError, ValueError):
                raise InputError(
                    f"the observation {short_repr(obs)} is not in {self._space}"
                ) from None
        return self._space_with(tuple(sizes)), obs

    def _space_with(self, sizes: tuple[int, ...]) -> Space:
        if sizes not in self._spaces:
            space = self._space
            for (path, part), rows in zip(self._sets, sizes, strict=True):
                space = space.with_part(path, replace(part.row.stacked(rows), role=part.role))
            self._spaces[sizes] = space
        return self._spaces[sizes]

    def _padded(self, value: Raw, path: Path, rows: int) -> dict[str, Raw]:
        item = self._items[path]
        columns = _columns(item, value)
        (count,) = {len(x) for x in columns}
        if count > (MAX_ITEMS if self._grows else rows):
            raise _TooManyItemsError(path, count, None if self._grows else rows)
        while rows < count:
            rows *= 2
        padded = item.zeros(rows - count)
        if count:
            padded = [np.concatenate(pair) for pair in zip(columns, padded, strict=True)]
        return {ITEMS: item.join(padded), PRESENT: np.arange(rows) < count}


class _TooManyItemsError(InputError):
    def __init__(self, path: Path, count: int, max_items: int | None) -> None:
        which = f"the set {name_of(path)!r}" if path else "the set"
        limit = (
            f"the limit is {MAX_ITEMS:,}"
            if max_items is None
            else f"training pads it to {max_items:,}. Raise `max_items`; with `item_actions`, "
            "there must also be an action for each item"
        )
        super().__init__(f"{which} has {count:,} items, but {limit}")


def unpadded(space: Space, obs: Raw) -> Raw:
    """Return one padded observation with each Sequence as a tuple of its items."""
    for path, part in space.sets():
        if part.children:
            value, item = _at(obs, path), dict(part.children)[ITEMS]
            columns = (x[value[PRESENT]] for x in item.split(value[ITEMS]))
            obs = _replaced(obs, path, tuple(map(item.join, zip(*columns, strict=True))))
    return obs


def n_items(space: Space, obs: Raw) -> int:
    """Return the size of the set whose rows are the actions, in one padded observation."""
    value = _at(obs, space.action_set or ())
    return int(value[PRESENT].sum()) if isinstance(value, dict) else len(value)


def present_rows(space: Space, obs: Raw, path: Path) -> Tensor:
    """Return which rows of the set at `path` are present in a batch, shape (batch, rows)."""
    value = _at(obs, path)
    if dict(space.sets())[path].children:
        present: Tensor = value[PRESENT].astype(BOOL)
        return present
    return full(value.shape[:2], True, BOOL, value.device)


def item_mask(space: Space, obs: Raw, mask: Tensor | None, width: int | None = None) -> Tensor:
    """Return the legal actions with `item_actions`, shape (batch, width).

    They are the rows that are present and that `mask` allows. If there is none, `mask` alone
    decides, or else action 0 is taken. `width` is by default the number of rows.
    """
    assert space.action_set is not None
    present = present_rows(space, obs, space.action_set)
    present = _with_width(present, width := width or present.shape[1] or 1)
    if mask is None:
        first = tensor(np.arange(width) == 0, device=present.device)
        return where(present.any(1, keepdims=True), present, first)
    allows_any, mask = mask.astype(BOOL).any(1), _with_width(mask.astype(BOOL), width)
    ensure(mask.any(1) | ~allows_any, InputError, _BEYOND_THE_ROWS)
    return where((mask & present).any(1, keepdims=True), mask & present, mask)


def _with_width(mask: Tensor, width: int) -> Tensor:
    """Cut a mask's columns off, or add false ones."""
    if mask.shape[1] >= width:
        return mask[:, :width]
    return concatenate(
        [mask, full((len(mask), width - mask.shape[1]), False, BOOL, mask.device)], 1
    )


def legal_in(spaces: Spaces, obs: Raw, mask: Tensor | None) -> Tensor | None:
    """Return the mask over the environment's actions that a random action must obey, if any."""
    if spaces.observations.action_set is None:
        return mask
    return item_mask(spaces.observations, obs, mask, spaces.actions.sizes[0])
