"""One seat of a two-player PettingZoo game, as a Gymnasium environment."""

import functools
import importlib
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from rl_toolkit.autodiff.trees import leaves_of
from rl_toolkit.envs.random_play import PROBED_STEPS, random_infos
from rl_toolkit.envs.spaces import MASK_KEY, Space
from rl_toolkit.envs.stepping import SingleStepper, as_reward, copy_arrays
from rl_toolkit.envs.team_envs import ParallelTeamEnv
from rl_toolkit.envs.types import Info, Raw
from rl_toolkit.errors import EnvError, UnsupportedEnvError, logger, short_repr
from rl_toolkit.players import REWARDS_KEY

SEATS = "first", "second"  # In the order of the game's `possible_agents`.
# A game's last `info` holds the agent's seat, and its return minus the opponent's.
SEAT_KEY, MARGIN_KEY = "game_seat", "game_margin"
_MAX_CONSECUTIVE_MOVES = 100_000
Game = Any


class Turn(NamedTuple):
    """What a player observes when its turn comes. `reward` is the total since its last move."""

    obs: Raw
    reward: float
    terminated: bool
    truncated: bool
    info: Info

    @property
    def over(self) -> bool:
        return self.terminated or self.truncated


class OpponentLike(Protocol):
    def begin(self, seed: int) -> None:
        """Start a game, in which the opponent's random choices follow from `seed`."""

    def reply(self, turn: Turn) -> Raw:
        """Return the opponent's action, or None if the game is over for it."""


def is_pettingzoo(value: object) -> bool:
    return any(kind.__module__.startswith("pettingzoo.") for kind in type(value).__mro__)


def from_pettingzoo(env: Game) -> gym.Env[Any, Any]:
    """Return one seat of an AEC environment, or the team of a parallel one."""
    return GameEnv(env) if hasattr(env, "agent_iter") else ParallelTeamEnv(env)


def _players_of(game: Game) -> list[Any]:
    name, players = short_repr(str(game)), list(getattr(game, "possible_agents", ()))
    if _wraps_parallel(game) or getattr(game, "metadata", {}).get("is_parallelizable"):
        _refuse_team(game, name, len(players))
    if len(players) != 2:
        raise UnsupportedEnvError(f"Self-play is for two players, but {name} has {len(players)}.")
    for kind in "observation_space", "action_space":
        first, second = map(getattr(game, kind), players)
        if Space.of(first) != Space.of(second):
            raise UnsupportedEnvError(
                f"One agent plays both seats, but the players of {name} differ in their {kind}: "
                f"{short_repr(first)} and {short_repr(second)}."
            )
    return players


def _wraps_parallel(game: Game) -> bool:
    return not hasattr(game.unwrapped, "agent_iter")


def _refuse_team(game: Game, name: str, n_players: int) -> None:
    """Raise for a game whose players move at once, unless it is a contest of two."""
    advice = (
        f"In {name}, the players move at once. To train them as a team, pass its parallel "
        "environment (`parallel_env`), and not the AEC form."
    )
    if n_players != 2 or _gain_and_lose_together(game):
        raise UnsupportedEnvError(f"{advice} Self-play is for two players who compete.")
    if _wraps_parallel(game):
        logger.warning("%s As it is, it is played as a contest, by self-play.", advice)


def _gain_and_lose_together(game: Game) -> bool:
    """Return whether random play paid or charged the two players, and always both at once."""
    aec_to_parallel = importlib.import_module("pettingzoo.utils").aec_to_parallel
    try:
        parallel = game.unwrapped if _wraps_parallel(game) else aec_to_parallel(game)
        infos = random_infos(SingleStepper(ParallelTeamEnv(parallel)))
        signs = np.sign([x[REWARDS_KEY] for x in itertools.islice(infos, PROBED_STEPS)])
    except (ValueError, AssertionError):  # It does not keep to the parallel API after all.
        return False
    return bool(signs.any() and (signs[:, 0] == signs[:, 1]).all())


class _Ledger:
    """Adds up a game's `rewards`, to check that `last()` gives each player's sum since its move."""

    def __init__(self, game: Game, players: list[Any]) -> None:
        self._game, self._players = game, players
        self._owed, self._latest = [0.0, 0.0], [0.0, 0.0]
        self._closing = False

    def step(self, seat: int, action: Raw, finished: bool) -> None:
        game, player = self._game, self._players[seat]
        game.step(action)
        if finished:
            self._closing = True
            if player in game.agents:
                raise EnvError(
                    f"the finished player {player!r} is still in `agents` after its step with "
                    "None. Call `self._was_dead_step(action)` in `step` to remove it"
                )
            return
        rewards = game.rewards
        self._latest = [as_reward(rewards.get(x, 0)) for x in self._players]
        self._owed[seat] = 0
        self._owed = [a + b for a, b in zip(self._owed, self._latest, strict=True)]

    def checked(self, seat: int, reward: float) -> float:
        """Return what a player has earned since its move, given what `last()` says of that."""
        owed = self._owed[seat]
        if _close(reward, owed):
            return reward
        if not self._closing:
            raise EnvError(
                f"`last()` gives {self._players[seat]!r} a reward of {reward:g}, but `rewards` has "
                f"paid it {owed:g} since its move. In `step`, set the mover's "
                "`_cumulative_rewards` to 0, fill `rewards` anew, and call `_accumulate_rewards()`"
            )
        if _close(reward, owed + self._latest[seat]):  # As Shimmy's OpenSpiel games do.
            _say_paid_twice(type(self._game.unwrapped).__name__)
            return owed
        return reward


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6)  # A game may add in float32.


