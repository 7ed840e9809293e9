"""One call of `Trainer.run`: the loop, and its pauses to evaluate, log and save."""

import datetime
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rl_toolkit.autodiff.routines import Routine
from rl_toolkit.envs import infos
from rl_toolkit.errors import DivergenceError, InputError
from rl_toolkit.evaluation.evaluate import Evaluation
from rl_toolkit.evaluation.rollout import Step
from rl_toolkit.progress import Status
from rl_toolkit.recipes.config import criterion_of
from rl_toolkit.training.builder import Components
from rl_toolkit.training.checkpointer import Checkpointer
from rl_toolkit.training.collectors.base import Episode, present_steps
from rl_toolkit.training.loop import Listeners, training_loop

Hooks = Callable[[str], list[Callable[..., None]]]
"""From a hook's name to the callbacks' functions for it, which have the trainer already."""


class _Halted(Exception):  # noqa: N818
    """Abandons an evaluation. It is still due, so it is done when the run goes on."""


class TrainingSession:
    def __init__(self, parts: Components, checkpointer: Checkpointer | None, hooks: Hooks) -> None:
        self._parts, self._checkpointer, self._hooks = parts, checkpointer, hooks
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
        with deferring_signals(self.halt) as self._signals:
            if not parts.finished:
                parts.logger.warn_if_decayed(parts.agent.optimizer)
            parts.logger.start_clock()
            try:
                self._notify("on_start")
                self._advance_and_save(stop)
            finally:
                parts.logger.seconds()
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
        self._steps = present_steps(self._parts.collector)

    def _hear(self) -> None:
        episodes, selector = self._count_episodes(), self._parts.selector
        for step in self._steps:
            self._call_all(self._on_step, step)
        for episode in episodes:
            self._call_all(self._on_episode_end, episode)
        if episodes and selector.takes_turns and selector.is_ready(self._parts.collector):
            self._loop.leave()

    def _count_episodes(self) -> list[Episode]:
        parts = self._parts
        ended = parts.collector.take_episodes()
        for step, episode in ended:
            parts.logger.add_episode(episode)
            parts.diagnostics.add_episode(episode, learned=step > parts.learner.first_round)
        return [episode for _, episode in ended]

    def _advance(self, stop: int) -> None:
        parts, checkpointer = self._parts, self._checkpointer
        if not self._train_until(0):  # This makes up for what an error or an interrupt left undone.
            return
        self._observe()
        while (start := parts.step) < stop and not (self._halted or parts.selector.solved):
            if parts.collector.needs_reset:
                parts.collector.restart()
                parts.writer.cut()
            if not self._train_until(self._next_pause(stop)):
                return
            self._observe()
            if time.perf_counter() > self._deadline:
                self.halt()
            if (
                checkpointer
                and parts.step < stop
                and checkpointer.checkpoints.is_due(start, parts.step)
            ):
                checkpointer.save()

    def _train_until(self, pause: int) -> bool:
        """Or to an earlier step. False if a signal has cut a long round of updates short."""
        current = self._parts.collector.current
        try:
            current.pause_at(pause)
            while not self._loop.run():
                current.pause_at(0)
                if self._signals:
                    return self._loop.run()
            return True
        except Exception as error:
            self._parts.collector.recover(error)
            raise
        finally:
            self._count_episodes()
            self._parts.agent.device.raise_deferred()

    def _next_pause(self, stop: int) -> int:
        """The next step at which more than collecting and learning may be due."""
        parts, step = self._parts, self._parts.step
        steps: list[float] = [stop, parts.logger.due, parts.explorer.draws.reach_from(step)]
        if parts.selector.due > step:  # Or else it waits for an episode to end.
            steps.append(parts.selector.due)
        if self._checkpointer:
            steps.append(self._checkpointer.checkpoints.next_after(step))
        # Compiled steps pause unasked, but nothing says how long those in Python may take.
        if self._checkpointer and not parts.collector.is_compiled:
            steps.append(step + 100 * parts.collector.current.n_envs)
        if parts.plan.config.time_budget and not parts.collector.is_compiled:
            steps.append(step + 10)
        return int(min(steps))

    def _advance_and_save(self, stop: int) -> None:
        """Whatever ends the loop, save the run as it stood after its last whole step."""
        parts, checkpointer, before = self._parts, self._checkpointer, self._extent()
        try:
            self._advance(stop)
        except (Exception, KeyboardInterrupt) as error:
            # A second Ctrl-C may come in the middle of a step, where nothing can be trusted.
            mid_step = self._signals and isinstance(error, KeyboardInterrupt)
            parts.collector.needs_reset |= bool(mid_step)
            if parts.step > self._first_step and not mid_step:
                self._save_after(error)
            if self._signals and isinstance(error, Exception):
                return  # The signal also reached the environment's workers, and ended them.
            if isinstance(error, DivergenceError):
                error.args = (
                    f"At step {parts.step}: {error} The agent keeps its last good weights.",
                )
            raise
        if checkpointer and (self._extent() != before or not parts.step):
            checkpointer.save()
        elif checkpointer:
            checkpointer.repair()

    def _extent(self) -> tuple[int, int, int]:
        parts = self._parts
        return parts.step, int(parts.learner.counters.updates), len(parts.logger.history)

    def _save_after(self, error: BaseException) -> None:
        try:
            if self._checkpointer:
                self._checkpointer.save()
        except OSError as second:
            error.add_note(f"The run could not be saved; its last checkpoint stands: {second}")

    def _observe(self) -> None:
        """Evaluate and log, if either is due."""
        parts, figures = self._parts, {}
        step, selector, logger = parts.step, parts.selector, parts.logger
        logged = bool(logger.history) and logger.history[-1]["step"] >= step
        ending = step >= parts.plan.steps and not logged
        if selector.is_ready(parts.collector) or (
            ending and (selector.best or step >= selector.due)
        ):
            if (evaluation := self._evaluate()) is None:
                return
            figures = logger.evaluation_figures(evaluation) | selector.figures
            self._require_criterion(evaluation)
            self._notify("on_evaluation", evaluation)
        if figures or ending or step >= logger.due:
            figures |= {
                "updates": int(parts.learner.counters.updates),
                "epsilon": parts.epsilon,
                "learning_rate": parts.agent.optimizer.lr,
            }
            parts.diagnostics.observe()
            logger.warn_if_endless(parts.collector.longest_episode, ending)
            self._notify("on_log", logger.close_row(step, figures | parts.learner.log.averages()))

    def _evaluate(self) -> Evaluation | None:
        """None if it was abandoned."""
        parts, evaluation = self._parts, None
        parts.collector.needs_reset |= parts.selector.takes_turns
        with suppress(_Halted):
            evaluation = parts.selector.evaluate(parts.step, self._check_halt)
        if parts.selector.takes_turns:
            parts.collector.take_back()
            parts.writer.cut()
        return evaluation

    def _require_criterion(self, evaluation: Evaluation) -> None:
        if select_by := self._parts.plan.config.select_by:
            key, last = criterion_of(select_by).key, evaluation.infos[-1]
            known = self._parts.logger.has_seen(key) or infos.means(evaluation.infos, [key])
            if not known and key != infos.SUCCESS:  # That may be given only on success.
                raise InputError(
                    f"`select_by` cannot choose an agent. {infos.missing_key_message(key, last)}"
                )

    def _check_halt(self) -> None:
        # One that comes first is finished, or a short budget would never get past it.
        late = self._parts.step > self._first_step and time.perf_counter() > self._deadline
        if self._signals or late:
            self.halt()
            raise _Halted

    def _notify(self, hook: str, *arguments: object) -> None:
        self._call_all(self._hooks(hook), *arguments)

    def _call_all(self, functions: list[Callable[..., None]], *arguments: object) -> None:
        collector = self._parts.collector
        for function in functions:
            collector.lend()
            try:
                function(*arguments)
            finally:
                collector.reclaim()
            if collector.needs_reset:
                self._loop.leave()


