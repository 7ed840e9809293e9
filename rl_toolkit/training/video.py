"""Films an agent."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.envs.blueprints import Blueprint
from rl_toolkit.errors import InputError, import_optional
from rl_toolkit.storage.atomic import PathLike, atomic_path
from rl_toolkit.training.playing import Match

MAX_FRAMES = 2000
_GIF_RATE = 25  # Viewers slow down GIFs that are much faster.


@contextmanager
def _offscreen() -> Iterator[None]:
    """Filming needs no screen or sound, and SDL complains where it looks for them in vain."""
    unset = {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - os.environ.keys()
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def film(
    agent: DQNAgent,
    plan: Blueprint,
    path: PathLike,
    seed: int,
    max_steps: int | None,
    epsilon: float,
    opponent: DQNAgent | None,
) -> None:
    """Write one episode, up to MAX_FRAMES steps of it, as a GIF or an MP4."""
    form = Path(path).suffix.lower()
    if form not in (".gif", ".mp4"):
        raise InputError(f"A video's name must end in .gif or .mp4, but got '{path}'.")
    imageio = import_optional("imageio.v2", "video", "A video")
    import_optional("pygame", "video", "Rendering")
    with _offscreen(), closing(plan(render_mode="rgb_array")) as env, atomic_path(path) as partial:
        rate = env.metadata.get("render_fps") or 30
        skip = -(-rate // _GIF_RATE) if form == ".gif" else 1
        options: dict[str, float] = (
            {"duration": 1000 * skip / rate, "loop": 0}
            if form == ".gif"
            else {"fps": rate, "macro_block_size": 2}
        )
        with imageio.get_writer(partial, **options) as writer:
            steps = iter(range(MAX_FRAMES))

            def shoot() -> None:
                if next(steps) % skip == 0:
                    if not isinstance(frame := env.render(), np.ndarray):
                        raise InputError(
                            "The environment's `render` gives no image in mode 'rgb_array'."
                        )
                    writer.append_data(frame)

            cap = min(max_steps or MAX_FRAMES, MAX_FRAMES)
            match = Match(
                seeds=[seed], max_steps=cap, epsilon=epsilon, before_step=shoot, opponent=opponent
            )
            match.play(agent, env)
