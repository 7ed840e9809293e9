"""Saves replay in chunk files that never change, so each checkpoint writes only the new rows."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rl_toolkit.errors import FileError
from rl_toolkit.program.ir import Array, Shape
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.storage import Storage
from rl_toolkit.replay.writer import Writer
from rl_toolkit.storage import archive
from rl_toolkit.storage.archive import Document

CHUNK_BYTES = 32 << 20


class _Ring(NamedTuple):
    """Arrays that are only appended to, with the numbers of the entries that are still in use."""

    arrays: dict[str, Array]
    live: range


def _rings(storage: Storage) -> dict[str, _Ring]:
    # "next" is left out, because it changes after its row is written. It follows from "previous".
    names = [x for x, _ in storage.columns if x != "next" and not x.startswith("frames")]
    rings = {"rows": _Ring({name: storage.array(name) for name in names}, stored := storage.stored)}
    for i, ring in storage.frames.items():
        mark = storage.array(f"mark{i}").item(stored.start % storage.capacity)
        live = range(ring.first_needed(mark) if stored else ring.count, ring.count)
        rings[f"frames{i}"] = _Ring({"frames": storage.array(f"frames{i}")}, live)
    return rings


class ReplayCheckpoint:
    """The part of a checkpoint that holds replay. Its rows go into chunk files in `folder`.

    `collected` writes the collector's transitions, and `added` those that the user adds.
    """

    def __init__(self, folder: Path, sampler: Sampler, collected: Writer, added: Writer) -> None:
        self._folder, self._storage, self._sampler = folder, sampler.storage, sampler
        self._collected, self._added = collected, added
        self._chunks: list[Document] = []

    def state_dict(self) -> Document:
        """Write the rows that no chunk has yet, and return the rest of replay's state."""

        chunks = []
        for name, ring in _rings(self._storage).items():
            kept = [x for x in self._chunks if x["ring"] == name and x["stop"] > ring.live.start]
            if not all(path.is_file() for path in chunk_files({"chunks": kept}, self._folder)):
                kept = []
            start = max([ring.live.start, *(x["stop"] for x in kept)])
            chunks += [*kept, *self._write(name, ring, start)]
        self._chunks = chunks
        return self._sampler.state_dict() | {
            "chunks": chunks,
            "oldest": self._storage.stored.start,
            "total": self._storage.stored.stop,
            "latest": self._collected.latest.numpy(),
            "latest_added": self._added.latest.numpy(),
            "frames": [ring.count for ring in self._storage.frames.values()],
        }

    def _write(self, name: str, ring: _Ring, start: int) -> Iterator[Document]:
        room = len(next(iter(ring.arrays.values())))
        most = max(1, CHUNK_BYTES // sum(x[0].nbytes for x in ring.arrays.values()))
        while start < ring.live.stop:
            at = start % room
            count = min(most, ring.live.stop - start, room - at)
            file = f"{name}-{start:012}-{secrets.token_hex(4)}.safetensors"
            entries = {key: x[at : at + count] for key, x in ring.arrays.items()}
            archive.write(self._folder / file, "replay", entries)
            yield {"ring": name, "file": file, "start": start, "stop": start + count}
            start += count

    def load_state_dict(self, state: Document) -> None:
        self._read(state)
        self._collected.latest.assign(state["latest"])
        self._added.latest.assign(state.get("latest_added", [-1]))
        self._sampler.load_state_dict(state)
        self._chunks = state["chunks"]

    def _read(self, state: Document) -> None:
        rings = _rings(self._storage)
        for chunk, path in zip(state["chunks"], chunk_files(state, self._folder), strict=True):
            for name, values in archive.read(path, "replay").items():
                ring = rings[chunk["ring"]].arrays.get(name)
                if ring is None or (ring.shape[1:], ring.dtype) != (values.shape[1:], values.dtype):
                    raise FileError(f"'{path}' does not fit this environment's transitions.")
                at = chunk["start"] % len(ring)
                ring[at : at + len(values)] = values
        self._storage.set_stored(range(state["oldest"], state["total"]))
        for frames, count in zip(self._storage.frames.values(), state["frames"], strict=True):
            frames.count = count


def chunk_files(state: Document, folder: Path) -> list[Path]:
    """Return the chunk files that a saved replay state refers to."""
    return [folder / Path(chunk["file"]).name for chunk in state["chunks"]]


def latest_observations(
    state: Document, folder: Path, shapes: Sequence[Shape], count: int
) -> tuple[list[Array], dict[str, Array]]:
    """Read up to `count` of the newest rows of a saved replay, and only the chunks that hold them.

    Return the leaves of their observations, which have `shapes`, and all columns by name.
    """

    def entries(ring: str, start: int, stop: int) -> dict[str, Array]:
        chunks = [x for x in state["chunks"] if x["ring"] == ring and x["stop"] > start]
        read = [archive.read(x, "replay") for x in chunk_files({"chunks": chunks}, folder)]
        kept = slice(start - chunks[0]["start"], stop - chunks[0]["start"])
        return {name: np.concatenate([x[name] for x in read])[kept] for name in read[0]}

    rows = entries("rows", max(state["oldest"], state["total"] - count), state["total"])
    leaves = []
    for i, shape in enumerate(shapes):
        values = rows[f"obs{i}"]
        if f"mark{i}" in rows:  # The column holds the numbers of frames.
            frames = entries(f"frames{i}", values.min(), values.max() + 1)["frames"]
            values = frames[values - values.min()]
        leaves.append(values.reshape(len(values), *shape))
    return leaves, rows
