"""One call of `Trainer.run`: the loop, and its pauses to evaluate, log and save."""

import functools
import math
import time
from collections.abc import Callable, Sequence

from rl_toolkit.errors import DivergenceError
from rl_toolkit.training import interrupts
from rl_toolkit.training.assemble import Parts
from rl_toolkit.training.keeping import Keeper
from rl_toolkit.training.learners.base import OnUpdate
from rl_toolkit.training.loop import train_until
from rl_toolkit.training.sources.base import Episode, Source

Hooks = Callable[[str], list[Callable[..., None]]]
"""From a hook's name to the callbacks' functions for it, which have the trainer already."""


class _Halted(Exception):  # noqa: N818
    """Abandons an evaluation. It is still due, so it is done when the run goes on."""


class Stretch:
    def __init__(self, parts: Parts, keeper: Keeper | None, hooks: Hooks) -> None:
        self._parts, self._keeper, self._hooks = parts, keeper, hooks
        self._signals: list[int] = []
        self._deadline = time.monotonic() + (parts.plan.config.time_budget or math.inf)
        self.halted = False
        wanted = hooks("on_update")
        self.on_update: OnUpdate = (
            functools.partial(_call_all, parts.source, wanted) if wanted else None
        )

    def halt(self) -> None:
        self.halted = True

    def on_episodes(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self._parts.monitor.add_episode(episode)
            self._notify("on_episode_end", episode)

    def run(self, stop: int) -> None:
        parts = self._parts
        with interrupts.deferred(self.halt) as self._signals:
            parts.learner.follow_agent()
            if not parts.finished:
                parts.monitor.warn_if_decayed(parts.agent.optimizer)
            parts.monitor.start_clock()
            try:
                self._notify("on_start")
                self._advance_and_save(stop)
            finally:
                parts.monitor.seconds()
                self._notify("on_end")
        if self._signals:
            raise KeyboardInterrupt

    def _advance(self, stop: int) -> None:
        parts, keeper = self._parts, self._keeper
        # What an error or an interrupt left undone comes first.
        parts.learner.sync(parts.step)
        parts.learner.learn(parts.step, self.on_update)
        self._observe()
        while (start := parts.step) < stop and not (self.halted or parts.selector.solved):
            pause = self._next_pause(stop)
            train_until(pause, parts.explorer, parts.source, parts.writer, parts.learner, self)
            self._observe()
            if time.monotonic() > self._deadline:
                self.halt()
            if keeper and parts.step < stop and keeper.checkpoints.is_due(start, parts.step):
                keeper.save()

    def _next_pause(self, stop: int) -> int:
        """The next step at which more than collecting and learning may be due."""
        parts, step = self._parts, self._parts.step
        steps = [stop, parts.monitor.due, parts.selector.due]
        if self._keeper:
            steps += [
                self._keeper.checkpoints.next_after(step),
                step + 100 * parts.source.now.lanes,
            ]
        if parts.plan.config.time_budget:
            steps.append(step + 10)
        return int(min(steps))

    def _advance_and_save(self, stop: int) -> None:
        """Whatever ends the loop, save the run as it stood after its last whole step."""
        parts, keeper = self._parts, self._keeper
        first_step, first_rows = parts.step, len(parts.monitor.history)
        try:
            self._advance(stop)
        except (Exception, KeyboardInterrupt) as error:
            # A second Ctrl-C may come in the middle of a step, where nothing can be trusted.
            mid_step = self._signals and isinstance(error, KeyboardInterrupt)
            if parts.step > first_step and not mid_step:
                self._save_after(error)
            if self._signals and isinstance(error, Exception):
                return  # The signal also reached the environment's workers, and ended them.
            if isinstance(error, DivergenceError):
                error.args = (
                    f"At step {parts.step}: {error} The agent keeps its last good weights.",
                )
            raise
        moved = parts.step > first_step or len(parts.monitor.history) > first_rows
        if keeper and (moved or not parts.step):
            keeper.save()
        elif keeper:
            keeper.repair()

    def _save_after(self, error: BaseException) -> None:
        try:
            if self._keeper:
                self._keeper.save()
        except OSError as second:
            error.add_note(f"The run could not be saved; its last checkpoint stands: {second}")

    def _observe(self) -> None:
        """Evaluate and log, if either is due."""
        parts, figures = self._parts, {}
        step, selector, monitor = parts.step, parts.selector, parts.monitor
        logged = bool(monitor.history) and monitor.history[-1]["step"] >= step
        ending = step >= parts.plan.steps and not logged
        if step >= selector.due or (ending and selector.best):
            try:
                evaluation = selector.evaluate(step, self._check_halt)
            except _Halted:
                return
            figures["eval_return"] = evaluation.mean
            self._notify("on_evaluation", evaluation)
        if figures or ending or step >= monitor.due:
            figures |= {
                "updates": parts.learner.updates,
                "epsilon": float(parts.explorer.strategy.epsilon(step)),
                "learning_rate": parts.agent.optimizer.lr,
            }
            monitor.warn_if_endless(parts.source.longest_episode, ending)
            self._notify("on_log", monitor.close_row(step, figures | parts.learner.log.averages()))

    def _check_halt(self) -> None:
        if self._signals or time.monotonic() > self._deadline:
            self.halt()
            raise _Halted

    def _notify(self, hook: str, *arguments: object) -> None:
        _call_all(self._parts.source, self._hooks(hook), *arguments)


def _call_all(source: Source, functions: list[Callable[..., None]], *arguments: object) -> None:
    for function in functions:
        source.lend()
        try:
            function(*arguments)
        finally:
            source.reclaim()
