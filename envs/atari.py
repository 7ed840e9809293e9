"""Creates Atari and MinAtar games with their standard preprocessing. Both are optional."""

import importlib
import re
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rl_toolkit.envs.registry import entry_module
from rl_toolkit.envs.types import AnyEnv, Env, Info, Raw, Wrapper
from rl_toolkit.errors import import_optional
from rl_toolkit.program.ir import Array
from rl_toolkit.storage.archive import Document

LEGACY_ID = re.compile(r"[A-Z]\w+NoFrameskip-v[04]")


def register(env_id: str) -> None:
    """Import the package that registers `env_id`, if that may be an Atari or MinAtar id."""
    if env_id.startswith("MinAtar/"):
        if "MinAtar/Breakout-v0" not in gym.registry:
            import_optional("minatar.gym", "minatar", "MinAtar").register_envs()
    elif env_id.startswith("ALE/") or LEGACY_ID.fullmatch(env_id):
        import_optional("ale_py", "atari", "Atari")
    elif env_id not in gym.registry and re.fullmatch(r"[A-Z]\w+-v[04]", env_id):
        with suppress(ImportError):
            importlib.import_module("ale_py")


def family(spec: EnvSpec | None) -> str | None:
    package = entry_module(spec).partition(".")[0] if spec else ""
    return {"ale_py": "ALE", "minatar": "MinAtar"}.get(package)


def is_atari(env: AnyEnv) -> bool:
    """Return whether `env` is an Atari game from ale-py or EnvPool, alone or as a vector."""
    inner = env.unwrapped
    if isinstance(inner, gym.vector.SyncVectorEnv):
        return is_atari(inner.envs[0])
    return any(x.__name__.startswith("Atari") for x in type(inner).__mro__)


def make(env_id: str, kwargs: Document, *, raw_frames: bool) -> Env:
    spec = gym.registry[env_id]
    if env_id.startswith("MinAtar/"):
        kwargs = {"max_episode_steps": 27_000, **kwargs}
        return SeededMinAtar(gym.make(env_id, **kwargs))
    if family(spec) != "ALE":
        return gym.make(env_id, **kwargs)
    ale = import_optional("ale_py", "atari", "Atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    if raw_frames or (spec.kwargs | kwargs).get("obs_type") == "ram":
        return gym.make(env_id, **kwargs)
    import_optional("cv2", "atari", "Atari's preprocessing")
    # Episodes are whole games, as Machado et al. (2018) advise. The id sets the sticky actions.
    kwargs = {"obs_type": "ram"} | kwargs
    skip, limit = kwargs.pop("frameskip", 4), kwargs.pop("max_episode_steps", 27_000)
    game = gym.make(env_id, max_episode_steps=-1, frameskip=1, **kwargs)
    env = ScreenPreprocessing(game, frame_skip=skip)
    return gym.wrappers.TimeLimit(gym.wrappers.FrameStackObservation(env, 4), limit)


class ScreenPreprocessing(gym.wrappers.AtariPreprocessing):
    """Gymnasium's preprocessing, for a game with any `obs_type`.

    It reads the screen from the emulator and drops the game's own observations. So the game may as
    well give its RAM, instead of converting each skipped frame to an image.
    """

    def __init__(self, env: Env, **options: Any) -> None:
        super().__init__(env, **options)
        self.obs_buffer = [np.empty(self.ale.getScreenDims(), np.uint8) for _ in range(2)]


class StallDetector:
    """Notices a game that waits for FIRE, which would run to its limit of 27,000 steps."""

    PATIENCE = 500

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._idle = 0

    def observe(self, screen: Array, reward: float) -> bool:
        """Return whether neither a reward nor a new screen has come for `PATIENCE` steps."""
        mark = hash((screen[-1] if screen.ndim == 3 and len(screen) <= 4 else screen).tobytes())
        self._idle = self._idle + 1 if mark in self._seen and not reward else 0
        self._seen.add(mark)
        return self._idle >= self.PATIENCE


class SeededMinAtar(Wrapper, gym.utils.RecordConstructorArgs):
    """Makes a MinAtar episode depend on `np_random` alone.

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
