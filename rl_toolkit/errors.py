"""The errors that the toolkit raises on purpose, its logger, and helpers to word messages."""

import difflib
import importlib
import logging
import math
import os
import traceback
from collections.abc import Iterable
from types import ModuleType
from typing import Any

logger = logging.getLogger("rl_toolkit")  # All notices and warnings go here.


class ToolkitError(Exception):
    """The base class of the toolkit's own errors."""

    def __str__(self) -> str:
        # KeyError, which some subclasses also derive from, would show the message in quotes.
        return Exception.__str__(self)


class InputError(ToolkitError, ValueError):
    """A setting, argument, environment or file cannot be used as given."""


class FileError(InputError):
    """A file is missing, damaged, foreign or from a newer release."""


class DeviceError(InputError):
    """A device is not available, or an operation mixed values from two devices."""


class EnvError(ToolkitError, ValueError):
    """An environment returned something that breaks Gymnasium's contract."""


class UnsupportedEnvError(EnvError, InputError):
    """An environment is of a kind that the toolkit cannot train on."""


class DivergenceError(ToolkitError, FloatingPointError):
    """A loss or gradient stopped being finite. The update was not applied."""


class AutodiffError(ToolkitError, RuntimeError):
    """A derivative cannot be taken as asked."""


class TraceError(ToolkitError, RuntimeError):
    """A function did something that cannot be compiled."""


class GradientNotFoundError(ToolkitError, KeyError):
    """A container has no gradient for a parameter."""


class GradientMismatchError(ToolkitError, TypeError):
    """A gradient's shape, dtype or device is not the expected one."""


def did_you_mean(given: str, names: Iterable[str]) -> str:
    """Return the end of a sentence: a full stop, or a suggestion of the nearest valid name."""
    nearest = difflib.get_close_matches(given[:100], list(names), n=1)
    return f"; did you mean `{nearest[0]}`?" if nearest else "."


def short_repr(value: object, limit: int = 80) -> str:
    """Return a value's repr on one line of at most `limit` characters."""
    text = " ".join(repr(value).split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def format_number(value: float) -> str:
    """Format with two decimals, or with three significant digits if very small or large."""
    return f"{value:,.2f}" if value == 0 or 0.1 <= abs(value) < 1e12 else f"{value:.3g}"


def finite_or_none(value: Any) -> Any:
    """Replace each infinite or NaN float in plain data with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite_or_none(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def pluralize(n: int, noun: str) -> str:
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"


def expect_instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(
            f"`{name}` must be an instance of {kind.__name__}, not {short_repr(value)}."
        )


def install_hint(extra: str) -> str:
    return f'In a checkout of rl-toolkit, run: pip install ".[{extra}]"'


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs `{module}` ({error}). {install_hint(extra)}") from error


def traced_value_error(escaped: bool = False) -> TraceError:
    """Return the error for a traced value that Python tried to read, naming the user's line."""
    package = os.path.dirname(__file__)
    frames = [
        frame
        for frame in traceback.extract_stack()
        if not frame.filename.startswith(package) and f"{os.sep}numpy{os.sep}" not in frame.filename
    ]
    place = f"{frames[-1].filename}, line {frames[-1].lineno}: `{frames[-1].line}`"
    if escaped:
        return TraceError(
            f"A value that was traced by `jit` is used after that call ({place}). Return it from "
            "the function, keep it in a Variable, or run with jit=False."
        )
    return TraceError(
        f"A traced value is not known while `jit` compiles, so Python cannot read it ({place}). "
        "Choose with `rl.where`, return the value and read it outside, or run with jit=False."
    )
