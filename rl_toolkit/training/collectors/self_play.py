"""The earlier clones that an agent plays against."""

from collections.abc import Collection

import numpy as np

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.envs.types import AnyEnv
from rl_toolkit.envs.vectorize import game_envs_in
from rl_toolkit.evaluation.policies import Opponent
from rl_toolkit.replay.writer import LaneWriter, Writer
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Needs
from rl_toolkit.training.collectors.sync import SyncCollector
from rl_toolkit.training.schedules import Horizon

_RENEWALS = 100  # In a run.
# Careless opponents lead into positions that careful ones never do.
_EPSILONS = 0.0, 0.1, 0.25, 0.5


class OpponentPool:
    """It has one clone more than are drawn. That one, the oldest, is renewed once no game has it.

    So no opponent changes in the middle of a game, and a resumed run can play that game again.
    """

    def __init__(self, agent: DQNAgent, size: int, horizon: Horizon, seed: int) -> None:
        self._agent, self._horizon = agent, horizon
        self.clones = [agent.clone(seed + i) for i in range(size + 1)]
        self._generator = np.random.default_rng(seed)
        self._oldest = self._renewed_at = 0

    def draw(self) -> tuple[int, float]:
        """A clone's number, and its chance of a random move."""
        age, care = self._generator.integers([len(self.clones) - 1, len(_EPSILONS)]).tolist()
        return (self._oldest + 1 + age) % len(self.clones), _EPSILONS[care]

    def renew(self, step: int, playing: Collection[int]) -> None:
        if (
            self._oldest in playing
            or (step - self._renewed_at) * _RENEWALS < self._horizon.state_dict()
        ):
            return
        self.clones[self._oldest].to(self._agent.device).sync(self._agent)
        self._oldest, self._renewed_at = (self._oldest + 1) % len(self.clones), step

    def state_dict(self) -> Document:
        return {
            "clones": [_but_the_optimizer(x.state_dict()) for x in self.clones],
            "generator": self._generator.bit_generator.state,
            "oldest": self._oldest,
            "renewed_at": self._renewed_at,
        }

    def load_state_dict(self, state: Document) -> None:
        for clone, saved in zip(self.clones, state["clones"], strict=True):
            clone.load_state_dict(clone.state_dict() | saved)
        self._generator.bit_generator.state = state["generator"]
        self._oldest, self._renewed_at = state["oldest"], state["renewed_at"]


def _but_the_optimizer(state: Document) -> Document:
    return {path: x for path, x in state.items() if not path.startswith("optimizer.")}


class SelfPlayCollector(SyncCollector):
    """A game follows from its seat's generator and its opponent, so it is restored as any is."""

    def __init__(self, env: AnyEnv, pool: OpponentPool, seed: int, *, needs: Needs) -> None:
        self._game_envs, self._pool = game_envs_in(env), pool
        self._rivals = [
            [Opponent(clone, seat) for clone in pool.clones] for seat in self._game_envs
        ]
        self._drawn = [pool.draw() for _ in self._game_envs]
        self._seat_opponents()
        super().__init__(env, self._game_envs, seed, recorded=True, can_retry=False, needs=needs)

    def _rival_in(self, env_index: int) -> Opponent:
        return self._rivals[env_index][self._drawn[env_index][0]]

    def _seat_opponents(self) -> None:
        for env_index, seat in enumerate(self._game_envs):
            seat.opponent = rival = self._rival_in(env_index)
            rival.player.epsilon = self._drawn[env_index][1]

    def _ended_lanes(self) -> list[int]:
        return list(np.flatnonzero(self._arrays.terminated | self._arrays.truncated))

    def overhearing(self, n_envs: LaneWriter) -> LoopSteps:
        writer = Writer(LaneWriter(n_envs.table, n_envs.rewards, 1), 0)

        def store_the_other_sides() -> None:
            for env_index in self._ended_lanes():
                for step, explored in self._rival_in(env_index).steps:
                    writer.write(step, explored)

        return [store_the_other_sides]

    def advance(self) -> None:
        for env_index in self._ended_lanes():
            self._drawn[env_index] = self._pool.draw()
        self._pool.renew(self.current.step, [number for number, _ in self._drawn])
        self._seat_opponents()
        super().advance()

    def reclaim(self) -> None:
        """Others may have played on the game itself, where no step of a seat shows."""
        super().reclaim()
        self.needs_reset |= not all(seat.is_as_left() for seat in self._game_envs)

    def state_dict(self) -> Document:
        return super().state_dict() | {"pool": self._pool.state_dict(), "opponents": self._drawn}

    def load_state_dict(self, state: Document) -> str | None:
        self._pool.load_state_dict(state["pool"])
        self._drawn = [(number, epsilon) for number, epsilon in state["opponents"]]
        self._seat_opponents()
        return super().load_state_dict(state)
