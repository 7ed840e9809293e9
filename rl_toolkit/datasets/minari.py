"""Reads a dataset from whole episodes, as Minari stores them and as `record` plays them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.datasets.columns import Column
from rl_toolkit.datasets.episodes import EpisodeData, frames_of
from rl_toolkit.datasets.validation import (
    actions_within,
    mask_columns,
    parts_of,
    read_masks,
    require_legal,
)
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.spaces import MASK_KEY, Spaces
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import FileError, InputError, import_optional, install_hint, short_repr
from rl_toolkit.program.ir import Array


class RawEpisode(NamedTuple):
    """One unchecked episode. `obs` and `mask` have one row more than `action` and `reward`."""

    obs: Raw
    mask: Raw
    action: Raw
    reward: Raw
    terminated: bool


def from_episodes(episodes: Iterable[RawEpisode], spaces: Spaces) -> EpisodeData:
    read = []
    for number, episode in enumerate(episodes):
        try:
            read += [_checked(episode, spaces)] if len(episode.reward) else []
        except InputError as error:
            raise InputError(f"In episode {number}: {error}") from None
    if not read:
        raise InputError("The data has no steps.")
    obs, legal, action, reward, terminated = zip(*read, strict=True)
    if len({x is None for x in legal}) > 1:
        raise InputError("Some episodes have action masks, and others have none.")
    lengths = np.array(list(map(len, reward)))
    return EpisodeData(
        spaces=spaces,
        frames=frames_of(list(map(np.concatenate, zip(*obs, strict=True))), lengths),
        masks=None if legal[0] is None else np.concatenate(legal),
        action=spaces.actions.join(map(np.concatenate, zip(*action, strict=True))),
        reward=np.concatenate(reward),
        lengths=lengths,
        terminated=np.array(terminated, bool),
        unfollowed=np.zeros(len(lengths)),
    )


def _checked(episode: RawEpisode, spaces: Spaces) -> RawEpisode:
    space, steps = spaces.observations, len(episode.reward)
    columns = parts_of("obs", episode.obs, space)
    action = parts_of("action", episode.action, spaces.actions)
    given = episode.obs[MASK_KEY] if episode.mask is None and space.mask_space else episode.mask
    legal = mask_columns("mask", given)
    _require_rows([*columns, *legal], steps + 1)
    _require_rows(action, steps)
    parts = [x.within(leaf) for x, (_, leaf) in zip(columns, space.leaves(), strict=True)]
    taken = actions_within(action, spaces.actions)
    mask: Array | None = read_masks(legal, spaces.actions) if legal else None
    if mask is not None:
        require_legal(action[0], taken, mask[:-1], spaces.actions)
    reward = Column("reward", episode.reward).single().numbers().astype(float)
    return RawEpisode(parts, mask, spaces.actions.split(taken), reward, episode.terminated)


def _require_rows(columns: Sequence[Column], count: int) -> None:
    for column in columns:
        if len(column) != count:
            raise InputError(f"Column {column.name!r} has {len(column)} rows, but needs {count}.")


def from_minari(dataset: Any) -> EpisodeData:
    """Read a Minari dataset, given the object, its folder, or the id of a local one."""
    if isinstance(dataset, str | os.PathLike):
        dataset = _open_minari(dataset)
    episodes = (
        RawEpisode(
            x.observations,
            (x.infos or {}).get(MASK_KEY),
            x.actions,
            x.rewards,
            bool(x.terminations[-1:].any()),
        )
        for x in dataset.iterate_episodes()
    )
    return from_episodes(episodes, spaces_of(dataset))


def _open_minari(name: str | os.PathLike[str]) -> Any:
    minari = import_optional("minari", "minari", f"Reading {short_repr(name)} as a Minari dataset")
    path = Path(name)
    try:
        if path.is_dir():
            return minari.MinariDataset(path / "data" if (path / "data").is_dir() else path)
        return minari.load_dataset(str(name))
    except ImportError as error:
        raise InputError(
            f"The Minari dataset {short_repr(name)} is stored in Arrow's format, which needs "
            f"pyarrow. {install_hint('minari')}"
        ) from error
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not path.is_dir():
            raise FileError(
                f"There is no file or local Minari dataset {short_repr(name)}, and nothing is "
                f"downloaded here. See `minari list local`, or run `minari download {name}`."
            ) from error
        raise FileError(f"Cannot open {short_repr(name)} as a Minari dataset: {error}") from error
