"""The limits on data that is read from a file or typed in."""

from rl_toolkit.errors import short_repr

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
    """Counts values as they are expanded, so YAML's aliases cannot multiply a small file."""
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