@functools.cache
def _say_paid_twice(game: str) -> None:
    logger.warning("%s pays its last reward again on a closing step. It is counted once.", game)


class GameEnv(gym.Env[Any, Any]):
    """One seat of a game. A step is the agent's move and the opponent's moves that follow it.

    An even seed gives the agent the first seat, an odd seed the second, and no seed a random one.
    """

    def __init__(self, game: Game) -> None:
        self.game, self._players = game, _players_of(game)
        self.observation_space = game.observation_space(self._players[0])
        self.action_space = game.action_space(self._players[0])
        self.metadata = dict(getattr(game, "metadata", {}))
        self.opponent: OpponentLike = _RandomOpponent(self)
        self._seat, self._returns, self._told = 0, [0.0, 0.0], 0.0
        self._turns: list[Turn | None] = [None, None]
        self._ledger = _Ledger(game, self._players)
        self._has_mask_method = hasattr(game.unwrapped, "action_masks")

    @contextmanager
    def facing(self, opponent: OpponentLike) -> Iterator[None]:
        before, self.opponent = self.opponent, opponent
        try:
            yield
        finally:
            self.opponent = before

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        """Start a game. If it ends before the agent's first turn and has no seed, start another."""
        super().reset(seed=seed)
        for _ in range(1000):
            drawn, own, others = self.np_random.integers(2**31, size=3).tolist()
            self._seat = (drawn if seed is None else seed) % 2
            self._returns, self._told, self._turns = [0.0, 0.0], 0.0, [None, None]
            self.game.reset(seed=own)
            self._ledger = _Ledger(self.game, self._players)
            self.opponent.begin(others)
            turn = self._play_on()
            if not turn.over:
                return turn.obs, turn.info
            if seed is not None:
                return _with_all_actions_legal(turn)
        raise EnvError("1,000 games in a row ended before this player's first turn")

    def step(self, action: Raw) -> tuple[Raw, float, bool, bool, Info]:
        turn = self._turns[self._seat]
        assert turn
        if not turn.over:
            self._ledger.step(self._seat, action, finished=False)
            turn = self._play_on()
        own, other = self._returns[self._seat], self._returns[1 - self._seat]
        reward, self._told = own - self._told, own
        outcome = {SEAT_KEY: self._seat, MARGIN_KEY: own - other} if turn.over else {}
        return turn.obs, reward, turn.terminated, turn.truncated, turn.info | outcome

    def _play_on(self) -> Turn:
        """Let the opponent move until it is the agent's turn, or the game is over for both."""
        game = self.game
        for _ in range(_MAX_CONSECUTIVE_MOVES):
            if not game.agents:
                if (last := self._turns[self._seat]) and last.over:
                    return last
                raise EnvError("the game dropped a player without a last turn, to step with None")
            seat = self._players.index(game.agent_selection)
            turn = self._turns[seat] = self._look(seat)
            self._returns[seat] += turn.reward
            if seat == self._seat and not turn.over:
                return turn
            action = None if seat == self._seat else self.opponent.reply(turn)
            self._ledger.step(seat, action, turn.over)
        raise EnvError(f"one player has moved {_MAX_CONSECUTIVE_MOVES:,} times in a row")

    def _look(self, seat: int) -> Turn:
        obs, reward, terminated, truncated, info = self.game.last()
        before, info = self._turns[seat], dict(info)
        obs = before.obs if obs is None and before else copy_arrays(obs)
        if self._has_mask_method and not (isinstance(obs, dict) and MASK_KEY in obs):
            info.setdefault(MASK_KEY, self.game.action_masks())
        reward = self._ledger.checked(seat, as_reward(reward))
        return Turn(obs, reward, bool(terminated), bool(truncated), copy_arrays(info))

    def is_as_left(self) -> bool:
        """Return whether the game is still waiting for the agent's move."""
        turn, game = self._turns[self._seat], self.game
        if not turn or turn.over:
            return True
        waits = game.agents and game.agent_selection == self._players[self._seat]
        return bool(waits and all(map(np.array_equal, *map(leaves_of, (game.last()[0], turn.obs)))))

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


def _with_all_actions_legal(turn: Turn) -> tuple[Raw, Info]:
    """Give a game that is over at its reset one step, since an episode cannot be empty."""

    def freed(holder: Raw) -> Raw:
        masked = isinstance(holder, dict) and holder.get(MASK_KEY) is not None
        return holder | {MASK_KEY: np.ones_like(holder[MASK_KEY])} if masked else holder

    return freed(turn.obs), freed(turn.info)


class _RandomOpponent:
    def __init__(self, seat: GameEnv) -> None:
        self._view = SingleStepper(seat)

    def begin(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def reply(self, turn: Turn) -> Raw:
        if turn.over:
            return None
        view, actions = self._view, self._view.actions
        view.observe(turn.obs, turn.info, ended=False)
        return actions[
            actions.sample(self._generator.random((1, *actions.shape)), view.choices())[0]
        ]
