"""Saves a table as files that never change, so each checkpoint writes only what is new."""

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rl_toolkit.errors import FileError
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.storage import Storage
from rl_toolkit.replay.writer import LaneWriter, Writer
from rl_toolkit.storage import archive
from rl_toolkit.storage.archive import Document

CHUNK_BYTES = 32 << 20


class _Ring(NamedTuple):
    """Arrays that are only ever appended to, and the numbers of their live entries."""

    arrays: dict[str, Array]
    live: range


def _rings(table: Storage) -> dict[str, _Ring]:
    # Column "next" is left out: it changes after its row is written, and follows from "previous".
    rows = {k: x for k, x in table.arrays.items() if k != "next" and not k.startswith("frames")}
    held = table.held
    rings = {"rows": _Ring(rows, held)}
    for store in table.frame_stores:
        first = store.first_frame(held.start % table.capacity) if held else store.count
        rings[f"frames{store.name}"] = _Ring({"frames": store.frames}, range(first, store.count))
    return rings


class ReplayCheckpoint:
    """Replay as one part of a checkpoint. Its rows go into chunks in `folder`."""

    def __init__(
        self, folder: Path, sampler: Sampler, collected: LaneWriter, added: Writer
    ) -> None:
        self._folder, self._table, self._sampler = folder, sampler.table, sampler
        self._collected, self._added = collected, added
        self._chunks: list[Document] = []

    def state_dict(self) -> Document:
        """Write the entries that earlier chunks lack, or all if one is gone. Give the rest."""
        self._table.fetch()
        chunks = []
        for name, ring in _rings(self._table).items():
            kept = [x for x in self._chunks if x["ring"] == name and x["stop"] > ring.live.start]
            if not all(path.is_file() for path in chunk_files({"chunks": kept}, self._folder)):
                kept = []
            start = max([ring.live.start, *(x["stop"] for x in kept)])
            chunks += [*kept, *self._write(name, ring, start)]
        self._chunks = chunks
        return self._sampler.state_dict() | {
            "chunks": chunks,
            "oldest": self._table.held.start,
            "total": self._table.held.stop,
            "latest": self._collected.latest.numpy(),
            "latest_added": self._added.latest,
            "frames": [store.count for store in self._table.frame_stores],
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
        with self._table.editing():
            self._read(state)
        self._collected.latest.assign(state["latest"])
        self._added.latest[:] = state.get("latest_added", -1)
        self._sampler.load_state_dict(state)
        self._chunks = state["chunks"]

    def _read(self, state: Document) -> None:
        rings = _rings(self._table)
        for chunk, path in zip(state["chunks"], chunk_files(state, self._folder), strict=True):
            for name, values in archive.read(path, "replay").items():
                ring = rings[chunk["ring"]].arrays.get(name)
                if ring is None or (ring.shape[1:], ring.dtype) != (values.shape[1:], values.dtype):
                    raise FileError(f"'{path}' does not fit this environment's transitions.")
                at = chunk["start"] % len(ring)
                ring[at : at + len(values)] = values
        self._table.hold(range(state["oldest"], state["total"]))
        for store, count in zip(self._table.frame_stores, state["frames"], strict=True):
            store.count = count


def chunk_files(state: Document, folder: Path) -> list[Path]:
    """The chunks that a saved state needs."""
    return [folder / Path(chunk["file"]).name for chunk in state["chunks"]]
