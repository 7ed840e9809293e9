"""The run folder: its lock, its checkpoints, and the files that people read."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from rl_toolkit.agents.serialization import AGENT_FILE
from rl_toolkit.errors import FileError, InputError, logger
from rl_toolkit.recipes.parsing import read_document
from rl_toolkit.recipes.recipe import Recipe
from rl_toolkit.replay.checkpoint import chunk_files
from rl_toolkit.storage import archive
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike, write_text

RECIPE_FILE, METRICS_FILE, LAST_FILE = "recipe.toml", "metrics.csv", "last.safetensors"
_UNFINISHED = (".partial-*", ".tmp" + "[0-9A-Za-z]" * 6)  # Ours, and those of safetensors.


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self._checkpoints = self.path / "checkpoints"
        self.replay = self._checkpoints / "replay"
        self._kept: list[Path] = []  # The files of the checkpoint last written or restored.
        self._seen: list[Path] = []
        self._lock = filelock.FileLock(self.path / ".lock", timeout=0, thread_local=False)

    def _listed(self) -> list[Path]:
        return sorted(self._checkpoints.glob("[0-9]" * 8 + ".safetensors"))

    def _chunks_of(self, state: Document) -> list[Path]:
        return chunk_files(state["replay"], self.replay) if "replay" in state else []

    def claim(self, resume: bool) -> None:
        """Refuse a folder whose contents a run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"'{self.path}' is a file. `out` names a folder.")
        results = [x for x in (AGENT_FILE, LAST_FILE, METRICS_FILE) if (self.path / x).exists()]
        # A run that was killed before its first checkpoint leaves only rows that it will repeat.
        just_begun = results == [METRICS_FILE] and self._checkpoints.is_dir()
        if results and not (self._listed() or just_begun):
            raise InputError(
                f"'{self.path}' holds {results[0]}, which a run would overwrite, but no checkpoint "
                "to resume. Choose another folder; --init-from can start from a saved agent."
            )
        is_run = self._listed() or just_begun or (self.path / RECIPE_FILE).exists()
        if is_run and not resume:
            raise InputError(
                f"'{self.path}' already holds a run. Continue it with --resume (in Python, "
                "resume=True), or choose another folder."
            )

    def begin(self) -> None:
        """Mark the folder as that of a run, before its first checkpoint."""
        self._checkpoints.mkdir(exist_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock. The system releases it with the process, even after a kill."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another process is writing the run in '{self.path}'.") from None
        except OSError as error:
            raise InputError(f"Cannot write a run to '{self.path}': {error.strerror}.") from error
        try:
            yield
        finally:
            self._lock.release()

    def check_unchanged(self) -> None:
        if not set(self._listed()) <= set(self._seen):
            raise InputError(
                f"Another trainer has written to '{self.path}'. Make a new one with resume=True."
            )

    def peek(self) -> Document | None:
        """Return the newest readable checkpoint, without checking its replay chunks."""
        for path in reversed(self._listed()):
            with suppress(FileError):
                return archive.read(path, "checkpoint")
        return None

    def latest(self) -> Document | None:
        """Return the newest checkpoint that is intact, together with all its replay chunks."""
        self._seen, failures = self._listed(), []
        for path in reversed(self._seen):
            try:
                state = archive.read(path, "checkpoint")
                chunks = self._chunks_of(state)
                for chunk in chunks:
                    archive.read(chunk, "replay")  # Damage must show before anything is restored.
            except archive.NewerFileError:
                raise
            except FileError as error:
                failures.append(str(error))
                continue
            if failures:
                message = "%s Falling back to the checkpoint before it, at step %d."
                logger.warning(message, failures[0], state["collector"]["count"])
            self._kept = [path, *chunks]
            return state
        if failures:
            raise FileError(
                f"No checkpoint of this run can be used. {' '.join(dict.fromkeys(failures))}"
            )
        return None

    def save(self, state: Document) -> None:
        """Write a checkpoint, then delete whatever neither it nor the previous one needs."""
        number = int(self._seen[-1].stem) + 1 if self._seen else 1
        path = self._checkpoints / f"{number:08}.safetensors"
        archive.write(path, "checkpoint", state)
        before, self._kept = self._kept, [path, *self._chunks_of(state)]
        needed = {*before, *self._kept}
        for old in (*self._listed(), *self.replay.glob("rows-*"), *self.replay.glob("frames*")):
            if old.is_file() and old not in needed:
                old.unlink(missing_ok=True)
        self._seen = self._listed()

    def remove_unfinished(self) -> None:
        """Delete the temporary files of a killed run. Only the holder of the lock may call this."""
        folders = self.path, self._checkpoints, self.replay, self.path / "tensorboard"
        for folder, pattern in itertools.product(folders, _UNFINISHED):
            for old in filter(Path.is_file, folder.glob(pattern)):
                old.unlink(missing_ok=True)


def new_folder(recipe: Recipe, parent: PathLike = "runs") -> Path:
    """Create and return a new run folder, so that runs that start together get different ones."""
    stem = re.sub(r"[^\w.-]+", "_", f"{recipe.env or 'offline'}-{recipe.algo}")[:100].lstrip(".-")
    for count in itertools.count(1):
        with suppress(FileExistsError):
            (path := Path(parent, f"{stem}-{count}")).mkdir(parents=True)
            return path
    raise AssertionError


SCORE_FILE = "score.json"


def read_score(folder: Path) -> Document | None:
    """Return the final score of a run, or None if it is unfinished or has since been extended."""
    try:
        score = dict(json.loads((folder / SCORE_FILE).read_bytes()))
        current = score["recipe"]["steps"] == read_document(folder / RECIPE_FILE)["steps"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return score if current else None


def score_in(score: Document) -> float:
    """Return the mean return, or the FQE estimate for a run that had no environment."""
    return float(score["estimate" if "estimate" in score else "mean_return"])


def write_score(folder: Path, score: Document) -> None:
    if score != read_score(folder):
        write_text(folder / SCORE_FILE, json.dumps(score, indent=1))
