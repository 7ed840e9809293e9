"""Checks what users pass to an agent, and converts it to arrays."""

import functools
from collections.abc import Mapping

import numpy as np

from rl_toolkit.agents.base import AgentSpec, BaseAgent, codec_of, indexer_of
from rl_toolkit.autodiff.tensor import Tensor, as_tensor
from rl_toolkit.autodiff.trees import Tree, map_leaves
from rl_toolkit.datasets.columns import Column
from rl_toolkit.datasets.labels import label_indices
from rl_toolkit.envs.sets import Padder, n_items
from rl_toolkit.envs.spaces import MASK_KEY, Key, Space
from rl_toolkit.envs.teams import by_player
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import Array, numbers_in
from rl_toolkit.replay.batch import Batch


def _array(name: str, value: Raw) -> Array:
    try:
        array = numbers_in(np.asarray(value))
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        hint = " `env.reset()` returns (observation, info)." if isinstance(value, tuple) else ""
        raise InputError(f"`{name}` must be an array of numbers, not {short_repr(value)}.{hint}")
    return array.astype(np.float32) if array.dtype == np.float16 else array


@functools.lru_cache(maxsize=32)
def _padder(space: Space) -> Padder:
    return Padder(space, grows=True)


def _as_arrays(spec: AgentSpec, space: Space, obs: Raw) -> tuple[Space, Raw]:
    """Pad an observation's sets, or stack its players. Also return the space that it is then in."""
    try:
        if team := spec.team:
            return space, team.stack_observations(by_player(obs))
        return _padder(space)(obs) if space.has_sets else (space, obs)
    except InputError as error:
        raise InputError(f"Cannot use `obs`: {error}.") from None


def observations(spec: AgentSpec, obs: Raw) -> tuple[list[Array], bool]:
    """Return the observation's arrays with a batch axis, and whether that axis was added."""
    space = spec.observations
    if space is None:
        array = _array("obs", obs).astype(np.float32)
        return [np.atleast_2d(array)], array.ndim <= 1
    obs = spec.table_schema.observation(obs) if spec.table_schema else obs
    space, obs = _as_arrays(spec, space, obs)
    leaves = space.parts
    parts = [_array("obs", part) for part in space.split(obs)]
    single = parts[0].shape == leaves[0].shape
    batch = () if single else parts[0].shape[:1]
    for part, leaf in zip(parts, leaves, strict=True):
        if part.shape != batch + leaf.shape:
            raise InputError(
                f"Expected an observation in {leaf}, or a batch of them, but got shape "
                f"{part.shape}."
            )
        needs_cast = leaf.storage.kind != "f" and part.dtype != leaf.storage
        if needs_cast and (part != part.astype(leaf.storage)).any():
            raise InputError(f"The observation {short_repr(part)} is not in {leaf}.")
    parts = [x.astype(leaf.storage, copy=False) for x, leaf in zip(parts, leaves, strict=True)]
    parts = [part[None] for part in parts] if single else parts
    if spec.support:
        spec.support.notice_outliers(space, parts, spec.table_schema)
    return parts, single


def _mask(agent: BaseAgent, obs: Raw, given: Raw, *batch: int) -> Raw:
    space, actions = agent.spec.observations, codec_of(agent)
    if given is None and obs is not None and space and space.mask_space:
        given = obs[MASK_KEY]
    if given is None or isinstance(given, Tensor):
        return given
    if agent.spec.spaces is None:
        return _array("mask", given).astype(bool)
    if agent.spec.chooses_items:
        actions = indexer_of(agent, *_array("mask", given).shape[-1:])
    booleans = isinstance(given, np.ndarray) and given.dtype == bool
    if booleans and given.shape == (*batch, actions.n) and not actions.shape:
        return given
    return actions.mask(given, *batch)


