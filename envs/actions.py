"""Reads an environment's action space, and chooses the codec for it."""

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_toolkit import shell
from rl_toolkit.aliases import released_names
from rl_toolkit.envs.codecs.base import MAX_ACTIONS, ActionCodec
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.codecs.discrete import (
    ActionIndexer,
    BranchedIndexer,
    indexer_for,
    needs_branching,
)
from rl_toolkit.envs.sets import NO_SETS, SetSettings, sequences_in, with_sets
from rl_toolkit.envs.spaces import OLD_GYM, Space, Spaces, is_old_gym, is_unusable
from rl_toolkit.envs.types import AnyEnv, Env, Raw, TensorEnvLike
from rl_toolkit.errors import InputError, UnsupportedEnvError, short_repr
from rl_toolkit.program.ir import FLOAT64

# Environments use the largest float32 as a stand-in for infinity.
_UNBOUNDED = float(np.finfo(np.float32).max)


def action_space_of(space: object) -> Space:
    """Describe a Gymnasium action space, or raise if no agent can act in it."""
    found = _described(space)
    action_codec(found, None)
    return found


def _described(space: object) -> Space:
    if isinstance(space, spaces.Box):
        return _described_box(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Space.of(space)
    if isinstance(space, spaces.Tuple) and len(space):
        return Space("tuple", children=tuple(enumerate(map(_described, space.spaces))))
    if isinstance(space, spaces.Dict) and {type(key) for key in space} in ({str}, {int}):
        return Space("dict", children=tuple((key, _described(space[key])) for key in sorted(space)))
    if is_old_gym(space):
        raise UnsupportedEnvError(f"The action space {short_repr(space)} is one {OLD_GYM}")
    raise UnsupportedEnvError(
        f"The action space {short_repr(space)} is not a Box, Discrete, MultiDiscrete or "
        "MultiBinary, nor a Tuple or Dict of those."
    )


def _described_box(box: spaces.Box) -> Space:
    """Describe a Box of floats with its bounds, and a Box of integers as discrete."""
    if not 0 < box.low.size <= MAX_ACTIONS:
        raise UnsupportedEnvError(
            f"A Box of actions must have 1 to {MAX_ACTIONS:,} components, not {box.low.size:,}."
        )
    dtype, (low, high) = np.dtype(box.dtype), (x.ravel().astype(float) for x in (box.low, box.high))
    if not box.is_bounded() or max(abs(low).max(), abs(high).max()) >= _UNBOUNDED:
        raise UnsupportedEnvError(
            f"The action space {short_repr(box)} is unbounded, and an agent needs the range to "
            "choose from. Give the Box finite bounds. For an environment that you cannot change, "
            "wrap it: gymnasium.wrappers.TransformAction(env, lambda a: a, Box(-10, 10, shape))."
        )
    if dtype.kind != "f":
        sizes, starts = (tuple(map(int, x)) for x in (high - low + 1, low))
        return Space("discrete", box.shape, dtype.name, sizes, starts)
    if (
        dtype.itemsize > 8
    ):  # Float64 serves a longer float too, once its bounds are rounded inwards.
        low = np.where(low < box.low.ravel(), np.nextafter(low, math.inf), low)
        high = np.where(high > box.high.ravel(), np.nextafter(high, -math.inf), high)
        dtype = FLOAT64
    return Space("box", box.shape, dtype.name, low=tuple(low.tolist()), high=tuple(high.tolist()))


def is_continuous(actions: Space) -> bool:
    """Return whether an action space has a Box of floats, and so needs an actor-critic."""
    return any(x.kind == "box" for x in actions.parts)


@functools.lru_cache(maxsize=32)
def action_codec(space: Space, branching: bool | None) -> ActionCodec:
    """Return the codec for any action space. `action_indexer` explains `branching`."""
    return ContinuousCodec(space) if is_continuous(space) else action_indexer(space, branching)


@functools.lru_cache(maxsize=32)
def action_indexer(space: Space, branching: bool | None) -> ActionIndexer:
    """Return the indexer for a discrete action space, and raise for a continuous one.

    `branching` is None for a policy without Q-values, which branches only where there are too many
    combinations to list.
    """
    if is_continuous(space):
        raise UnsupportedEnvError(
            f"The action space {short_repr(str(space))} is continuous, and DQN chooses among "
            "discrete actions. Leave `algo` out or set it to td3 or sac, for an ActorCriticAgent. "
            f"{_how_to_discretize(space)}".rstrip()
        )
    if space.players:
        return BranchedIndexer(space)
    indexer = indexer_for(space, bool(branching) or needs_branching(space))
    if branching is False and needs_branching(space):
        raise InputError(
            f"The action space {short_repr(str(space))} has too many actions: the limit is "
            f"{MAX_ACTIONS:,} combinations, since each needs a Q-value of its own. Set "
            "`branching`, which gives each component its own values."
        )
    return indexer


def _how_to_discretize(space: Space) -> str:
    if space.children:
        return ""
    several = math.prod(space.shape) > 1
    arguments = {"bins": 5, "multidiscrete": True} if several else {"bins": 5}
    flags = ["--wrappers", shell.data_argument([{"DiscretizeAction": arguments}])]
    line = shell.command_line([*flags, "--branching"] if several else flags)
    why = " (`branching` needs its `multidiscrete: true`)" if several else ""
    return (
        f"To use DQN, wrap the environment in gymnasium.wrappers.DiscretizeAction{why}; on the "
        f"command line: {line}"
    )


def mask_method(env: Env) -> Callable[[], Raw] | None:
    """Return the `action_masks` method of `env` or of one of its wrappers, if there is one."""
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


def spaces_of(env: AnyEnv | TensorEnvLike, sets: SetSettings = NO_SETS) -> Spaces:
    """Describe an environment's spaces. A Sequence is left out, unless it is in `sets`.

    Without `sets`, Sequences that cannot be left out are sets all the same.
    """
    observations, given = gymnasium_spaces(env)
    actions = action_space_of(given)
    if actions.players and sets != NO_SETS:
        raise InputError(
            "`set_obs`, `max_items` and `item_actions` are for one player, and this is a team. "
            "Leave them out."
        )
    if not sets.set_obs and is_unusable(observations):
        sets = sets._replace(set_obs=sequences_in(observations))
    if not sets.set_obs:
        return Spaces(Space.of(observations), actions)
    return Spaces(with_sets(own_observation_space(env), actions, sets), actions)


def is_team(env: AnyEnv) -> bool:
    return bool(action_space_of(gymnasium_spaces(env)[1]).players)


def own_observation_space(env: AnyEnv | TensorEnvLike) -> spaces.Space[Raw]:
    """Return one sub-environment's observation space, before our adapters leave anything out."""
    name = "own_observation_space"
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and env.call("has_wrapper_attr", name)[0]:
        return cast(spaces.Space[Raw], env.get_attr(name)[0])
    return getattr(getattr(env, "unwrapped", env), name, gymnasium_spaces(env)[0])


def gymnasium_spaces(env: AnyEnv | TensorEnvLike) -> tuple[spaces.Space[Raw], spaces.Space[Raw]]:
    """Return the observation space and the action space of one sub-environment."""
    try:
        if isinstance(env, VectorEnv):
            return env.single_observation_space, env.single_action_space
        return env.observation_space, env.action_space
    except AttributeError as error:
        raise UnsupportedEnvError(
            f"The environment must set its two spaces in `__init__`: {error}."
        ) from error


__getattr__ = released_names(__name__)
