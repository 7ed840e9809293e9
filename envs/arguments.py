"""Gives typed-in arguments the types that an environment or wrapper declares."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress

from rl_toolkit.settings import parse_bool, parse_number
from rl_toolkit.storage.archive import Document


def _declared(parameter: inspect.Parameter) -> type | None:
    words = set(re.findall(r"\w+", str(parameter.annotation)))
    if "str" in words:
        return None
    kinds = [kind for kind in (float, int, bool) if kind.__name__ in words]
    default = type(parameter.default)
    return next(iter(kinds), default if default in (float, int, bool) else None)


def as_declared(kwargs: Mapping[str, object], *creators: object) -> Document:
    """Only a signature can say whether "5" means a number. Where none does, it stays text."""
    typed: Document = dict(kwargs)
    parameters: dict[str, inspect.Parameter] = {}
    for creator in filter(callable, creators):
        with suppress(TypeError, ValueError):
            parameters.update(inspect.signature(creator).parameters)
    for name, value in kwargs.items():
        kind = _declared(parameters[name]) if name in parameters else None
        if kind is bool and isinstance(value, str):
            typed[name] = parse_bool(name, value)
        elif kind and isinstance(value, str) and re.search(r"\d", value):
            typed[name] = parse_number(name, value, float)
        if kind is int and isinstance(typed[name], float) and typed[name].is_integer():
            typed[name] = int(typed[name])
    return typed
