"""Several players who act at once, as one Gymnasium environment with stacked spaces.

Its reward is the mean over all possible players, so an episode's return is the mean of their
totals. Each step's `info` also has every player's own reward and status.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_toolkit.envs.actions import action_space_of, is_continuous, mask_method
from rl_toolkit.envs.spaces import MASK_KEY, Key, Space, Spaces
from rl_toolkit.envs.stepping import as_reward, unpack_reset, with_full_reset
from rl_toolkit.envs.teams import ByPlayer, Team, by_player
from rl_toolkit.envs.types import Env, Info, Raw
from rl_toolkit.errors import EnvError, UnsupportedEnvError, short_repr
from rl_toolkit.players import ABSENT, ACTED, REWARDS_KEY, STATUS_KEY, TERMINATED, TRUNCATED
from rl_toolkit.program.ir import Array

MAX_PLAYERS = 1000
ParallelEnv = Any


class _Outcome(NamedTuple):
    obs: ByPlayer
    rewards: ByPlayer
    terminated: ByPlayer
    truncated: ByPlayer
    infos: ByPlayer


def _team_with(players: dict[Key, tuple[object, object]]) -> Team:
    """Return the team whose players have these Gymnasium spaces of observations and actions."""
    if not 0 < len(players) <= MAX_PLAYERS or not all(isinstance(x, str | int) for x in players):
        raise UnsupportedEnvError(
            f"A team needs `possible_agents`, with 1 to {MAX_PLAYERS:,} names that are strings or "
            f"integers, not {short_repr(list(players))}."
        )
    own = {k: Spaces(Space.of(obs), action_space_of(x)) for k, (obs, x) in players.items()}
    for name, (_, actions) in own.items():
        if is_continuous(actions):
            raise UnsupportedEnvError(
                f"The player {name!r} has continuous actions, {short_repr(str(actions))}, but a "
                "team's players must choose among discrete ones. Many environments have an "
                "argument for that, such as `continuous_actions=False`."
            )
    return Team(tuple(own.items()))


class TeamEnv(gym.Env[Any, Any], ABC):
    """A team. The episode ends when no player is left, and is terminal if the last ones were.

    Attributes:
        players_env: The user's own environment.
    """

    def __init__(self, source: Any, players: dict[Key, tuple[object, object]]) -> None:
        self.players_env, self.team = source, _team_with(players)
        self.observation_space, self.action_space = (x.to_gymnasium() for x in self.team.spaces)
        own: dict[Any, Any] = {name: space for name, (space, _) in players.items()}
        self.own_observation_space = spaces.Dict(own)
        self.metadata = dict(getattr(source, "metadata", {}))
        self._acting: list[Key] = []
        self._obs: ByPlayer = {}
        self._masks: ByPlayer = {}
        self._has_masks = any(x.mask_space for _, x in self.team.spaces.observations.players)

    @abstractmethod
    def _reset_source(self, seed: int) -> tuple[ByPlayer, ByPlayer]: ...

    @abstractmethod
    def _step_source(self, actions: ByPlayer) -> _Outcome: ...

    @abstractmethod
    def _players_left(self) -> list[Key]: ...

    @abstractmethod
    def _in_own_form(self, values: ByPlayer) -> Raw: ...

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        # Every episode gets a seed from this generator, which is all that resuming must restore.
        super().reset(seed=seed)
        obs, infos = self._reset_source(
            int(self.np_random.integers(2**31)) if seed is None else seed
        )
        self._acting, self._obs = self._players_left(), {}
        if not self._acting:
            raise EnvError("`agents` is empty, so there is no player to act")
        return self._stacked(obs, infos, [])

    def step(self, action: Array) -> tuple[Raw, float, bool, bool, Info]:
        team, acted = self.team, self._acting
        outcome = self._step_source({name: team.action_of(name, action) for name in acted})
        left = self._players_left()
        rewards, status = [0.0] * len(team.names), dict.fromkeys(team.names, ABSENT)
        for name, reward in outcome.rewards.items():
            rewards[team.index_of(name)] = as_reward(reward)
        status |= {name: _status_of(name, outcome, left) for name in acted}
        ended = all(outcome.terminated.get(x) or outcome.truncated.get(x) for x in left)
        terminated = ended and TRUNCATED not in status.values()
        self._acting = [] if ended else left

        # A player who was cut off is seen once more, since its value is bootstrapped from.
        leaving = [name for name in acted if terminated or status[name] == TRUNCATED]
        obs, info = self._stacked(outcome.obs, outcome.infos, leaving)
        info |= {REWARDS_KEY: np.array(rewards), STATUS_KEY: np.array(list(status.values()))}
        return obs, sum(rewards) / len(rewards), terminated, ended and not terminated, info

    def _stacked(self, obs: ByPlayer, infos: ByPlayer, leaving: list[Key]) -> tuple[Raw, Info]:
        if missing := [x for x in self._acting if obs.get(x) is None]:
            raise EnvError(f"the player {missing[0]!r} is in `agents`, but has no observation")
        last = {x: self._obs[x] if obs.get(x) is None else obs[x] for x in leaving}
        self._obs = last | {x: obs[x] for x in self._acting}
        stacked = self.team.stack_observations(self._obs)

        told = {x: infos[x].get(MASK_KEY) for x in self._obs if isinstance(infos.get(x), Mapping)}
        self._masks = {k: x for k, x in told.items() if x is not None}
        self._masks |= self.team.masks_in(self._obs)
        self._has_masks = self._has_masks or bool(self._masks)
        info = {str(key): value for key, value in infos.items()}
        if self._has_masks:
            info[MASK_KEY] = self._stacked_masks()
        return stacked, info

    def _stacked_masks(self) -> Array:
        mask = self.team.stack_masks(self._masks)
        for name, own in self.team.columns_by_player(mask, self._masks).items():
            if name in self._acting and not own.any():
                raise EnvError(f"the mask of {name!r} allows no action, but it is still playing")
            own |= not own.any()
        return mask

    def stacked_policy(self, function: Callable[[Raw, Raw], Raw]) -> Callable[[Raw, Raw], Array]:
        """Adapt a function of the players' own observations and masks to this environment."""

        def policy(_: Raw, mask: Array | None) -> Array:
            obs = {name: self._obs[name] for name in self._acting}
            masks = None if mask is None else self.team.columns_by_player(mask, obs)
            actions = function(self._in_own_form(obs), masks and self._in_own_form(masks))
            return self.team.stack_actions(actions, obs)

        return policy

    def render(self) -> Any:
        return self.players_env.render()

    def close(self) -> None:
        self.players_env.close()


