"""Experience from a game against the agent's own earlier clones."""

import numpy as np

from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.envs.kinds import SomeEnv
from rl_toolkit.envs.lanes import seats_in
from rl_toolkit.replay.writers import LaneWriter, Writer
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.pool import Pool
from rl_toolkit.training.rivals import Rival
from rl_toolkit.training.sources.base import Needs
from rl_toolkit.training.sources.in_turn import InTurnSource


class SelfPlaySource(InTurnSource):
    """A game follows from its seat's generator and its opponent, so it is restored as any is."""

    def __init__(self, env: SomeEnv, pool: Pool, seed: int, *, needs: Needs) -> None:
        self._seats, self._pool = seats_in(env), pool
        self._rivals = [[Rival(clone, seat) for clone in pool.clones] for seat in self._seats]
        self._drawn = [pool.draw() for _ in self._seats]
        self._seat_opponents()
        super().__init__(env, self._seats, seed, recorded=True, can_retry=False, needs=needs)

    def _rival_in(self, lane: int) -> Rival:
        return self._rivals[lane][self._drawn[lane][0]]

    def _seat_opponents(self) -> None:
        for lane, seat in enumerate(self._seats):
            seat.opponent = rival = self._rival_in(lane)
            rival.player.epsilon = self._drawn[lane][1]

    def _ended_lanes(self) -> list[int]:
        return list(np.flatnonzero(self._arrays.terminated | self._arrays.truncated))

    def overhearing(self, lanes: LaneWriter) -> LoopSteps:
        writer = Writer(LaneWriter(lanes.table, lanes.rewards, 1), 0)

        def store_the_other_sides() -> None:
            for lane in self._ended_lanes():
                for step, explored in self._rival_in(lane).steps:
                    writer.write(step, explored)

        return [store_the_other_sides]

    def advance(self) -> None:
        for lane in self._ended_lanes():
            self._drawn[lane] = self._pool.draw()
        self._pool.renew(self.now.step, [number for number, _ in self._drawn])
        self._seat_opponents()
        super().advance()

    def reclaim(self) -> None:
        """Others may have played on the game itself, where no step of a seat shows."""
        super().reclaim()
        self.disturbed |= not all(seat.is_as_left() for seat in self._seats)

    def state(self) -> Document:
        return super().state() | {"pool": self._pool.state(), "opponents": self._drawn}

    def load(self, state: Document) -> str | None:
        self._pool.load(state["pool"])
        self._drawn = [(number, epsilon) for number, epsilon in state["opponents"]]
        self._seat_opponents()
        return super().load(state)
