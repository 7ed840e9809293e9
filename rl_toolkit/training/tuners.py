"""The interface of parts that change how a run learns, judging by its episodes so far."""

from typing import Protocol

import numpy as np

from rl_toolkit.program.ir import Array
from rl_toolkit.recipes.horizon import EpisodeRewards
from rl_toolkit.replay.writer import Writer
from rl_toolkit.runs.metrics import MetricsRow
from rl_toolkit.storage.archive import Document

FEWEST_EPISODES = 3  # A tuner waits for so many, before it judges anything.
_WINDOWS, _SHORTEST_WINDOW = 20, 1000
_MOST_ROWS = 300_000


class Tuner(Protocol):
    """Looks at the run at fixed steps, so that neither pauses nor resuming change its decisions.

    Attributes:
        due: The step of its next look, or infinity once it has finished.
    """

    due: float

    def adjust(self, step: int) -> bool:
        """Take the look that is due. Return whether the training loop must be built again."""

    def metrics(self) -> MetricsRow: ...

    def state_dict(self) -> Document: ...

    def load_state_dict(self, state: Document, /) -> None: ...


def end_of_window(step: int, steps: int) -> int:
    """Return the next step at which a twentieth of a run of `steps` steps ends."""
    window = max(steps // _WINDOWS, _SHORTEST_WINDOW)
    return (step // window + 1) * window


def stored_episodes(writer: Writer) -> tuple[EpisodeRewards, Array]:
    """Return the newest whole episodes in replay, and the number of each one's last transition."""
    storage = writer.storage
    numbers = np.arange((newest := storage.stored[-_MOST_ROWS:]).start, newest.stop)
    previous, following, reward, terminated = (
        storage.array(name)[numbers % storage.capacity]
        for name in ("previous", "next", "reward", "terminated")
    )
    # Each pass doubles the distance that the links span, until they reach the episodes' starts.
    time = (previous >= numbers[:1]).astype(int)
    start = np.where(time, previous, numbers) - numbers[:1]
    while (start != start[start]).any():
        time, start = time + time[start], start[start]
    is_last = (following < 0) & (previous[start] < 0) & ~np.isin(numbers, writer.latest.numpy())
    episode_from = np.full(len(numbers), -1)
    episode_from[start[is_last]] = np.arange(is_last.sum())
    kept = (episode := episode_from[start]) >= 0
    found = EpisodeRewards(reward[kept], episode[kept], time[kept], terminated[is_last])
    return found, numbers[is_last]