def _status_of(name: Key, outcome: _Outcome, left: list[Key]) -> int:
    if outcome.terminated.get(name):
        return TERMINATED
    if outcome.truncated.get(name):
        return TRUNCATED
    return ACTED if name in left else TERMINATED


class ParallelTeamEnv(TeamEnv):
    """A PettingZoo parallel environment."""

    def __init__(self, env: ParallelEnv) -> None:
        names = getattr(env, "possible_agents", ())
        super().__init__(env, {x: (env.observation_space(x), env.action_space(x)) for x in names})

    def _reset_source(self, seed: int) -> tuple[ByPlayer, ByPlayer]:
        obs, infos = unpack_reset(self.players_env.reset(seed=seed))
        return by_player(obs), infos  # type: ignore[return-value]

    def _step_source(self, actions: ByPlayer) -> _Outcome:
        result = self.players_env.step(actions)
        is_five = isinstance(result, tuple | list) and len(result) == len(_Outcome._fields)
        if not (is_five and all(isinstance(x, Mapping) for x in result)):
            raise EnvError(
                "`step` must return five dicts by player (observations, rewards, terminations, "
                f"truncations, infos), but gave {short_repr(result)}"
            )
        return _Outcome(*result)

    def _players_left(self) -> list[Key]:
        return list(self.players_env.agents)

    def _in_own_form(self, values: ByPlayer) -> Raw:
        return values


class TupleTeamEnv(TeamEnv):
    """A Gymnasium environment with Tuples of spaces, and a list of rewards."""

    def __init__(self, env: Env) -> None:
        pairs = zip(env.observation_space, env.action_space, strict=True)  # type: ignore[call-overload]
        super().__init__(env, dict(enumerate(pairs)))
        self._reset, self._mask_method = with_full_reset(env).reset, mask_method(env)
        self._left: list[Key] = []
        self._latest: Raw = ()

    def _reset_source(self, seed: int) -> tuple[ByPlayer, ByPlayer]:
        self._latest, info = unpack_reset(self._reset(seed=seed))
        self._left = list(self.team.names)
        return self._each("observations", self._latest), self._infos(info)

    def _step_source(self, actions: ByPlayer) -> _Outcome:
        names = self.team.names
        idle = np.zeros(len(names), int)
        given = tuple(actions[x] if x in actions else self.team.action_of(x, idle) for x in names)
        self._latest, rewards, *flags, info = self.players_env.step(given)
        terminated, truncated = (
            dict.fromkeys(names, x) if np.isscalar(x) else self._each("end flags", x) for x in flags
        )
        self._left = [x for x in self._left if not (terminated[x] or truncated[x])]
        obs, paid = self._each("observations", self._latest), self._each("rewards", rewards)
        return _Outcome(obs, paid, terminated, truncated, self._infos(info))

    def _each(self, what: str, values: Raw) -> ByPlayer:
        if not isinstance(values, tuple | list | np.ndarray) or len(values) != len(self.team.names):
            raise EnvError(f"expected {len(self.team.names)} {what}, but got {short_repr(values)}")
        return dict(enumerate(values))

    def _infos(self, info: Info) -> ByPlayer:
        """Move the masks in `info` to an entry for each player."""
        infos: dict[Key, Raw] = {key: x for key, x in info.items() if key != MASK_KEY}
        masks = info.get(MASK_KEY, self._mask_method() if self._mask_method else None)
        each = {} if masks is None else self._each("action masks", masks)
        return infos | {name: {MASK_KEY: mask} for name, mask in each.items()}

    def _players_left(self) -> list[Key]:
        return self._left

    def _in_own_form(self, values: ByPlayer) -> Raw:
        return tuple(map(values.get, self.team.names))


def tuple_team(env: object) -> TeamEnv | None:
    """Return the team in a Gymnasium environment, or None if it has one player.

    Tuples of spaces may be either, so one step is taken, to see if there is a list of rewards.
    """
    given = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    sizes = {len(x) if isinstance(x, spaces.Tuple) else 0 for x in given}
    if not isinstance(env, gym.Env) or len(sizes) > 1 or 0 in sizes:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Gymnasium warns of such rewards on the first step.
            team_env = TupleTeamEnv(env)
            mask = team_env.reset(seed=0)[1].get(MASK_KEY)
            team_env.step(team_env.team.first_legal(mask))
    except (ValueError, TypeError):
        return None  # Any real fault is reported when it is stepped as one player.
    return team_env
