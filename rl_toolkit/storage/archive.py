"""A JSON document with arrays in it, as one checksummed safetensors file. See docs/files.md."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from rl_toolkit.errors import FileError, short_repr
from rl_toolkit.storage.atomic import PathLike, atomic_path

Document = dict[str, Any]  # A dict of JSON values and arrays, nested to any depth.

VERSION = 1
_KEY = "rl_toolkit"


class NewerFileError(FileError):
    """A file is from a newer release. It is not damaged, so no older checkpoint replaces it."""


def _checksum(header: Document, arrays: Document) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8))
    return digest.hexdigest()


def _extract(value: object, path: str, arrays: Document) -> object:
    if isinstance(value, np.ndarray):
        arrays[path] = np.asarray(value, order="C")  # safetensors ignores strides.
        return {"$array": path}
    prefix = f"{path}/" if path else ""
    if isinstance(value, dict):
        return {key: _extract(item, prefix + key, arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_extract(item, f"{prefix}{i}", arrays) for i, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _insert(value: object, arrays: Document) -> Any:
    if isinstance(value, dict):
        if "$array" in value:
            return arrays[value["$array"]]
        return {key: _insert(item, arrays) for key, item in value.items()}
    return [_insert(item, arrays) for item in value] if isinstance(value, list) else value


def digest(document: Document) -> str:
    """Return a SHA-256 digest of a document's contents."""
    arrays: Document = {}
    return _checksum({"document": _extract(document, "", arrays)}, arrays)


def write(path: PathLike, kind: str, document: Document) -> None:
    arrays: Document = {}
    header = {"kind": kind, "version": VERSION, "document": _extract(document, "", arrays)}
    text = json.dumps(header | {"checksum": _checksum(header, arrays)})
    with atomic_path(path) as partial:
        try:
            save_file(arrays, partial, {_KEY: text})
        except SafetensorError as error:
            raise OSError(f"Cannot write '{path}': {error}") from error


def is_safetensors(path: PathLike) -> bool:
    try:
        with safe_open(path, "numpy"):
            return True
    except SafetensorError:
        return False


def read(path: PathLike, kind: str) -> Document:
    """Return the document in a file. safetensors checks every size before it allocates memory."""
    if not Path(path).is_file():
        raise FileError(f"There is no file '{path}'.")
    try:
        with safe_open(path, "numpy") as file:
            if (text := (file.metadata() or {}).get(_KEY)) is None:
                raise FileError(f"'{path}' is a safetensors file, but rl-toolkit did not write it.")
            header = json.loads(text)
            if header["version"] > VERSION:
                raise NewerFileError(
                    f"'{path}' has format version {short_repr(header['version'])}, which is newer "
                    f"than this release reads ({VERSION}). Upgrade rl-toolkit."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header.pop("checksum") != _checksum(header, arrays):
            raise FileError(f"'{path}' is damaged: its checksum does not match its contents.")
        if header["kind"] != kind:
            raise FileError(
                f"'{path}' is an rl-toolkit {header['kind']} file, not the {kind} file that is "
                "needed."
            )
        return dict(_insert(header["document"], arrays))
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {error}") from error
    except (
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        with open(path, "rb") as raw:
            zipped = raw.read(2) == b"PK"
        hint = " It is a zip: `rl-toolkit import` converts SB3 models." if zipped else ""
        raise FileError(
            f"'{path}' is truncated, damaged or not an rl-toolkit file ({error}).{hint}"
        ) from error
