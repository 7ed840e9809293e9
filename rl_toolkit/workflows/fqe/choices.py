"""Asks an agent or a function which action it would take in each state of a dataset."""

from collections.abc import Callable, Iterator

import numpy as np

from rl_toolkit.agents.action_selection import select_actions
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseAgent, codec_of
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.datasets.cells import plain
from rl_toolkit.datasets.columns import Column
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.labels import find_labels
from rl_toolkit.datasets.validation import masks_for
from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.codecs.base import encoded_actions
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.replaying import along_episodes, require_masks_in, rnn_state_after

Rule = Callable[[Raw, Array | None], Raw]


def agent_choices(agent: Agent, episodes: EpisodeData) -> Raw:
    """Return the agent's greedy action in each state, in the structure of the action space."""
    require_masks_in(episodes, agent)
    actions = codec_of(agent)
    legal = masks_for(actions, episodes.masks)

    def choose(states: Array, rnn_state: Raw, taken: Array) -> tuple[Tensor, Tensor | None]:
        mask = None if legal is None else legal[states]
        return call(_choose, agent, episodes.parts(states), mask, rnn_state, taken)  # type: ignore[no-any-return]

    return actions[along_episodes(choose, agent, episodes)]


def _choose(
    agent: BaseAgent, obs: list[Tensor], mask: Tensor | None, rnn_state: Raw, taken: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the greedy action, and the recurrent state after the action that the data took."""
    greedy = select_actions(agent, obs, mask, rnn_state).action
    if rnn_state is None:
        return greedy, None
    return greedy, rnn_state_after(agent, obs, mask, rnn_state, taken)


def rule_choices(rule: Rule, episodes: EpisodeData, table: dict[str | int, Array] | None) -> Raw:
    """Return a function's action in each state. A label that the data lacks becomes -1.

    With a `table`, the function is given its rows in place of the observations.
    """
    space, masks = episodes.spaces.actions, episodes.masks
    needed = np.ones(len(episodes.episode_of_state), bool)
    needed[(episodes.before[episodes.last_steps] + 1)[episodes.terminated]] = False
    states = np.flatnonzero(needed)
    observations = _observations(episodes, states) if table is None else _rows(table, states)
    answers = [
        rule(obs, None if masks is None else masks[state].copy())
        for state, obs in zip(states, observations, strict=True)
    ]
    labels = episodes.table_schema.actions if episodes.table_schema else ()
    parts = [_label_indices(answers, labels)] if labels else _as_arrays(answers, episodes)
    _require_legal(space.join(parts), episodes, states)
    return space.join(x[np.cumsum(needed) - 1] for x in parts)


def _observations(episodes: EpisodeData, states: Array) -> Iterator[Raw]:
    for batch in np.array_split(states, -(-len(states) // 256)):
        parts = episodes.parts(batch)
        yield from map(episodes.spaces.observations.join, zip(*parts, strict=True))


def _rows(table: dict[str | int, Array], states: Array) -> Iterator[Raw]:
    columns = [x[states].tolist() if x.ndim == 1 else x[states] for x in table.values()]
    return (dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True))


def _label_indices(answers: list[Raw], labels: tuple[object, ...]) -> Array:
    if (odd := [x for x in answers if np.ndim(x) or plain(x) is None])[:1]:
        raise InputError(
            f"The policy must return one of the table's actions, {short_repr(labels)}, not "
            f"{short_repr(odd[0])}."
        )
    indices = find_labels(Column("the policy's answers", np.array(answers, object)), labels)  # type: ignore[arg-type]
    if (indices < 0).all():
        raise InputError(
            f"The policy returns {short_repr(answers[0])}, but it must answer in the table's own "
            f"actions, {short_repr(labels)}."
        )
    return indices


def _as_arrays(answers: list[Raw], episodes: EpisodeData) -> list[Array]:
    space = episodes.spaces.actions
    try:
        columns = zip(*(space.split(x, "an action") for x in answers), strict=True)
        pairs = zip(columns, space.parts, strict=True)
        parts = [np.array(x, float).reshape(len(answers), *leaf.shape) for x, leaf in pairs]
    except (TypeError, ValueError):
        parts = []
    if not parts or not all(np.isfinite(x).all() for x in parts):
        raise InputError(
            f"The policy must always return an action in {space}. Its first answer is "
            f"{short_repr(answers[0])}."
        )
    return parts


def _require_legal(chosen: Raw, episodes: EpisodeData, states: Array) -> None:
    space = episodes.spaces.actions
    if episodes.masks is None or any(x.kind == "box" for x in space.parts):
        return
    masks, pairs = episodes.masks[states], zip(space.split(chosen), space.parts, strict=True)
    fine = all(leaf.holds(x).all() for x, leaf in pairs)
    if fine:
        index = encoded_actions(action_codec(space, None), chosen).reshape(len(states), -1)
        fine = bool((np.take_along_axis(masks, index, 1).all(1) | ~masks.any(1)).all())
    if not fine:
        raise InputError("The policy chooses an action that its mask does not allow.")
