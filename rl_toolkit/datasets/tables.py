"""Reads a dataset from a table with named columns, whose episodes may be interleaved."""

import codecs
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from rl_toolkit.datasets.columns import Column, same_length
from rl_toolkit.datasets.episodes import EpisodeData, frames_of
from rl_toolkit.datasets.files import file_columns
from rl_toolkit.datasets.findings import Findings, listing
from rl_toolkit.datasets.in_memory import Name, frame_column, require_named_columns
from rl_toolkit.datasets.summary import table_summary
from rl_toolkit.datasets.table_columns import (
    column_spec,
    episode_numbers,
    id_numbers,
    read_actions,
    schema_for,
)
from rl_toolkit.datasets.times import sort_keys, time_order
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, format_number, pluralize, short_repr
from rl_toolkit.program.ir import Array

Names = Name | Iterable[Name] | None  # The name of one column, or of several.
Roles = Mapping[str, list[Column]]


def from_table(
    table: Raw, roles: Mapping[str, Names], decimal: str | None, encoding: str | None
) -> EpisodeData:
    """Read a table. `roles` maps the arguments of `Dataset.from_table` to their column names."""
    names, findings = _checked_names(roles), Findings()
    found, labelled = _find(table, names, decimal, encoding, findings), names["labels"]
    rows = same_length([x for columns in found.values() for x in columns])

    attempt = findings.attempt
    specs = [attempt(column_spec, x, labelled, findings) for x in found["obs"]]
    for x in found["mask"]:
        attempt(x.booleans)
    for x in found["action"] if len(names["action"]) > 1 else ():
        attempt(x.numbers)
    if all(len(found[x]) == len(names[x]) for x in ("action", "mask")):
        actions = attempt(read_actions, found["action"], found["mask"], labelled, findings)
    rewards = [attempt(lambda x: x.single().numbers().astype(float), x) for x in found["reward"]]
    ids = [attempt(id_numbers, x, findings) for x in found["episode"]]
    times = [attempt(sort_keys, x) for x in found["time"]]
    flags = [attempt(_any_of, found[x], rows) for x in ("terminated", "truncated")]
    findings.raise_problems()

    schema, episode = schema_for(found["obs"], specs, actions), episode_numbers(ids, rows)
    order = time_order(episode, found["time"], times, findings)
    reward, terminal, truncated = (x[order] for x in (*rewards, *flags))
    last_of_id = np.diff(episode[order], append=-1) != 0
    last = terminal | truncated | last_of_id
    _notice_rows_after_ends(found, order, terminal | truncated, last_of_id, findings)
    terminal = last & ~truncated if roles["terminated"] is True else terminal
    ends = np.flatnonzero(last)
    lengths = np.diff(ends, prepend=-1) - ~terminal[ends]
    kept = lengths > 0
    _notice_single_rows(found["reward"][0], order[ends], kept, findings)
    if roles["terminated"] is None:
        _notice_final_rewards(reward, last, findings)

    # A row that terminates stands for the state after it too, whose value is never used.
    visits, is_step = terminal + 1, terminal | ~last
    visits[ends[~kept]] = 0
    visited = np.repeat(order, visits)
    return EpisodeData(
        spaces=Spaces(schema.space, actions.space),
        table_schema=schema,
        frames=frames_of([x[visited] for x in schema.encoded(found["obs"])], lengths[kept]),
        masks=None if actions.legal is None else actions.legal[visited],
        action=actions.taken[order[is_step]],
        reward=reward[is_step],
        lengths=lengths[kept],
        terminated=terminal[ends][kept],
        unfollowed=np.where(terminal[ends], 0.0, reward[ends])[kept],
        final_action=actions.taken[order[ends[kept]]],
        notices=tuple(dict.fromkeys(findings.notices)),
        summary=table_summary(found, schema, actions),
    )


def _checked_names(roles: Mapping[str, Names]) -> dict[str, list[Name]]:
    names = {role: _listed(x) for role, x in roles.items()}
    for role in "obs", "action", "reward":
        if not names[role] or (role == "reward" and len(names[role]) > 1):
            raise InputError(f"`{role}` must name a column, not {short_repr(roles[role])}.")
    if others := [x for x in names["labels"] if x not in names["obs"] + names["action"]]:
        raise InputError(f"`labels` names {listing(others)}, which `obs` and `action` do not.")
    return names


def _listed(names: Names) -> list[Name]:
    if names is None or isinstance(names, bool):
        return []
    return [names] if isinstance(names, str | int) else list(names)


def _find(
    table: Raw,
    names: Mapping[str, list[Name]],
    decimal: str | None,
    encoding: str | None,
    findings: Findings,
) -> Roles:
    """Return the columns of each role. Those that cannot be found are left out, as problems."""
    if decimal not in (None, ".", ","):
        raise InputError(f"`decimal` must be '.' or ',', not {short_repr(decimal)}.")
    try:
        codecs.lookup(encoding or "utf-8")
    except (LookupError, TypeError):
        raise InputError(f"`encoding` {short_repr(encoding)} is unknown. Try cp1252.") from None
    every = list(dict.fromkeys(x for each in names.values() for x in each))
    if isinstance(table, str | os.PathLike):
        columns = file_columns(Path(table), every, decimal, encoding, findings)
    else:
        require_named_columns(table)
        columns = [findings.attempt(frame_column, table, x, decimal) for x in every]
    by_name = {name: x for name, x in zip(every, columns, strict=True) if x is not None}
    if not any(by_name.values()):
        findings.raise_problems()
    return {role: [by_name[x] for x in each if x in by_name] for role, each in names.items()}


def _any_of(columns: list[Column], rows: int) -> Array:
    return np.asarray(np.any([np.zeros(rows, bool), *(x.single().booleans() for x in columns)], 0))


def _notice_rows_after_ends(
    found: Roles, order: Array, flagged: Array, last_of_id: Array, findings: Findings
) -> None:
    """Look for ends that are not where they would be if the rows were in time order."""
    early = flagged & ~last_of_id
    if flagged.all() or not early.any():
        return
    if found["episode"] or (flagged[0] and not flagged[-1] and not found["time"]):
        place = found["reward"][0].place(order[early.argmax() + 1])
        advice = "Check that `episode` tells the episodes apart."
        advice += "" if found["time"] else " If the rows are not in time order, give `time`."
        findings.notices.append(
            f"Rows come after the end of their episode, first at {place}, and are read as the "
            f"start of a new one. {advice}"
        )


def _notice_single_rows(column: Column, last_rows: Array, kept: Array, findings: Findings) -> None:
    if not kept.any():
        raise InputError(
            "No row has a next one in its episode, so there are no steps to learn from. Check "
            "`episode`. If an episode is over after its last row, pass terminated=True."
        )
    if not kept.all():
        findings.notices.append(
            f"An episode of one row that did not terminate has no step. That leaves out "
            f"{pluralize((~kept).sum(), 'row')}, first {column.place(last_rows[~kept].min())}."
        )


def _notice_final_rewards(reward: Array, last: Array, findings: Findings) -> None:
    """Look for large rewards in last rows, such as a game's outcome, that would be dropped."""
    final, usual = np.abs(reward[last]), np.abs(reward[~last])
    if final.mean() > usual.mean() + 3 * usual.std():
        findings.notices.append(
            f"Episodes' last rows have rewards of about {format_number(final.mean())} in size, and "
            f"other rows {format_number(usual.mean())}. Nothing follows a last row, so it is not "
            "learned from. If episodes are over there, pass terminated=True or the name of a "
            "column."
        )
