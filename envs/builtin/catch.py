"""A small game that is seen only as pixels."""

import gymnasium as gym
import numpy as np

from rl_toolkit.envs.types import Info, Raw
from rl_toolkit.program.ir import Array

SIZE = 10


class Catch(gym.Env[Array, int]):
    """Move a paddle left, not at all, or right to catch a falling ball: reward 1, or else -1.

    Observations are RGB images of shape (10, 10, 3).

    Args:
        render_mode: With "rgb_array", `render` returns the enlarged screen.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(3)  # type: ignore[assignment]
        self.render_mode = render_mode
        self.height = self.ball = self.paddle = 0

    def _screen(self) -> Array:
        screen = np.zeros((SIZE, SIZE, 3), np.uint8)
        screen[self.height, self.ball, 0] = screen[-1, self.paddle, 1] = 255
        return screen

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self.height, self.ball, self.paddle = 0, int(self.np_random.integers(SIZE)), SIZE // 2
        return self._screen(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, Info]:
        self.paddle = min(max(self.paddle + int(action) - 1, 0), SIZE - 1)
        self.height += 1
        landed = self.height == SIZE - 1
        outcome = 1.0 if self.ball == self.paddle else -1.0
        return self._screen(), outcome if landed else 0.0, landed, False, {}

    def render(self) -> Raw:
        return self._screen().repeat(16, 0).repeat(16, 1)
