"""Reads TOML, YAML and JSON as people save them, into plain data of bounded size."""

import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rl_toolkit.errors import InputError, brief
from rl_toolkit.settings import read_float, refuse_zero_group
from rl_toolkit.storage.archive import Document

MAX_BYTES = 256_000
MAX_DEPTH = 16
MAX_VALUES = 20_000
_TOML_TEXT = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*""")
_LONG_KEY = re.compile(rf"(\.[ \t]*+[\w-]++[ \t]*+){{{MAX_DEPTH}}}")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def _decode(raw: bytes) -> str:
    from bs4 import UnicodeDammit  # Only a run that reads a file waits for this import.

    encodings = [json.detect_encoding(raw), "cp1252"]
    return UnicodeDammit(raw, user_encodings=encodings).unicode_markup or ""


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {brief(key)} is repeated")
        found[key] = value
    return found


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys and deep nesting, and reads numbers as YAML 1.2 does."""

    _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        mark = node.start_mark
        if isinstance(node, yaml.ScalarNode) and not node.style and mark.buffer:
            before = re.search(r"[\d.]*\d,$", mark.buffer[max(0, mark.pointer - 20) : mark.pointer])
            if before:
                refuse_zero_group(f"The number on line {mark.line + 1}", before[0] + node.value)
        return node

    def flatten_mapping(self, node: Any) -> None:
        if not hasattr(node, "checked"):
            node.checked = _unique([(str(key.value), None) for key, _ in node.value])
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values")

    def integer(self, node: yaml.ScalarNode) -> object:
        # YAML 1.1 would read 010 as octal 8, and 1:30 as 90.
        return int(node.value) if re.fullmatch(r"[+-]?\d[\d_]*", node.value) else node.value

    def real(self, node: yaml.ScalarNode) -> float:
        with suppress(ValueError):
            return read_float(node.value)
        return self.construct_yaml_float(node)

    def listed(self, node: yaml.SequenceNode) -> list[object]:
        return self.construct_sequence(node, deep=True)

    def ordered(self, node: yaml.SequenceNode) -> dict[str, object]:
        """An OrderedDict, as in the config.yml that RL Zoo writes. Nothing is called."""
        try:
            (pairs,) = self.construct_sequence(node, deep=True)
            return _unique([(str(key), value) for key, value in pairs])
        except TypeError:
            raise ValueError("an OrderedDict must list pairs") from None


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.real)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.listed)
_Loader.add_constructor(
    "tag:yaml.org,2002:python/object/apply:collections.OrderedDict", _Loader.ordered
)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+$"),
    list("+-.0123456789"),
)


def check_plain(data: object) -> None:
    """Counts values as they are expanded, so YAML's aliases cannot multiply a small file."""
    pending, count = [(data, 0)], 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise ValueError(
                _TOO_DEEP if depth > MAX_DEPTH else f"it has more than {MAX_VALUES:,} values"
            )
        if isinstance(value, dict | list | tuple):
            pending += [
                (x, depth + 1) for x in (value.values() if isinstance(value, dict) else value)
            ]
        elif not (value is None or isinstance(value, str | int | float)):
            raise ValueError(f"{brief(value)} is not text, a number, a list or a table")


def parse(text: str, form: str = ".yaml") -> Any:
    """Raises ValueError, with the line where the parser gives one."""
    try:
        if form == ".toml":
            # tomllib takes quadratic time over a long dotted key.
            if _LONG_KEY.search(_TOML_TEXT.sub("x", text)):
                raise ValueError(_TOO_DEEP)
            data = tomllib.loads(text, parse_float=read_float)
        elif form == ".json":
            data = json.loads(text, object_pairs_hook=_unique, parse_float=read_float)
        else:
            data = yaml.load(text, _Loader)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (tomllib.TOMLDecodeError, json.JSONDecodeError, yaml.YAMLError) as error:
        message = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        lines = text.splitlines() or [""]
        at = re.findall(r"line (\d+)", message)
        line = lines[min(int(at[-1]) if at else len(lines), len(lines)) - 1].strip()
        has_comma = re.search(r"[=:]\s*\d+,\d|\d,0\d", line)
        hint = " Write decimals with a point, and no thousands separator." if has_comma else ""
        raise ValueError(f"{message[:300]}: {brief(line)}.{hint}".rstrip(".")) from None
    check_plain(data)
    return data


def read(path: Path) -> Document:
    form = path.suffix.lower()
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if form not in (".toml", ".yaml", ".yml", ".json"):
            raise ValueError("its name must end in .toml, .yaml, .yml or .json")
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        data = parse(re.sub(r"\r\n?", "\n", _decode(raw)).replace("\N{NO-BREAK SPACE}", " "), form)
        if not isinstance(data, dict) or not data:
            raise ValueError("it must hold settings, as names with values")
    except OSError as error:
        raise InputError(f"Cannot read '{path}': {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"Cannot read '{path}': {str(error).rstrip('.')}.") from error
    return data
