"""Frozen dataclasses of settings, which parse values as people type them and explain refusals."""

from __future__ import annotations

import dataclasses
import importlib
import itertools
import math
import numbers
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, Self

from rl_toolkit.errors import InputError, did_you_mean, short_repr

Field = dataclasses.Field[Any]
MAX_COUNT = 10**12
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?(\d+(_\d+)*)?|\.\d+)(e[+-]?\d{1,3})?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+", re.ASCII)
_ZERO_GROUP = re.compile(r"\d,0\d", re.ASCII)
# By name, since they lie in higher layers, and may not have been imported.
_KINDS = (
    ("rl_toolkit.agents.config", "DQNConfig"),
    ("rl_toolkit.recipes.config", "TrainConfig"),
    ("rl_toolkit.recipes.config", "RunConfig"),
)
BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEAN_WORDS |= {"false": False, "no": False, "off": False, "0": False}


class DottedFloat(float):
    """A number that a file gave in the form 100.000, which is ambiguous as a count."""


class SettingsConflictError(InputError):
    """Some settings have no meaning together. Make one with `conflict`.

    A recipe words it again, in terms of what the user gave.
    """

    settings: Mapping[str, object]
    reason: str


def conflict(
    reason: str, describe: Callable[[str], str | None] | None = None, /, **settings: object
) -> InputError:
    """Return the error for `settings` that cannot be used together.

    `reason` must name no setting. `describe` may return other words for a setting, or "" to leave
    it out of the message.
    """
    subjects = []
    for name, value in settings.items():
        usual = f"`{name}` {value!r}" if isinstance(value, str) else f"`{name}`"
        words = describe(name) if describe else None
        subjects.append(usual if words is None else words)
    *others, last = dict.fromkeys(filter(None, subjects)) or ["This"]
    combined = f"{', '.join(others)} cannot be combined with {last}"
    problem = combined if others else f"{last} cannot be used here"
    error = SettingsConflictError(f"{problem[0].upper()}{problem[1:]}: {reason}")
    error.settings, error.reason = settings, reason
    return error


def read_float(text: str) -> float:
    return DottedFloat(text) if _THOUSANDS.fullmatch(text) else float(text)


def refuse_zero_group(what: str, text: str) -> None:
    """Refuse text such as 0,001 or 1,024, whose comma hardly separates two numbers."""
    if _ZERO_GROUP.search(text):
        raise _ambiguous(what, text)


def _ambiguous(what: str, text: str) -> InputError:
    return InputError(
        f"{what} is {short_repr(text)}, which is ambiguous. Write decimals with a point, as in "
        "0.99, and thousands as 100000, 100_000 or 1e5."
    )


def setting(
    default: object,
    help: str,
    low: float = -math.inf,
    high: float = MAX_COUNT,
    *,
    above: float | None = None,
) -> Any:
    """Return a dataclass field with a help line and a range.

    `above` is an exclusive lower bound.
    """
    return dataclasses.field(default=default, metadata={"help": help, "range": (low, high, above)})


class Settings:
    """Base of frozen dataclasses whose fields are made with `setting`."""

    def __init_subclass__(cls) -> None:
        """Append every setting, with its default and help line, to the docstring."""
        fields = {name: x for name, x in vars(cls).items() if isinstance(x, dataclasses.Field)}
        lines = (f"- `{name}` ({x.default!r}): {x.metadata['help']}." for name, x in fields.items())
        cls.__doc__ = "\n".join([cls.__doc__ or "", "", *lines])

    def __new__(cls, *unnamed: object, **given: object) -> Self:
        if unnamed:
            raise TypeError(f"{cls.__name__} takes its settings by name.")
        _refuse_misplaced([name for name in given if name not in fields_of(cls)], cls)
        refuse_unknown(given, fields_of(cls))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, field in fields_of(type(self)).items():
            object.__setattr__(self, name, parse_setting(field, getattr(self, name)))


def fields_of(kind: Any) -> dict[str, Field]:
    return {field.name: field for field in dataclasses.fields(kind)}


def changed_settings(old: Settings, new: Settings) -> list[str]:
    """Return the names of the settings whose values differ."""
    return [name for name, value in vars(new).items() if value != getattr(old, name)]


def _refuse_misplaced(names: Iterable[str], kind: type) -> None:
    for name, (module, other) in itertools.product(names, _KINDS):
        if name in fields_of(getattr(importlib.import_module(module), other)):
            owner = "a Recipe, or of `rl.run`" if other == "RunConfig" else other
            raise InputError(f"`{name}` is a setting of {owner}, not of {kind.__name__}.")


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"`{name[:80]}` is not a setting{did_you_mean(name, known)}")


