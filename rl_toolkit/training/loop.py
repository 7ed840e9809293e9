"""The training loop."""

from collections.abc import Sequence
from typing import Protocol

from rl_toolkit.replay.writers import VectorWriter, Writer
from rl_toolkit.training.exploration import Explorer
from rl_toolkit.training.learners.base import Learner, OnUpdate
from rl_toolkit.training.sources.base import Episode, Source


class Watcher(Protocol):
    """Hears what happens in the loop, and may halt it."""

    halted: bool
    on_update: OnUpdate

    def on_episodes(self, episodes: Sequence[Episode]) -> None: ...


def train_until(
    stop: int,
    explorer: Explorer,
    source: Source,
    writer: Writer | VectorWriter,
    learner: Learner,
    watcher: Watcher,
) -> None:
    """Act, step and store; then sync and learn, when those are due."""
    now = source.now
    while now.count < stop and not watcher.halted:
        if source.disturbed:
            source.restart()
            writer.cut()

        action = explorer.act(now)
        transition = source.step(action)
        writer.write(transition)
        if episodes := source.advance():
            watcher.on_episodes(episodes)

        if now.count >= learner.due:
            learner.sync(now.count)  # First, so that updates at this step see the new target.
            learner.learn(now.count, watcher.on_update)
