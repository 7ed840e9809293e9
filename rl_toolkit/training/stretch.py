"""One call of `Trainer.run`: the loop, and its pauses to evaluate, log and save."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from rl_toolkit.envs import infos
from rl_toolkit.errors import DivergenceError, InputError
from rl_toolkit.runs.config import criterion_of
from rl_toolkit.training import interrupts
from rl_toolkit.training.assemble import Parts
from rl_toolkit.training.evaluation import Evaluation
from rl_toolkit.training.keeping import Keeper
from rl_toolkit.training.learners.base import OnUpdate
from rl_toolkit.training.loop import train_until
from rl_toolkit.training.sources.base import Episode, Source
from rl_toolkit.training.steps import Step

Hooks = Callable[[str], list[Callable[..., None]]]
"""From a hook's name to the callbacks' functions for it, which have the trainer already."""


class _Halted(Exception):  # noqa: N818
    """Abandons an evaluation. It is still due, so it is done when the run goes on."""


class Stretch:
    def __init__(self, parts: Parts, keeper: Keeper | None, hooks: Hooks) -> None:
        self._parts, self._keeper, self._hooks = parts, keeper, hooks
        self._signals: list[int] = []
        self._deadline = time.monotonic() + (parts.plan.config.time_budget or math.inf)
        self._first_step = parts.step
        self.halted = self.pausing = False
        self._on_step = hooks("on_step")
        self.wants_steps = bool(self._on_step)
        wanted = hooks("on_update")
        self.on_update: OnUpdate = (
            functools.partial(_call_all, parts.source, wanted) if wanted else None
        )

    def halt(self) -> None:
        self.halted = self.pausing = True

    def hear(self, steps: Sequence[Step], episodes: Sequence[Episode]) -> None:
        parts = self._parts
        for episode in episodes:
            parts.monitor.add_episode(episode)
            parts.vitals.add_episode(episode, parts.learner.updates)
        if episodes:
            parts.explorer.hear(episodes, parts.step)
        for step in steps:
            _call_all(parts.source, self._on_step, step)
        for episode in episodes:
            self._notify("on_episode_end", episode)
        if episodes and parts.selector.takes_turns and parts.selector.is_ready(parts.source):
            self.pausing = True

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
            self.pausing = False
            self._observe()
            if time.monotonic() > self._deadline:
                self.halt()
            if keeper and parts.step < stop and keeper.checkpoints.is_due(start, parts.step):
                keeper.save()

    def _next_pause(self, stop: int) -> int:
        """The next step at which more than collecting and learning may be due."""
        parts, step = self._parts, self._parts.step
        steps: list[float] = [stop, parts.monitor.due]
        if parts.selector.due > step:  # Or else it waits for an episode to end.
            steps.append(parts.selector.due)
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
        if selector.is_ready(parts.source) or (ending and (selector.best or step >= selector.due)):
            if (evaluation := self._evaluate()) is None:
                return
            figures = monitor.evaluation_figures(evaluation)
            self._require_criterion(evaluation)
            self._notify("on_evaluation", evaluation)
        if figures or ending or step >= monitor.due:
            figures |= {
                "updates": parts.learner.updates,
                "epsilon": float(parts.explorer.strategy.epsilon(step)),
                "learning_rate": parts.agent.optimizer.lr,
            }
            parts.vitals.look()
            monitor.warn_if_endless(parts.source.longest_episode, ending)
            self._notify("on_log", monitor.close_row(step, figures | parts.learner.log.averages()))

    def _evaluate(self) -> Evaluation | None:
        """None if it was abandoned."""
        parts, evaluation = self._parts, None
        parts.source.disturbed |= parts.selector.takes_turns
        with suppress(_Halted):
            evaluation = parts.selector.evaluate(parts.step, self._check_halt)
        if parts.selector.takes_turns:
            parts.source.take_back()
            parts.writer.cut()
        return evaluation

    def _require_criterion(self, evaluation: Evaluation) -> None:
        if select_by := self._parts.plan.config.select_by:
            key, last = criterion_of(select_by).key, evaluation.infos[-1]
            known = self._parts.monitor.has_seen(key) or infos.means(evaluation.infos, [key])
            if not known and key != infos.SUCCESS:  # That may be given only on success.
                raise InputError(f"`select_by` cannot choose an agent. {infos.absence(key, last)}")

    def _check_halt(self) -> None:
        # One that comes first is finished, or a short budget would never get past it.
        late = self._parts.step > self._first_step and time.monotonic() > self._deadline
        if self._signals or late:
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
