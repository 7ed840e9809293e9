"""`Dataset`, the public class of recorded transitions."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np

from rl_toolkit.aliases import RenamedAttributes
from rl_toolkit.autodiff import trees
from rl_toolkit.datasets.arrays import from_arrays
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.minari import from_minari
from rl_toolkit.datasets.tables import Names, from_table
from rl_toolkit.envs.registry import is_versioned
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import FileError, InputError, format_number, logger, pluralize, short_repr
from rl_toolkit.program.ir import Array
from rl_toolkit.storage import archive
from rl_toolkit.storage.atomic import PathLike

_TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".json", ".jsonl", ".feather")
_ARRAYS = {".npz": "numpy.load", ".npy": "numpy.load", ".hdf5": "h5py", ".h5": "h5py"}


class Dataset(RenamedAttributes):
    """Recorded transitions for offline RL, grouped into episodes.

    A dataset never changes, and its columns are returned as copies. A step ends its episode if it
    is terminated or truncated, or if the next row does not start from its `next_obs`.

    Args:
        obs: The observations, shape (steps, ...), or a dict or tuple of such arrays.
        action: The actions, shape (steps, *action_space.shape), or a dict or tuple of such arrays.
        reward: The rewards, shape (steps,).
        next_obs: The observations that the steps led to, in the form of `obs`.
        terminated: Whether each step reached a terminal state, shape (steps,).
        truncated: Whether each step was cut off, as by a time limit, shape (steps,).
        mask: The legal actions in `obs`, shape (steps, actions).
        next_mask: The legal actions in `next_obs`, shape (steps, actions).
        observation_space: The space of `obs`, by default inferred from the values.
        action_space: The space of `action`. By default, whole numbers are discrete, and other
            numbers are a Box from the smallest to the largest.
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
        given = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        given |= {"terminated": terminated, "truncated": truncated}
        given |= {"mask": mask, "next_mask": next_mask}
        self._data = _with_notices(from_arrays(given, observation_space, action_space))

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
        time: Names = None,
        labels: Names = None,
        decimal: str | None = None,
        encoding: str | None = None,
    ) -> Dataset:
        """Return the dataset in a table that has one row per decision.

        Without `time`, the rows of each episode must be in time order. An episode's last row is
        only a step if it terminated, since no next observation is known otherwise.

        Args:
            table: A data frame, a dict of columns, or the path of a CSV, Excel or Parquet file.
            obs: The names of the columns that describe the state.
            action: The name of the column, or columns, of the action that was taken.
            reward: The name of the column of the reward that followed.
            episode: The name of the column, or columns, that identify an episode.
            terminated: The name of a column of terminal flags, or True if every episode terminated.
            truncated: The name of a column that flags where an episode was cut off.
            mask: The names of the columns that say which actions were legal.
            time: The name of the column, or columns, of numbers or dates that order the rows.
            labels: The names of the columns that are categories, whatever they look like.
            decimal: The decimal mark of numbers that are written as text, "." or ",". With it, they
                may have thousands separators.
            encoding: The encoding of a CSV file that is not UTF-8 or UTF-16, such as "cp1252".
        """
        roles = {"obs": obs, "action": action, "reward": reward, "episode": episode}
        roles |= {"terminated": terminated, "truncated": truncated, "mask": mask}
        roles |= {"time": time, "labels": labels}
        return dataset_of(_with_notices(from_table(table, roles, decimal, encoding)))

    @staticmethod
    def load(source: PathLike | object) -> Dataset:
        """Return the dataset in `source`: a saved file, or a Minari dataset, folder or local id."""
        if hasattr(source, "iterate_episodes"):
            return dataset_of(from_minari(source))
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"Expected a file or a Minari dataset, not {short_repr(source)}.")
        path = Path(source)
        _refuse_other_formats(path)
        if is_versioned(path.name) and not path.exists():
            return dataset_of(replace(from_minari(source), file=str(source)))
        episodes = from_minari(path) if path.is_dir() else _read_file(path)
        return dataset_of(_with_notices(replace(episodes, file=str(path.absolute()))))

    def save(self, path: PathLike) -> None:
        """Write the dataset to `path`, as one checksummed safetensors file."""
        if Path(path).is_dir() or Path(path).suffix.lower() in _TABLES:
            raise InputError(f"'{path}' cannot name a dataset. Use a name like log.safetensors.")
        archive.write(path, "dataset", self._data.to_document())

    def summary(self) -> str:
        """Return the dataset's size, and for a table how each column was read, as lines of text."""
        data, ended = self._data, int(self._data.terminated.sum())
        size = f"{pluralize(len(self), 'step')} in {pluralize(len(data.lengths), 'episode')}"
        mean = format_number(self.returns.mean())
        first = f"{size}, of which {ended:,} terminated. The mean return is {mean}."
        return "\n".join([first, *(data.summary or [f"The data has {data.spaces}."])])

    def __len__(self) -> int:
        """Return the number of steps."""
        return len(self._data)

    @property
    def returns(self) -> Array:
        """The total reward of each episode, shape (episodes,)."""
        data = self._data
        return np.asarray(np.add.reduceat(data.reward, data.first_steps) + data.unfollowed)

    @property
    def observation_space(self) -> gym.Space[Any]:
        """The Gymnasium space of `obs`, without bounds."""
        return self._data.spaces.observations.to_gymnasium()

    @property
    def action_space(self) -> gym.Space[Any]:
        """The Gymnasium space of `action`."""
        return self._data.spaces.actions.to_gymnasium()

    @property
    def obs(self) -> Raw:
        """The observation of each step, shape (steps, ...). Steps are ordered by episode."""
        return self._data.spaces.observations.join(self._data.parts(self._data.before))

    @property
    def next_obs(self) -> Raw:
        """The observation that each step led to, shape (steps, ...)."""
        return self._data.spaces.observations.join(self._data.parts(self._data.before + 1))

    @property
    def action(self) -> Raw:
        """The action of each step. A text label is given as its index among the sorted labels."""
        return trees.map_leaves(np.copy, self._data.action)

    @property
    def reward(self) -> Array:
        """The reward of each step, shape (steps,)."""
        return self._data.reward.copy()

    @property
    def terminated(self) -> Array:
        """Whether each step reached a terminal state, shape (steps,)."""
        return self._data.at_ends(self._data.terminated)

    @property
    def truncated(self) -> Array:
        """Whether each step is the last of an episode that did not terminate, shape (steps,)."""
        return self._data.at_ends(~self._data.terminated)

    @property
    def mask(self) -> Array | None:
        """The legal actions in `obs`, shape (steps, actions), or None without masks."""
        return None if self._data.masks is None else self._data.masks[self._data.before]

    @property
    def next_mask(self) -> Array | None:
        """The legal actions in `next_obs`, shape (steps, actions), or None without masks."""
        return None if self._data.masks is None else self._data.masks[self._data.before + 1]

    def __repr__(self) -> str:
        steps, count = pluralize(len(self), "step"), pluralize(len(self._data.lengths), "episode")
        return f"<Dataset of {steps} in {count}>"


