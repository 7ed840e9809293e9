"""`Dataset`."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rl_toolkit.aliases import RenamedAttributes
from rl_toolkit.datasets.arrays import TransitionArrays
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.minari import from_minari
from rl_toolkit.datasets.tables import Names, TableColumns
from rl_toolkit.envs.registry import is_versioned
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import FileError, InputError, pluralize, short_repr
from rl_toolkit.program.ir import Array
from rl_toolkit.storage import archive
from rl_toolkit.storage.atomic import PathLike

_TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".json", ".jsonl", ".feather")


class Dataset(RenamedAttributes):
    """Logged steps, in episodes. It never changes, and its columns come out as copies.

    `obs`, `action`, `reward` and `next_obs` have a row for each step, and observations may be dicts
    or tuples of arrays. A step ends its episode if it is `terminated` or `truncated`, or the next
    row starts elsewhere. `mask` and `next_mask` are (steps, actions). `observation_space` and
    `action_space` are by default worked out from the values.
    """

    def __init__(
        self,
        *,
        obs: Raw,
        action: Raw,
        reward: Raw,
        next_obs: Raw,
        terminated: Raw,
        truncated: Raw = None,
        mask: Raw = None,
        next_mask: Raw = None,
        observation_space: gym.Space[Any] | None = None,
        action_space: gym.Space[Any] | None = None,
    ) -> None:
        self._episodes = TransitionArrays(
            obs=obs,
            action=action,
            reward=reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
            mask=mask,
            next_mask=next_mask,
        ).read(observation_space, action_space)

    @staticmethod
    def from_table(
        table: Raw,
        *,
        obs: Names,
        action: Names,
        reward: str,
        episode: Names = None,
        terminated: Names = None,
        truncated: Names = None,
        mask: Names = None,
    ) -> Dataset:
        """A dataset from a `table`: anything that gives a column for `table[name]`.

        The rest name columns. A row has what was seen (`obs`), what was then done (`action`), what
        was legal (`mask`) and what that earned (`reward`). The rows of each `episode` are in time
        order, and `terminated` or `truncated` end it. Its last row is no step unless it terminated;
        terminated=True says that all did.
        """
        roles = TableColumns(
            obs=obs,
            action=action,
            reward=reward,
            episode=episode,
            terminated=terminated,
            truncated=truncated,
            mask=mask,
        )
        return dataset_of(roles.read(table))

    @staticmethod
    def load(source: PathLike | object) -> Dataset:
        """The dataset in `source`: a file of ours, or Minari's object, folder or local id."""
        if hasattr(source, "iterate_episodes"):
            return dataset_of(from_minari(source))
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"Expected a file or a Minari dataset, not {short_repr(source)}.")
        path = Path(source)
        if path.suffix.lower() in _TABLES:
            raise FileError(
                f"'{path}' is a table. Read it with pandas or Polars, pass that to "
                "`rl.Dataset.from_table`, and `save` the result."
            )
        if is_versioned(path.name) and not path.exists():
            return dataset_of(replace(from_minari(source), file=str(source)))
        episodes = from_minari(path) if path.is_dir() else _read_file(path)
        return dataset_of(replace(episodes, file=str(path.absolute())))

    def save(self, path: PathLike) -> None:
        """Write it to `path`, as one checksummed safetensors file."""
        if Path(path).is_dir() or Path(path).suffix.lower() in _TABLES:
            raise InputError(f"'{path}' is no name for a dataset. Use one such as log.safetensors.")
        archive.write(path, "dataset", self._episodes.to_document())

    def __len__(self) -> int:
        """The number of steps."""
        return len(self._episodes)

    @property
    def returns(self) -> Array:
        """Each episode's total reward."""
        episodes = self._episodes
        return np.asarray(
            np.add.reduceat(episodes.reward, episodes.first_steps) + episodes.unfollowed
        )

    @property
    def observation_space(self) -> gym.Space[Any]:
        """That of `obs`, without bounds."""
        return self._episodes.spaces.observations.unbounded()

    @property
    def action_space(self) -> gym.Space[Any]:
        """That of `action`."""
        return self._episodes.spaces.actions.unbounded()

    @property
    def obs(self) -> Raw:
        """What each step was taken from. Steps come episode by episode."""
        return self._episodes.spaces.observations.join(self._episodes.parts(self._episodes.before))

    @property
    def next_obs(self) -> Raw:
        """Where each step led."""
        return self._episodes.spaces.observations.join(
            self._episodes.parts(self._episodes.before + 1)
        )

    @property
    def action(self) -> Array:
        """Each step's. A label is given as its place among the sorted labels."""
        return self._episodes.action.copy()

    @property
    def reward(self) -> Array:
        """Each step's."""
        return self._episodes.reward.copy()

    @property
    def terminated(self) -> Array:
        """Whether each step ended its episode for good."""
        return self._episodes.at_ends(self._episodes.terminated)

    @property
    def truncated(self) -> Array:
        """Whether each step is the last of an episode that could have gone on."""
        return self._episodes.at_ends(~self._episodes.terminated)

    @property
    def mask(self) -> Array | None:
        """The legal actions in `obs`."""
        return None if self._episodes.masks is None else self._episodes.masks[self._episodes.before]

    @property
    def next_mask(self) -> Array | None:
        """The legal actions in `next_obs`."""
        return (
            None
            if self._episodes.masks is None
            else self._episodes.masks[self._episodes.before + 1]
        )

    def __repr__(self) -> str:
        steps, count = (
            pluralize(len(self), "step"),
            pluralize(len(self._episodes.lengths), "episode"),
        )
        return f"<Dataset of {steps} in {count}>"


def _read_file(path: Path) -> EpisodeData:
    document = archive.read(path, "dataset")
    try:
        return EpisodeData.from_document(document)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FileError(f"The contents of '{path}' make no dataset ({error}).") from error


def dataset_of(episodes: EpisodeData) -> Dataset:
    dataset = object.__new__(Dataset)
    vars(dataset)["_episodes"] = episodes
    return dataset


def episodes_of(given: Dataset | PathLike) -> EpisodeData:
    """Of a dataset, or of what `Dataset.load` takes."""
    episodes: EpisodeData = vars(given if isinstance(given, Dataset) else Dataset.load(given))[
        "_episodes"
    ]
    return episodes