def normalize_name(name: object) -> str:
    """Convert `Batch-Size`, `batch size` or `batchSize` to `batch_size`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name).strip())
    return re.sub(r"[-\s]", "_", spaced.lower())


def parse_setting(field: Field, value: object) -> Any:
    kind: Any = field.type
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        if value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null")):
            return None
        kind = typing.get_args(kind)[0]
    name, limits = field.name, field.metadata["range"]
    text = value.strip() if isinstance(value, str) else None
    if kind is int or kind is float:
        return parse_number(name, value, kind, *limits)
    if kind is bool:
        return parse_bool(name, value)
    if typing.get_origin(kind) is typing.Literal:
        choices, choice = typing.get_args(kind), (text or "").lower().replace("-", "_")
        if choice not in choices:
            listed = ", ".join(choices)
            raise InputError(
                f"`{name}` is one of {listed}, not "
                f"{short_repr(value)}{did_you_mean(choice, choices)}"
            )
        return choice
    if kind == tuple[str, ...]:
        return _parse_names(name, value)
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if text is not None:
            refuse_zero_group(f"`{name}`", text)
            items = text.strip("[]()").replace(",", " ").split()
        if len(items) > 32:
            raise InputError(f"`{name}` takes at most 32 numbers, not {len(items)}.")
        return tuple(parse_number(name, item, int, *limits) for item in items)
    if not text or len(text) > 1000:
        raise InputError(
            f"`{name}` must be text of 1 to 1,000 characters, not {short_repr(value)}."
        )
    return text


def _parse_names(name: str, value: object) -> tuple[str, ...]:
    """Parse a list, or comma-separated text, of names. Case and inner spaces are kept."""
    if isinstance(value, str):
        items = value.strip().removeprefix("[").removesuffix("]").split(",")
        value = [x for item in items if (x := item.strip().strip("'\""))]
        value = [] if value in (["none"], ["null"]) else value
    listed = [] if value is None else value
    if not isinstance(listed, list | tuple) or len(listed) > 32 or not all(map(_is_name, listed)):
        raise InputError(
            f"`{name}` takes up to 32 names of up to 100 characters each, not {short_repr(value)}."
        )
    return tuple(dict.fromkeys(x.strip() for x in listed))


def _is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value.strip()) <= 100


def parse_bool(name: str, value: object) -> bool:
    if (found := BOOLEAN_WORDS.get(str(value).strip().lower())) is None:
        raise InputError(f"`{name}` must be true or false, not {short_repr(value)}.")
    return found


def parse_number(
    name: str,
    value: object,
    kind: type,
    low: float = -math.inf,
    high: float = MAX_COUNT,
    above: float | None = None,
) -> Any:
    """Return `value` as an int or float within a range. `1e5` and `100_000` are accepted."""
    found: Any = value
    if kind is int and isinstance(value, DottedFloat):
        raise _ambiguous(f"`{name}`", f"{value:.3f}")
    if isinstance(value, str):
        text = value.strip().lower().replace("\N{MINUS SIGN}", "-")
        grouped = re.fullmatch(r"[+-]?\d+([,' ]\d+)+(\.\d+)?", text[:100])
        if grouped or (kind is int and _THOUSANDS.fullmatch(text[:100])):
            raise _ambiguous(f"`{name}`", value)
        found = Decimal(text) if len(text) <= 100 and _NUMBER.fullmatch(text) else None
    numeric: bool = isinstance(found, numbers.Real | Decimal) and not isinstance(found, bool)
    if not numeric or found != found:
        raise InputError(f"`{name}` must be a number, not {short_repr(value)}.")
    low = max(low, -MAX_COUNT)
    if not low <= found <= high or (above is not None and found <= above):
        least = f"at least {low:,}" if above is None else f"above {above:,}"
        raise InputError(f"`{name}` must be {least} and at most {high:,}, not {short_repr(value)}.")
    if kind is int and found != int(found):
        raise InputError(f"`{name}` must be a whole number, not {short_repr(value)}.")
    return kind(found)


def as_seed(value: object) -> int:
    return int(parse_number("seed", value, int, 0, 2**63 - 1))


MAX_DEPTH = 16


MAX_VALUES = 20_000


TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {short_repr(key)} is repeated")
        found[key] = value
    return found


def check_plain(data: object) -> None:
    """Refuse data that is not plain, or too deep or large once YAML's aliases are expanded."""
    pending, count = [(data, 0)], 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise ValueError(
                TOO_DEEP if depth > MAX_DEPTH else f"it has more than {MAX_VALUES:,} values"
            )
        if isinstance(value, dict | list | tuple):
            pending += [
                (x, depth + 1) for x in (value.values() if isinstance(value, dict) else value)
            ]
        elif not (value is None or isinstance(value, str | int | float)):
            raise ValueError(f"{short_repr(value)} is not text, a number, a list or a table")
