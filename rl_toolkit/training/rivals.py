"""Plays the other seat of a game with a policy, and notes its steps."""

import numpy as np

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.envs.games import Seat, Turn
from rl_toolkit.envs.kinds import Raw
from rl_toolkit.envs.stepping import Single
from rl_toolkit.replay.transition import Transition
from rl_toolkit.training.players import Player, Policy


class Rival:
    def __init__(self, policy: Policy | None, seat: Seat, epsilon: float = 0.0) -> None:
        self._view = Single(seat, policy.config.branching if isinstance(policy, DQNAgent) else None)
        self.player = Player(policy, self._view, epsilon)
        self.steps: list[tuple[Transition, bool]] = []
        """Those of the present game, each with whether its action was a random one."""

    def begin(self, seed: int) -> None:
        self.player.begin([seed])
        self.steps = []

    def reply(self, turn: Turn) -> Raw:
        view, player = self._view, self.player
        view.see(turn.obs, turn.info, turn.over)
        if self.steps:
            last, _ = self.steps[-1]
            last.reward += turn.reward
            last.terminated, last.truncated = turn.terminated, turn.truncated
            last.next_obs, last.next_mask = view.obs, view.mask
        if turn.over:
            return None
        memory = None if player.memory is None else np.array(player.memory)[0]
        action, early = player.act(), 0.0 if self.steps else turn.reward
        step = Transition(
            view.obs, action, early, view.obs, False, True, view.mask, view.mask, memory
        )
        self.steps.append((step, player.explored))
        return action
