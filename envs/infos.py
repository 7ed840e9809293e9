"""Reads numbers from the `info` dicts of episodes."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

from rl_toolkit.envs.stepping import as_float
from rl_toolkit.envs.types import Info
from rl_toolkit.errors import did_you_mean

# This key is always logged. Once it has appeared, an episode without it counts as a failure.
SUCCESS = "is_success"
_MAX_DEPTH = 3


def number_in(info: Info, key: str) -> float | None:
    """Return the finite number at `key`, where `a.b` means `info["a"]["b"]`, or else None."""
    if key not in info:
        outer, _, rest = key.partition(".")
        return number_in(info[outer], rest) if isinstance(info.get(outer), dict) else None
    found = as_float(info[key])
    return found if found is not None and math.isfinite(found) else None


def numeric_keys(info: Info, depth: int = _MAX_DEPTH) -> Iterator[str]:
    for key, value in info.items():
        if isinstance(key, str) and isinstance(value, dict) and depth:
            yield from (f"{key}.{inner}" for inner in numeric_keys(value, depth - 1))
        elif isinstance(key, str) and as_float(value) is not None:
            yield key


def means(infos: Sequence[Info], keys: Iterable[str]) -> dict[str, float]:
    """Return each key's mean over the episodes that gave a number for it."""
    found = {}
    for key in keys:
        if values := [x for info in infos if (x := number_in(info, key)) is not None]:
            found[key] = sum(values) / len(infos) if key == SUCCESS else statistics.fmean(values)
    return found


def missing_key_message(key: str, info: Info) -> str:
    """Return a message that says that no episode had `key`, and lists the keys of `info`."""
    keys = list(numeric_keys(info))
    has = f"It has numbers for {', '.join(keys[:20])}" if keys else "It has no numbers at all"
    return f"No episode's last `info` has a number for `{key}`. {has}{did_you_mean(key, keys)}"