def mask(agent: BaseAgent, obs: Raw, given: Raw, size: int, single: bool) -> Array | None:
    if team := agent.spec.team:
        masks = team.masks_in(by_player(obs)) if given is None else by_player(given)
        given = team.stack_masks(masks) if masks else None
    found = _mask(agent, obs, given, *(() if single else (size,)))
    if found is None:
        if agent.spec.masked:
            raise InputError(
                "This agent was trained with action masks, so its Q-values for illegal actions "
                "mean nothing. Pass `mask=`, for example info['action_mask']."
            )
        return None
    legal = np.atleast_2d(np.asarray(found, bool))
    if not legal.any(-1).all():
        raise InputError("The mask allows no action.")
    return legal


def as_answer(spec: AgentSpec, obs: Raw, action: Raw) -> Raw:
    """Return a team's stacked action by player, in the form of `obs`, and any other as it is."""
    if not (team := spec.team):
        return action
    actions = {name: team.action_of(name, action) for name in by_player(obs)}
    return _like(obs, map_leaves(lambda x: x.item() if isinstance(x, np.generic) else x, actions))


def _like(obs: Raw, values: dict[Key, Raw]) -> Raw:
    return values if isinstance(obs, Mapping) else tuple(values.values())


def by_action(spec: AgentSpec, obs: Raw, parts: list[Array], values: Array, single: bool) -> Raw:
    """Return values of shape (batch, actions, ...) as the user gets them, for these observations.

    One observation has no batch axis, and no values for the padding of a Sequence. A team's
    values are by player.
    """
    if not single:
        return values
    if team := spec.team:
        return _like(obs, team.columns_by_player(values[0], by_player(obs)))
    if (space := spec.observations) and space.action_set is not None:
        return values[0, : n_items(space, space.join(x[0] for x in parts))]
    return values[0]


def action(spec: AgentSpec, given: Raw) -> Tree:
    """Return actions as tensors. Labels become their indices, and integers stay as they are."""
    if spec.labels and not isinstance(given, Tensor) and np.asarray(given).dtype.kind not in "iu":
        given = label_indices(Column("action", given), spec.labels)
    return map_leaves(as_tensor, _action_arrays(spec, given))


def _action_arrays(spec: AgentSpec, given: Raw) -> Tree:
    space = spec.actions
    if space is None:
        return _field("action", given)
    if space.kind == "tuple" and isinstance(given, np.ndarray | Tensor):
        given = tuple(given.T)  # Replay stores a tuple of plain numbers as one array.
    return space.join(_field("action", x) for x in space.split(given, "an action"))


def _field(name: str, value: Raw) -> Raw:
    return value if value is None or isinstance(value, Tensor) else _array(name, value)


def batch(agent: BaseAgent, given: object) -> Batch:
    if not isinstance(given, Batch):
        raise InputError(
            f"Expected an rl.Batch, as `replay.sample` gives, not {type(given).__name__}."
        )
    require_discount(agent.config.gamma, given.gamma)

    def nested(name: str, value: Raw) -> Raw:
        space = agent.spec.observations
        if value is None or space is None:
            return _field(name, value)
        return space.join(_field(name, part) for part in space.split(value))

    plain = "reward", "terminated", "steps", "weight", "caution"
    fields = {name: _field(name, getattr(given, name)) for name in plain}
    fields["action"] = _action_arrays(agent.spec, given.action)
    if not fields["reward"].shape or not len(fields["reward"]):
        raise InputError(
            "A batch needs at least one transition, along the first axis of each field."
        )
    size = len(fields["reward"])
    fields |= {name: nested(name, getattr(given, name)) for name in ("obs", "next_obs")}
    fields["mask"] = _mask(agent, given.obs, given.mask, size)
    fields["next_mask"] = _mask(agent, given.next_obs, given.next_mask, size)
    return Batch(**fields, history=given.history, extras=given.extras)


def require_discount(gamma: float, summed_with: Raw) -> None:
    if summed_with is None or isinstance(summed_with, Tensor):
        return  # A traced value cannot be read.
    if others := [x for x in set(np.ravel(summed_with).tolist()) if abs(x - gamma) > 1e-6]:
        raise InputError(
            f"This batch's n-step rewards were summed with gamma {others[0]}, but the agent's is "
            f"{gamma}. Make the buffer with `gamma=agent.config.gamma`, or set `replay.gamma`."
        )
