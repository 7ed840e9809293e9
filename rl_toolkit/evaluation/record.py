"""Records a policy's episodes as a dataset or as a video."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.datasets.dataset import Dataset, dataset_of
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.minari import RawEpisode, from_episodes
from rl_toolkit.envs.actions import action_codec, spaces_of
from rl_toolkit.envs.codecs.continuous import discrete_part
from rl_toolkit.envs.factory import EnvFactory, opened_env
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import EnvLike
from rl_toolkit.errors import InputError, import_optional
from rl_toolkit.evaluation.evaluate import evaluate
from rl_toolkit.evaluation.policies import PolicyLike, branching_of
from rl_toolkit.evaluation.rollout import Rollouts, Step
from rl_toolkit.storage.atomic import PathLike, atomic_path


def record(
    policy: PolicyLike,
    env: EnvLike,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    *,
    epsilon: float = 0.0,
    progress: bool | None = None,
) -> Dataset:
    """Play the same episodes as `evaluate`, and return their transitions as a `Dataset`.

    Args:
        policy: An agent, or a function from `(obs, mask)` to an action.
        env: An environment, an id or a factory.
        episodes: The number of episodes to play.
        seed: The seed of the episodes.
        max_steps: The length at which an episode is truncated, by default the time limit.
        epsilon: The probability of a random action.
        progress: Whether to show progress. By default it is shown on a terminal or in a notebook.
    """
    recorder = EpisodeRecorder()
    with opened_env(env) as made:
        spaces = spaces_of(made)
        require_fixed_columns(policy, spaces, "A dataset")
        arguments = policy, made, episodes, seed, max_steps
        evaluate(*arguments, epsilon=epsilon, on_step=recorder.add, progress=progress)
    return dataset_of(recorder.episodes(spaces, branching_of(policy)))


def require_fixed_columns(policy: PolicyLike, spaces: Spaces | None, what: str) -> None:
    """Raise for a team or a set, in which a position does not always mean the same."""
    own = policy.spec.spaces if isinstance(policy, Agent) else None
    for space in (x.observations for x in (own, spaces) if x):
        if space.players or space.has_sets:
            kind = (
                "are those of a team" if space.players else "have a set, whose rows have no order"
            )
            raise InputError(f"{what} needs observations of fixed columns, but these {kind}.")


class EpisodeRecorder:
    """Gathers the steps of any number of sub-environments into episodes."""

    def __init__(self) -> None:
        self._begun: list[list[Step]] = []
        self._latest: dict[int, list[Step]] = {}

    def add(self, step: Step) -> None:
        if step.time == 0:
            self._latest[step.lane] = []
            self._begun.append(self._latest[step.lane])
        # To save memory, keep each observation only once, and drop `info`.
        self._latest[step.lane].append(replace(step, obs=None if step.time else step.obs, info={}))

    def episodes(self, spaces: Spaces, branching: bool | None) -> EpisodeData:
        return from_episodes((_as_episode(x, spaces, branching) for x in self._begun), spaces)


def _as_episode(steps: list[Step], spaces: Spaces, branching: bool | None) -> RawEpisode:
    space, actions = spaces.observations, action_codec(spaces.actions, branching)
    states = map(space.split, [steps[0].obs, *(x.next_obs for x in steps)])
    taken, mask = (spaces.actions.split(x.action, "an action") for x in steps), None
    if steps[0].mask is not None and (discrete := discrete_part(actions)):
        masks = np.array([steps[0].mask, *(x.next_mask for x in steps)])
        mask = tuple(np.split(masks, np.cumsum(discrete.branches)[:-1], 1))
    return RawEpisode(
        obs=space.join(map(np.array, zip(*states, strict=True))),
        mask=mask,
        action=spaces.actions.join(map(np.array, zip(*taken, strict=True))),
        reward=np.array([x.reward for x in steps]),
        terminated=steps[-1].terminated,
    )


MAX_FRAMES = 2000
_GIF_RATE = 25  # Viewers slow down GIFs that are much faster.


@contextmanager
def _offscreen() -> Iterator[None]:
    """Use SDL's dummy drivers in the block, since recording needs no screen or sound."""
    unset = {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - os.environ.keys()
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def record_video(
    agent: Agent,
    make: EnvFactory,
    path: PathLike,
    seed: int,
    max_steps: int | None,
    epsilon: float,
    opponent: Agent | None,
) -> None:
    """Write one episode, up to MAX_FRAMES steps of it, as a GIF or an MP4."""
    form = Path(path).suffix.lower()
    if form not in (".gif", ".mp4"):
        raise InputError(f"A video's name must end in .gif or .mp4, but got '{path}'.")
    imageio = import_optional("imageio.v2", "video", "A video")
    import_optional("pygame", "video", "Rendering")
    with _offscreen(), closing(make(render_mode="rgb_array")) as env, atomic_path(path) as partial:
        rate = env.metadata.get("render_fps") or 30
        skip = -(-rate // _GIF_RATE) if form == ".gif" else 1
        gif = {"duration": 1000 * skip / rate, "loop": 0}
        mp4 = {"fps": rate, "macro_block_size": 2, "ffmpeg_log_level": "error"}
        with imageio.get_writer(partial, **(gif if form == ".gif" else mp4)) as writer:
            steps = iter(range(MAX_FRAMES))

            def add_frame() -> None:
                if next(steps) % skip == 0:
                    if not isinstance(frame := env.render(), np.ndarray):
                        raise InputError(
                            "The environment's `render` gives no image in mode 'rgb_array'."
                        )
                    writer.append_data(frame)

            cap = min(max_steps or MAX_FRAMES, MAX_FRAMES)
            rollouts = Rollouts(
                seeds=[seed],
                max_steps=cap,
                epsilon=epsilon,
                before_step=add_frame,
                opponent=opponent,
            )
            rollouts.play(agent, env)
