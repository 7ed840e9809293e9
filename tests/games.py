"""Small PettingZoo games."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Nim(AECEnv):
    """Take one or two from a heap, and win with the last. An illegal move is an AssertionError."""

    possible_agents, heaps = ("left", "right"), (4, 5, 7, 8)

    def observation_space(self, agent):
        return spaces.Discrete(9)

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "left"
        self.heap = int(np.random.default_rng(seed).choice(self.heaps))
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {x: {"action_mask": np.array([1, self.heap > 1], "int8")} for x in self.agents}

    def observe(self, agent):
        return self.heap

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self._cumulative_rewards[mover] = 0
        self._clear_rewards()
        self.move(mover, "left" if mover == "right" else "right", action)
        self.terminations = dict.fromkeys(self.agents, self.heap == 0)
        for info in self.infos.values():
            info["action_mask"][1] = self.heap > 1
        return self._accumulate_rewards()

    def move(self, mover, other, action):
        assert action <= self.heap
        self.heap, self.agent_selection = self.heap - int(action), other
        if not self.heap:
            self.rewards = {mover: 1, other: -1}


class Script(Nim):
    """Left, left, right, left. The move from a heap of n pays its mover n, and the other 10 n."""

    heaps = (4,)

    def move(self, mover, other, action):
        self.rewards = {mover: self.heap, other: 10 * self.heap}
        self.heap -= 1
        self.agent_selection = "right" if self.heap == 2 else "left"
