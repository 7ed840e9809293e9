"""What an agent that has learned from data alone knows of the limits of that data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.schema import TableSchema
from rl_toolkit.envs.actions import is_continuous
from rl_toolkit.envs.codecs.discrete import ActionIndexer, JointIndexer, sizes_of
from rl_toolkit.envs.spaces import Space
from rl_toolkit.errors import logger, short_repr
from rl_toolkit.program.ir import Array
from rl_toolkit.storage.archive import Document

_MOST_NUMBERS = 1000  # Larger parts of an observation, such as images, get no range.
_MARGIN = 0.5  # An input is far outside its range beyond this fraction of the range's width.


@dataclass(eq=False)
class Support:
    """The actions and the range of inputs that a dataset has.

    Attributes:
        gaps: For an action space that was inferred from the data, the values in it that never
            occur, as positions among the choices of all components in turn.
        low: The least value of each number in an observation, as `numbers_in_states` has them.
        high: The greatest values, likewise.
        digest: The digest of the dataset that the agent was last trained on, if any.
        holdout: The share of that dataset's episodes that was held out.
    """

    gaps: frozenset[int]
    low: Array
    high: Array
    digest: str | None = None
    holdout: float = 0.0
    _has_warned: bool = field(default=False, init=False)

    @staticmethod
    def of(episodes: EpisodeData) -> Support:
        numbers = numbers_in_states(episodes)
        return Support(_gaps_in(episodes), numbers.min(0), numbers.max(0))

    def __or__(self, other: Support) -> Support:
        """Add the actions and the range of an earlier dataset."""
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return replace(self, gaps=self.gaps & other.gaps, low=low, high=high)

    def existing(self, actions: ActionIndexer) -> Array:
        """Return a mask, shape (actions.n,), of the columns of Q that are not gaps."""
        by_component = np.ones(sum(actions.sizes), bool)
        by_component[list(self.gaps)] = False
        if isinstance(actions, JointIndexer):
            return np.asarray(by_component[actions.components].all(1))
        return by_component

    def notice_outliers(self, space: Space, parts: list[Array], schema: TableSchema | None) -> None:
        """Warn, the first time only, if a batch of observations is far outside the range."""
        if self._has_warned:
            return
        small = (x for x, leaf in zip(parts, space.parts, strict=True) if _has_range(leaf))
        numbers, margin = _joined(small, len(parts[0])), _MARGIN * (self.high - self.low)
        margin = np.where(margin > 0, margin, _MARGIN * np.abs(self.high))
        far = (numbers < self.low - margin) | (numbers > self.high + margin)
        if far.any():
            self._has_warned, (row, i) = True, np.argwhere(far)[0]
            logger.warning(
                "The input %s is %.6g, far outside the %.6g to %.6g that the agent learned from, "
                "so its answer is a guess. This notice is given only once.",
                number_names(space, schema)[i],
                numbers[row, i],
                self.low[i],
                self.high[i],
            )

    def to_document(self) -> Document:
        ranges = {"low": self.low.tolist(), "high": self.high.tolist()}
        return {"gaps": sorted(self.gaps), "digest": self.digest, "holdout": self.holdout} | ranges

    @staticmethod
    def from_document(saved: Document) -> Support:
        low, high = (np.array(saved[x], float) for x in ("low", "high"))
        return Support(frozenset(saved["gaps"]), low, high, saved["digest"], saved["holdout"])


def _has_range(leaf: Space) -> bool:
    return leaf.kind == "box" and not leaf.pixels and math.prod(leaf.shape) <= _MOST_NUMBERS


def _joined(parts: Iterable[Array], rows: int) -> Array:
    flat = (x.reshape(rows, math.prod(x.shape[1:])) for x in parts)
    return np.concatenate([np.zeros((rows, 0)), *flat], 1)


def numbers_in_states(episodes: EpisodeData) -> Array:
    """Join the small Box parts of each state's observation, shape (states, numbers)."""
    leaves = zip(episodes.frames, episodes.spaces.observations.parts, strict=True)
    states = np.arange(len(episodes.episode_of_state))
    return _joined(
        (episodes.leaf_of(x, y, states) for x, y in leaves if _has_range(y)), len(states)
    )


def number_names(space: Space, schema: TableSchema | None) -> list[str]:
    """Name each column of what `numbers_in_states` returns, for a message."""
    if schema:
        return list(map(short_repr, schema.number_names))
    return [
        "obs" + "".join(f"[{key!r}]" for key in (*path, *index))
        for path, leaf in space.leaves()
        if _has_range(leaf)
        for index in np.ndindex(leaf.shape)
    ]


def _gaps_in(episodes: EpisodeData) -> frozenset[int]:
    space, is_inferred = episodes.spaces.actions, episodes.infers_actions or episodes.table_schema
    if not is_inferred or episodes.masks is not None or is_continuous(space):
        return frozenset()
    taken = np.column_stack([x.reshape(len(x), -1) for x in space.split(episodes.action)])
    if episodes.final_action is not None:
        taken = np.concatenate([taken, episodes.final_action.reshape(-1, taken.shape[1])])
    starts = list(itertools.chain(*(x.starts or (0,) * len(sizes_of(x)) for x in space.parts)))
    sizes = sizes_of(space)
    seen = np.unique(taken - starts + np.cumsum((0, *sizes[:-1])))
    return frozenset(np.setdiff1d(np.arange(sum(sizes)), seen).tolist())
