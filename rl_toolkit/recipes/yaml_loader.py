"""Reads YAML as people type it."""

import re
from contextlib import suppress
from typing import Any

import yaml

from rl_toolkit.settings import (
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    read_float,
    refuse_zero_group,
    unique,
)


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys and deep nesting, and reads numbers as YAML 1.2 does."""

    _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        mark = node.start_mark
        if isinstance(node, yaml.ScalarNode) and not node.style and mark.buffer and mark.pointer:
            before = re.search(r"[\d.]*\d,$", mark.buffer[max(0, mark.pointer - 20) : mark.pointer])
            if before:
                refuse_zero_group(f"The number on line {mark.line + 1}", before[0] + node.value)
        return node

    def flatten_mapping(self, node: Any) -> None:
        if not hasattr(node, "checked"):
            node.checked = unique([(str(key.value), None) for key, _ in node.value])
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
        """Read an OrderedDict, as in the config.yml that RL Zoo writes, without running code."""
        try:
            (pairs,) = self.construct_sequence(node, deep=True)
            return unique([(str(key), value) for key, value in pairs])
        except TypeError:
            raise ValueError("an OrderedDict must list pairs") from None


_TAG, _SCIENTIFIC = "tag:yaml.org,2002:", re.compile(r"[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+$")
_Loader.add_constructor(f"{_TAG}int", _Loader.integer)
_Loader.add_constructor(f"{_TAG}float", _Loader.real)
_Loader.add_constructor(f"{_TAG}python/tuple", _Loader.listed)
_Loader.add_constructor(f"{_TAG}python/object/apply:collections.OrderedDict", _Loader.ordered)
_Loader.add_implicit_resolver(f"{_TAG}float", _SCIENTIFIC, list("+-.0123456789"))


def load_yaml(text: str) -> object:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise SyntaxError(str(error)) from None
