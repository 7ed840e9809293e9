"""The training loop."""

from collections.abc import Sequence
from typing import Protocol

from rl_toolkit.replay.writers import VectorWriter, Writer
from rl_toolkit.training.exploration import Explorer
from rl_toolkit.training.learners.base import Learner, OnUpdate
from rl_toolkit.training.sources.base import Episode, Source
from rl_toolkit.training.steps import Step, steps_of


class Watcher(Protocol):
    """Hears what happens in the loop, and may pause it."""

    pausing: bool
    wants_steps: bool
    on_update: OnUpdate

    def hear(self, steps: Sequence[Step], episodes: Sequence[Episode]) -> None: ...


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
    while now.count < stop and not watcher.pausing:
        if source.disturbed:
            source.restart()
            writer.cut()

        action = explorer.act(now)
        transition = source.step(action)
        writer.write(transition, explorer.explored)
        steps = steps_of(transition, now) if watcher.wants_steps else ()
        if (episodes := source.advance()) or steps:
            watcher.hear(steps, episodes)

        if now.count >= learner.due:
            learner.sync(now.count)  # First, so that updates at this step see the new target.
            learner.learn(now.count, watcher.on_update)
