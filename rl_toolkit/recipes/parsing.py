"""Reads TOML, YAML and JSON as people save them, into plain data of bounded size."""

from __future__ import annotations

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.settings import MAX_DEPTH, TOO_DEEP, check_plain, read_float, unique
from rl_toolkit.storage.archive import Document

MAX_BYTES = 256_000
_TOML_TEXT = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*""")
_LONG_KEY = re.compile(rf"(\.[ \t]*+[\w-]++[ \t]*+){{{MAX_DEPTH}}}")


def _decode(raw: bytes) -> str:
    from bs4 import UnicodeDammit  # Only a run that reads a file waits for this import.

    # It tries these in order. A detector that goes by statistics would misread short files.
    encodings = [json.detect_encoding(raw), "cp1252"]
    return UnicodeDammit(raw, user_encodings=encodings).unicode_markup or ""


def parse_document(text: str, form: str = ".yaml") -> Any:
    """Parse text into plain data, or raise a ValueError that quotes the faulty line."""
    try:
        if form == ".toml":
            # tomllib takes quadratic time over a long dotted key.
            if _LONG_KEY.search(_TOML_TEXT.sub("x", text)):
                raise ValueError(TOO_DEEP)
            data: object = tomllib.loads(text, parse_float=read_float)
        elif form == ".json":
            data = json.loads(text, object_pairs_hook=unique, parse_float=read_float)
        else:
            from rl_toolkit.recipes import yaml_loader  # PyYAML takes a megabyte, and 15 ms.

            data = yaml_loader.load_yaml(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except (tomllib.TOMLDecodeError, json.JSONDecodeError, SyntaxError) as error:
        message = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        lines = text.splitlines() or [""]
        at = re.findall(r"line (\d+)", message)
        line = lines[min(int(at[-1]) if at else len(lines), len(lines)) - 1].strip()
        has_comma = re.search(r"[=:]\s*\d+,\d|\d,0\d", line)
        hint = " Write decimals with a point, and no thousands separator." if has_comma else ""
        raise ValueError(f"{message[:300]}: {short_repr(line)}.{hint}".rstrip(".")) from None
    check_plain(data)
    return data


def read_document(path: Path) -> Document:
    form = path.suffix.lower()
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if form not in (".toml", ".yaml", ".yml", ".json"):
            raise ValueError("its name must end in .toml, .yaml, .yml or .json")
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        text = re.sub(r"\r\n?", "\n", _decode(raw)).replace("\N{NO-BREAK SPACE}", " ")
        data = parse_document(text, form)
        if not isinstance(data, dict) or not data:
            raise ValueError("it must hold settings, as names with values")
    except OSError as error:
        raise InputError(f"Cannot read '{path}': {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"Cannot read '{path}': {str(error).rstrip('.')}.") from error
    return data