def _with_notices(episodes: EpisodeData) -> EpisodeData:
    for notice in episodes.notices:
        logger.warning("%s", notice)
    return episodes


def _refuse_other_formats(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        raise FileError(
            f"'{path}' is a table, so its columns must be named. Make a dataset of it with "
            "`rl-toolkit dataset` or `rl.Dataset.from_table`."
        )
    if suffix in _ARRAYS and path.is_file() and not archive.is_safetensors(path):
        raise FileError(
            f"'{path}' holds arrays in another format than a dataset's. Read them with "
            f"{_ARRAYS[suffix]}, and pass them to `rl.Dataset`. For Minari, give the whole folder."
        )


def _read_file(path: Path) -> EpisodeData:
    document = archive.read(path, "dataset")
    try:
        return EpisodeData.from_document(document)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FileError(f"The contents of '{path}' are not a valid dataset ({error}).") from error


def dataset_of(episodes: EpisodeData) -> Dataset:
    dataset = object.__new__(Dataset)
    vars(dataset)["_data"] = episodes
    return dataset


def episodes_of(given: Dataset | PathLike) -> EpisodeData:
    """Return the episodes of a dataset, or of anything that `Dataset.load` accepts."""
    dataset = given if isinstance(given, Dataset) else Dataset.load(given)
    return cast(EpisodeData, vars(dataset)["_data"])
