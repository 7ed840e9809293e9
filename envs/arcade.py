"""Atari and MinAtar, with their standard preprocessing. Both are optional, and imported by name."""

from typing import Any

import gymnasium as gym
import numpy as np

from rl_toolkit.envs.kinds import Env, Info, Raw, Wrapper
from rl_toolkit.errors import require
from rl_toolkit.storage.archive import Document


def register(env_id: str) -> None:
    if env_id.startswith("ALE/"):
        ale = require("ale_py", "atari", "Atari")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        require("cv2", "atari", "Atari's preprocessing")
    elif env_id.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gym.registry:
        require("minatar.gym", "minatar", "MinAtar").register_envs()


def make(env_id: str, kwargs: Document) -> Env:
    if env_id.startswith("MinAtar/"):
        kwargs = {"max_episode_steps": 27_000, **kwargs}
        return SeededMinAtar(gym.make(env_id, **kwargs))
    if not env_id.startswith("ALE/") or kwargs.get("obs_type") == "ram":
        return gym.make(env_id, **kwargs)
    # As Machado et al. (2018) advise: sticky actions, and episodes that are whole games.
    kwargs = {"obs_type": "grayscale"} | kwargs
    skip, limit = kwargs.pop("frameskip", 4), kwargs.pop("max_episode_steps", 27_000)
    env = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1, **kwargs), frame_skip=skip)
    return gym.wrappers.TimeLimit(gym.wrappers.FrameStackObservation(env, 4), limit)


class SeededMinAtar(Wrapper, gym.utils.RecordConstructorArgs):
    """Makes an episode follow from `np_random` alone.

    MinAtar has a generator of its own, and carries its sticky action across a reset.
    """

    def __init__(self, env: Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        inner: Any = self.unwrapped
        gym.Env.reset(inner, seed=seed)
        inner.game.seed(int(self.np_random.integers(2**32)))
        inner.game.last_action = 0
        return self.env.reset(options=options)

    def render(self) -> Raw:
        frame: Raw = self.env.render()
        if not isinstance(frame, np.ndarray):
            return frame
        return (frame * 255).astype(np.uint8).repeat(16, 0).repeat(16, 1)
