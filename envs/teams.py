"""A team's observations and actions: by player for the user, and stacked for the agent.

The stacked observation is a dict. `obs` has a row for each possible player, and `player` has each
row's number, or -1 while that player is absent. If the players' spaces differ, `obs` is a tuple
with a part for each different space, and a row is blank in the parts that are not its player's.
The stacked action has one component for each player, which is the index of its own action.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from rl_toolkit.envs.codecs.discrete import indexer_for
from rl_toolkit.envs.spaces import MASK_KEY, Key, Space, Spaces
from rl_toolkit.envs.stepping import observation_reader
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import EnvError, InputError, short_repr
from rl_toolkit.program.ir import Array

OBS, PLAYER = "obs", "player"
ByPlayer = Mapping[Key, Raw]


def _without_mask(space: Space) -> Space:
    others = tuple(x for x in space.children if x[0] != MASK_KEY)
    return replace(space, children=others) if others else space


def _layout(seen: list[Space]) -> tuple[list[Space], list[range]]:
    """Return the different spaces, and the leaves of the stacked observation for each player."""
    kinds = list(dict.fromkeys(seen))
    first = np.cumsum([0, *(len(x.parts) for x in kinds)])
    return kinds, [range(first[k], first[k + 1]) for k in map(kinds.index, seen)]


def has_parts(stacked: Space) -> list[Array]:
    """Return for each leaf of a stacked observation which players' rows it holds."""
    _, leaves = _layout([_without_mask(x) for _, x in stacked.players])
    *own, _ = range(len(stacked.parts))
    return [*(np.array([i in x for x in leaves]) for i in own), np.ones(len(leaves), bool)]


def by_player(values: Raw) -> ByPlayer:
    """Return a dict as it is. A tuple or a list has the players 0, 1 and so on."""
    if isinstance(values, tuple | list | np.ndarray):
        return dict(enumerate(values))
    if not isinstance(values, Mapping):
        raise InputError(f"expected a dict by player, but got {short_repr(values)}")
    return values


class Team:
    """Converts between the values of each player and the stacked ones.

    Args:
        players: The name and the spaces of each possible player.

    Attributes:
        spaces: The spaces of the stacked observations and actions.
    """

    def __init__(self, players: tuple[tuple[Key, Spaces], ...]) -> None:
        self.names, own = zip(*players, strict=True)
        self._own, self._index, n = own, {x: i for i, x in enumerate(self.names)}, len(players)
        self._codecs = [indexer_for(x.actions, branching=False) for x in own]
        self._offsets = np.cumsum([0, *(x.n for x in self._codecs)])
        self._seen = [_without_mask(x.observations) for x in own]
        kinds, self._leaves = _layout(self._seen)
        self._readers = [observation_reader(x) for x in self._seen]

        obs = Space("tuple", children=tuple(enumerate(kinds))) if kinds[1:] else kinds[0]
        number = Space("discrete", (), "int64", (n + 1,), (-1,))
        observations = Space("dict", children=((OBS, obs), (PLAYER, number))).stacked(n)
        actions = Space("discrete", (n,), "int64", tuple(x.n for x in self._codecs), (0,) * n)
        self.spaces = Spaces(
            replace(observations, players=tuple((k, x.observations) for k, x in players)),
            replace(actions, players=tuple((k, x.actions) for k, x in players)),
        )
        self._blank = observations.zeros()

    def index_of(self, name: Key) -> int:
        if name not in self._index:
            raise InputError(
                f"{short_repr(name)} is not one of the players, {short_repr(list(self.names))}"
            )
        return self._index[name]

    def stack_observations(self, obs: ByPlayer) -> Raw:
        """Check the observations of the players who are present, and stack them."""
        leaves = [x.copy() for x in self._blank]
        for name, value in obs.items():
            i = self.index_of(name)
            leaves[-1][i] = i
            try:
                parts = self._readers[i](value)
            except EnvError as error:
                raise InputError(f"for the player {name!r}, {error}") from None
            for leaf, part in zip(self._leaves[i], parts, strict=True):
                leaves[leaf][i] = part
        return self.spaces.observations.join(leaves)

    def observations_by_player(self, stacked: Raw) -> dict[Key, Raw]:
        leaves = self.spaces.observations.split(stacked)
        return {
            self.names[i]: self._seen[i].join(leaves[x][i] for x in self._leaves[i])
            for i in np.flatnonzero(stacked[PLAYER] >= 0)
        }

    def masks_in(self, obs: ByPlayer) -> dict[Key, Raw]:
        """Return the action masks that are part of the players' observations."""
        masked = (k for k in obs if self._own[self.index_of(k)].observations.mask_space)
        return {name: obs[name][MASK_KEY] for name in masked}

    def stack_masks(self, masks: ByPlayer) -> Array:
        """Join the players' masks end to end. A player who has none may take any action."""
        joined = np.ones(self._offsets[-1], bool)
        for name, mask in masks.items():
            i = self.index_of(name)
            if mask is not None:
                joined[self._offsets[i] : self._offsets[i + 1]] = self._codecs[i].mask(mask)
        return joined

    def columns_by_player(self, values: Array, names: ByPlayer) -> dict[Key, Array]:
        """Cut a mask or Q-values, which have a row for each choice of each player."""
        parts = np.split(values, self._offsets[1:-1])
        return {name: parts[self._index[name]] for name in names}

    def action_of(self, name: Key, stacked: Array) -> Raw:
        i = self._index[name]
        return self._codecs[i].lookup[stacked[i]]

    def stack_actions(self, actions: Raw, names: ByPlayer) -> Array:
        """Return the stacked action, in which each of `names` takes its own among `actions`."""
        stacked, is_many = np.zeros(len(self.names), np.int64), isinstance(actions, Iterable)
        given = by_player(actions) if is_many else {}
        for name in names:
            codec = self._codecs[i := self._index[name]]
            action = given.get(name)
            if action is None or not codec.contains(action):
                raise InputError(
                    f"A team's policy must give an action in {codec.space} for the player "
                    f"{name!r}, but gave {short_repr(actions)}."
                )
            components = np.concatenate([np.ravel(x) for x in codec.space.split(action)])
            stacked[i] = np.ravel_multi_index(
                tuple(components.astype(int) - codec.starts), codec.sizes
            )
        return stacked

    def first_legal(self, mask: Array | None) -> Array:
        """Return the stacked action in which each player takes its first legal one."""
        legal = self.stack_masks({}) if mask is None else mask
        return np.array([x.argmax() for x in np.split(legal, self._offsets[1:-1])])


@functools.lru_cache(maxsize=32)
def team_of(spaces: Spaces) -> Team:
    """Return the team whose stacked spaces these are."""
    pairs = zip(spaces.observations.players, spaces.actions.players, strict=True)
    return Team(tuple((name, Spaces(obs, actions)) for (name, obs), (_, actions) in pairs))
