"""One call of `Trainer.run`: the loop, and its pauses to evaluate, log and save."""

import functools
import math
import time
from collections.abc import Callable
from contextlib import suppress

from rl_toolkit.autodiff.routines import Routine
from rl_toolkit.envs import infos
from rl_toolkit.errors import DivergenceError, InputError
from rl_toolkit.runs.config import criterion_of
from rl_toolkit.training import interrupts
from rl_toolkit.training.assemble import Parts
from rl_toolkit.training.evaluation import Evaluation
from rl_toolkit.training.keeping import Keeper
from rl_toolkit.training.loop import Listeners, training_loop
from rl_toolkit.training.sources.base import Episode
from rl_toolkit.training.steps import Step, present_steps

Hooks = Callable[[str], list[Callable[..., None]]]
"""From a hook's name to the callbacks' functions for it, which have the trainer already."""


class _Halted(Exception):  # noqa: N818
    """Abandons an evaluation. It is still due, so it is done when the run goes on."""


class Stretch:
    def __init__(self, parts: Parts, keeper: Keeper | None, hooks: Hooks) -> None:
        self._parts, self._keeper, self._hooks = parts, keeper, hooks
        self._signals: list[int] = []
        self._deadline = time.perf_counter() + (parts.plan.config.time_budget or math.inf)
        self._first_step = parts.step
        self._halted = False
        parts.follow_agent()
        self._on_step, self._steps = hooks("on_step"), list[Step]()
        self._on_episode_end = hooks("on_episode_end")
        self._loop = training_loop(parts, self._listeners())

    def halt(self) -> None:
        self._halted = True
        self._loop.leave()

    def run(self, stop: int) -> None:
        parts = self._parts
        with interrupts.deferred(self.halt) as self._signals:
            if not parts.finished:
                parts.monitor.warn_if_decayed(parts.agent.optimizer)
            parts.monitor.start_clock()
            try:
                self._notify("on_start")
                self._advance_and_save(stop)
            finally:
                parts.monitor.seconds()
                self._notify("on_end")
                self._loop = Routine([])  # It refers to this, which would keep the trainer alive.
        if self._signals:
            raise KeyboardInterrupt

    def _listeners(self) -> Listeners:
        on_update = self._hooks("on_update")
        at_once = (self._on_episode_end or self._parts.selector.takes_turns) and not self._on_step
        return Listeners(
            before_storing=[self._note_steps] if self._on_step else [],
            after_episodes=[self._hear] if at_once else [],
            after_step=[self._hear] if self._on_step else [],
            on_update=functools.partial(self._call_all, on_update) if on_update else None,
        )

    def _note_steps(self) -> None:
        self._steps = present_steps(self._parts.source)

    def _hear(self) -> None:
        episodes, selector = self._count_episodes(), self._parts.selector
        for step in self._steps:
            self._call_all(self._on_step, step)
        for episode in episodes:
            self._call_all(self._on_episode_end, episode)
        if episodes and selector.takes_turns and selector.is_ready(self._parts.source):
            self._loop.leave()

    def _count_episodes(self) -> list[Episode]:
        parts = self._parts
        ended = parts.source.take_episodes()
        for step, episode in ended:
            parts.monitor.add_episode(episode)
            parts.vitals.add_episode(episode, learned=step > parts.learner.first_round)
        return [episode for _, episode in ended]

    def _advance(self, stop: int) -> None:
        parts, keeper = self._parts, self._keeper
        if not self._train_until(0):  # This makes up for what an error or an interrupt left undone.
            return
        self._observe()
        while (start := parts.step) < stop and not (self._halted or parts.selector.solved):
            if parts.source.disturbed:
                parts.source.restart()
                parts.writer.cut()
            if not self._train_until(self._next_pause(stop)):
                return
            self._observe()
            if time.perf_counter() > self._deadline:
                self.halt()
            if keeper and parts.step < stop and keeper.checkpoints.is_due(start, parts.step):
                keeper.save()

    def _train_until(self, pause: int) -> bool:
        """Or to an earlier step. False if a signal has cut a long round of updates short."""
        now = self._parts.source.now
        try:
            now.pause_at(pause)
            while not self._loop.run():
                now.pause_at(0)
                if self._signals:
                    return self._loop.run()
            return True
        except Exception as error:
            self._parts.source.recover(error)
            raise
        finally:
            self._count_episodes()
            self._parts.agent.device.raise_deferred()

    def _next_pause(self, stop: int) -> int:
        """The next step at which more than collecting and learning may be due."""
        parts, step = self._parts, self._parts.step
        steps: list[float] = [stop, parts.monitor.due, parts.explorer.draws.reach_from(step)]
        if parts.selector.due > step:  # Or else it waits for an episode to end.
            steps.append(parts.selector.due)
        if self._keeper:
            steps.append(self._keeper.checkpoints.next_after(step))
        # Compiled steps pause unasked, but nothing says how long those in Python may take.
        if self._keeper and not parts.source.is_compiled:
            steps.append(step + 100 * parts.source.now.lanes)
        if parts.plan.config.time_budget and not parts.source.is_compiled:
            steps.append(step + 10)
        return int(min(steps))

    def _advance_and_save(self, stop: int) -> None:
        """Whatever ends the loop, save the run as it stood after its last whole step."""
        parts, keeper, before = self._parts, self._keeper, self._extent()
        try:
            self._advance(stop)
        except (Exception, KeyboardInterrupt) as error:
            # A second Ctrl-C may come in the middle of a step, where nothing can be trusted.
            mid_step = self._signals and isinstance(error, KeyboardInterrupt)
            parts.source.disturbed |= bool(mid_step)
            if parts.step > self._first_step and not mid_step:
                self._save_after(error)
            if self._signals and isinstance(error, Exception):
                return  # The signal also reached the environment's workers, and ended them.
            if isinstance(error, DivergenceError):
                error.args = (
                    f"At step {parts.step}: {error} The agent keeps its last good weights.",
                )
            raise
        if keeper and (self._extent() != before or not parts.step):
            keeper.save()
        elif keeper:
            keeper.repair()

    def _extent(self) -> tuple[int, int, int]:
        parts = self._parts
        return parts.step, int(parts.learner.counters.updates), len(parts.monitor.history)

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
            figures = monitor.evaluation_figures(evaluation) | selector.figures
            self._require_criterion(evaluation)
            self._notify("on_evaluation", evaluation)
        if figures or ending or step >= monitor.due:
            figures |= {
                "updates": int(parts.learner.counters.updates),
                "epsilon": parts.epsilon,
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
        late = self._parts.step > self._first_step and time.perf_counter() > self._deadline
        if self._signals or late:
            self.halt()
            raise _Halted

    def _notify(self, hook: str, *arguments: object) -> None:
        self._call_all(self._hooks(hook), *arguments)

    def _call_all(self, functions: list[Callable[..., None]], *arguments: object) -> None:
        source = self._parts.source
        for function in functions:
            source.lend()
            try:
                function(*arguments)
            finally:
                source.reclaim()
            if source.disturbed:
                self._loop.leave()
