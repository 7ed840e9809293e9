"""Reads a log again in the spaces and labels of an environment, or of an agent."""

from dataclasses import replace

import numpy as np

from rl_toolkit.data.columns import Column
from rl_toolkit.data.legend import Legend, numbered
from rl_toolkit.data.log import Log, frames_of
from rl_toolkit.envs.actions import actions_of
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array


def fitted_to(log: Log, spaces: Spaces, legend: Legend | None) -> Log:
    """Spaces that were worked out from the data may be narrower than the real ones."""
    if log.spaces == spaces and legend in (None, log.legend):
        return log
    try:
        states, action = log.parts(np.arange(len(log.episode_of_state))), log.action
        if legend and log.legend:
            states, action = _relabelled(log.legend, legend, states, action)
        elif log.spaces.observations.treedef != spaces.observations.treedef:
            raise InputError("Their observations have other parts.")
        leaves = zip(states, spaces.observations.leaves(), strict=True)
        states = [Column("obs", x).within(leaf) for x, (_, leaf) in leaves]
        action = Column("action", action).within(spaces.actions)
        _require_same_columns(log, spaces, legend)
    except InputError as error:
        raise InputError(f"The data has {log.spaces}, but {spaces} are needed. {error}") from None
    return replace(
        log, spaces=spaces, legend=legend, frames=frames_of(states, log.lengths), action=action
    )


def _relabelled(
    old: Legend, new: Legend, states: list[Array], action: Array
) -> tuple[list[Array], Array]:
    table, labels, numbers = {}, iter(states[0].T), iter(states[-1].T)
    for name, shape, names in old.headings:
        if names:
            table[name] = np.array(names, object)[next(labels)]
        else:
            cells = [next(numbers) for _ in np.ndindex(shape)]
            table[name] = np.column_stack(cells).reshape(-1, *shape)
    if old.actions:
        action = np.array(old.actions, object)[action]
    if new.actions:
        action = numbered(Column("action", action), new.actions)
    return new.space.split(new.observation(table)), action


def _require_same_columns(log: Log, spaces: Spaces, legend: Legend | None) -> None:
    ours, theirs = (actions_of(x.actions, None) for x in (log.spaces, spaces))
    relabelled = legend and log.legend and legend.actions != log.legend.actions
    if log.masks is not None and (
        relabelled or (ours.sizes, ours.starts) != (theirs.sizes, theirs.starts)
    ):
        raise InputError("Its masks are over other actions.")


def refuse_labels(legend: Legend | None) -> None:
    """For an environment, which numbers its actions in an order that nothing tells."""
    if legend and legend.actions:
        raise InputError(
            f"The actions are labels, {short_repr(legend.actions)}, and an environment takes numbers. "
            "Put its numbers in the table's column, or evaluate a function that turns the agent's "
            "answer into one."
        )
