"""Converts between the user's classes and functions, and their names of the form module:name."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rl_toolkit.errors import InputError, did_you_mean, short_repr


def import_module_of(name: str) -> ModuleType:
    """Import the module of a name of the form `module:attribute`."""
    module, _, attribute = name.partition(":")
    if not module or not attribute or module.startswith(".") or ":" in attribute:
        raise InputError(f"{short_repr(name)} must have the form module:name.")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        hint = " Name a module without its folder and `.py`." if module.endswith(".py") else ""
        raise InputError(f"Cannot import {short_repr(name)}: {error}.{hint}") from error


def import_object(name: str) -> Callable[..., Any]:
    """Return the object that a name of the form `module:attribute` refers to."""
    module, attribute = import_module_of(name), name.partition(":")[2]
    if not hasattr(module, attribute):
        raise InputError(
            f"Module {module.__name__} has no `{attribute}`{did_you_mean(attribute, dir(module))}"
        )
    named: Callable[..., Any] = getattr(module, attribute)
    return named


def import_function(setting: str, name: str) -> Callable[..., Any]:
    """Return the function that is the value of a setting."""
    if not callable(function := import_object(name)):
        raise InputError(f"`{setting}` must name a function, but {name} is {short_repr(function)}.")
    return function


def refers_to(name: str | None, value: object) -> bool:
    """Return whether `name` refers to this very object, without importing anything."""
    module, _, attribute = (name or "").partition(":")
    return value is not None and getattr(sys.modules.get(module), attribute, None) is value


def name_of(value: object) -> str | None:
    """Return the name by which another process can import `value`, or None if it has none."""
    module = getattr(value, "__module__", "")
    name = f"{module}:{getattr(value, '__qualname__', '')}"
    return name if module != "__main__" and refers_to(name, value) else None