@contextmanager
def deferring_signals(on_signal: Callable[[], None]) -> Iterator[list[int]]:
    """Gives the list of signals so far. A second Ctrl-C interrupts at once, for a stuck step."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        on_signal()

    # A shell starts background jobs with SIGINT ignored, but `kill -INT` should still save them.
    usual = (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler)
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) in usual:
                before[number] = signal.signal(number, handle)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class TrainingStatus:
    def __init__(self, parts: Components) -> None:
        self._parts, self._first, self._began = parts, parts.step, time.monotonic()

    def __call__(self) -> Status:
        parts = self._parts
        step, steps, history = parts.step, parts.plan.steps, parts.logger.history
        done, place = min(step / max(steps, 1), 1), f"{step:,}/{steps:,}"
        if match := parts.selector.match:
            return Status(done, f"{place}  {match.status('evaluating').text}")
        rate = (step - self._first) / max(time.monotonic() - self._began, 1e-9)
        returns = (row["episode_return"] for row in reversed(history) if "episode_return" in row)
        recent = next((f"{x:.4g}" for x in returns), "-")
        left = datetime.timedelta(seconds=round(max(steps - step, 0) / rate)) if rate else "?"
        return Status(done, f"{place}  {rate:,.0f} steps/s  return {recent}  {left} left")
