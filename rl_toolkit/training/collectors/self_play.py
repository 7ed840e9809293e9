"""Self-play: collects from a two-player game against earlier clones of the agent."""

from collections.abc import Collection

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.envs.types import AnyEnv
from rl_toolkit.envs.vectorize import game_envs_in
from rl_toolkit.evaluation.policies import Opponent
from rl_toolkit.replay.writer import SingleWriter, Writer
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.sync import SyncCollector
from rl_toolkit.training.schedules import ScheduleLength
from rl_toolkit.training.step_state import PolicySpec

_RENEWALS = 100  # How often in a run the oldest clone is replaced.
# Careless opponents lead into positions that careful ones never do.
_EPSILONS = 0.0, 0.1, 0.25, 0.5


class OpponentPool:
    """Keeps `size` earlier clones of the agent to draw opponents from, and one more.

    The extra clone is the oldest. It gets the agent's current weights once no game uses it. So no
    opponent changes during a game, and a resumed run can replay the game in progress.
    """

    def __init__(self, agent: Agent, size: int, length: ScheduleLength, seed: int) -> None:
        self._agent, self._length = agent, length
        self.clones = [agent.clone(seed + i) for i in range(size + 1)]
        self._generator = np.random.default_rng(seed)
        self._oldest = self._renewed_at = 0

    def draw(self) -> tuple[int, float]:
        """Return the index of a random clone, and the epsilon that it plays with."""
        age, level = self._generator.integers([len(self.clones) - 1, len(_EPSILONS)]).tolist()
        return (self._oldest + 1 + age) % len(self.clones), _EPSILONS[level]

    def renew(self, step: int, playing: Collection[int]) -> None:
        too_soon = (step - self._renewed_at) * _RENEWALS < int(self._length.steps)
        if too_soon or self._oldest in playing:
            return
        self.clones[self._oldest].to(self._agent.device).sync(self._agent)
        self._oldest, self._renewed_at = (self._oldest + 1) % len(self.clones), step

    def state_dict(self) -> Document:
        return {
            "clones": [_without_optimizer(x.state_dict()) for x in self.clones],
            "generator": self._generator.bit_generator.state,
            "oldest": self._oldest,
            "renewed_at": self._renewed_at,
        }

    def load_state_dict(self, state: Document) -> None:
        for clone, saved in zip(self.clones, state["clones"], strict=True):
            clone.load_state_dict(clone.state_dict() | saved)
        self._generator.bit_generator.state = state["generator"]
        self._oldest, self._renewed_at = state["oldest"], state["renewed_at"]


def _without_optimizer(state: Document) -> Document:
    return {path: x for path, x in state.items() if not path.startswith("optimizer.")}


class SelfPlayCollector(SyncCollector):
    """Draws an opponent for each game, and can store the opponent's moves as well."""

    def __init__(self, env: AnyEnv, pool: OpponentPool, seed: int, policy: PolicySpec) -> None:
        self._game_envs, self._pool = game_envs_in(env), pool
        self._opponents = [[Opponent(x, seat) for x in pool.clones] for seat in self._game_envs]
        self._drawn = [pool.draw() for _ in self._game_envs]
        self._seat_opponents()
        super().__init__(env, seed, policy, recorded=True)

    def _opponent_in(self, env_index: int) -> Opponent:
        return self._opponents[env_index][self._drawn[env_index][0]]

    def _seat_opponents(self) -> None:
        for env_index, seat in enumerate(self._game_envs):
            seat.opponent = opponent = self._opponent_in(env_index)
            opponent.runner.epsilon = self._drawn[env_index][1]

    def _ended_envs(self) -> list[int]:
        return list(np.flatnonzero(self._arrays.terminated | self._arrays.truncated))

    def build_opponent_steps(self, writer: Writer) -> LoopSteps:
        single, schema = SingleWriter(writer.storage, writer.rewards), writer.storage.schema

        def store_opponent_moves() -> None:
            for env_index in self._ended_envs():
                for x in self._opponent_in(env_index).steps:
                    leaves = zip(schema.by_column(x.action).values(), schema.actions, strict=True)
                    action = (np.asarray(leaf, type_.dtype) for leaf, type_ in leaves)
                    outcome = x.reward, x.terminated, x.truncated
                    single.add((*x.obs, *x.next_obs, *action, *outcome), x.extras)

        return [store_opponent_moves]

    def reset_ended(self) -> None:
        for env_index in self._ended_envs():
            self._drawn[env_index] = self._pool.draw()
        self._pool.renew(self.current.step, [number for number, _ in self._drawn])
        self._seat_opponents()
        super().reset_ended()

    def reclaim_env(self) -> None:
        """Also notice moves on the PettingZoo game itself, which bypass the patched methods."""
        super().reclaim_env()
        self.needs_reset |= not all(seat.is_as_left() for seat in self._game_envs)

    def state_dict(self) -> Document:
        return super().state_dict() | {"pool": self._pool.state_dict(), "opponents": self._drawn}

    def load_state_dict(self, state: Document) -> str | None:
        self._pool.load_state_dict(state["pool"])
        self._drawn = [(number, epsilon) for number, epsilon in state["opponents"]]
        self._seat_opponents()
        return super().load_state_dict(state)
