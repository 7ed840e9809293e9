"""One call of `Trainer.run`: the loop, and its pauses to evaluate, log and save."""

import datetime
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from rl_toolkit.autodiff.routines import Routine
from rl_toolkit.envs import infos
from rl_toolkit.errors import DivergenceError, InputError
from rl_toolkit.evaluation.evaluate import Evaluation
from rl_toolkit.evaluation.rollout import Step
from rl_toolkit.progress import Status
from rl_toolkit.recipes.config import criterion_of
from rl_toolkit.training.checkpointer import Checkpointer
from rl_toolkit.training.collectors.base import Collector, Episode
from rl_toolkit.training.components import Components
from rl_toolkit.training.loop import LoopHooks, overlapped_loop, training_loop
from rl_toolkit.training.overlap import UpdateThread

# From a hook's name to the callbacks' methods of that name, with the trainer bound.
Hooks = Callable[[str], list[Callable[..., None]]]


class _Halted(Exception):  # noqa: N818
    """Abandons an evaluation. The evaluation stays due, and is made when the run continues."""


class TrainingSession:
    def __init__(
        self, components: Components, checkpointer: Checkpointer | None, hooks: Hooks
    ) -> None:
        self._run, self._checkpointer, self._hooks = components, checkpointer, hooks
        self._collector = components.collector
        self._signals: list[int] = []
        self._deadline = time.perf_counter() + (components.plan.config.time_budget or math.inf)
        self._first_step, self._started, self._halted = components.step, time.monotonic(), False
        self._on_step, self._on_episode_end = hooks("on_step"), hooks("on_episode_end")
        self._steps: list[Step] = []
        self._updates: UpdateThread | None = None
        self._loop = self._build_loop()

    def halt(self) -> None:
        self._halted = True
        self._loop.leave()

    def run(self, stop: int) -> None:
        metrics_logger = self._run.metrics_logger
        with deferring_signals(self.halt) as self._signals:
            if not self._run.finished:
                metrics_logger.warn_if_decayed(self._run.agent.optimizer)
            metrics_logger.start_clock()
            try:
                if not self._run.finished:
                    self._write_metrics()
                self._notify("on_start")
                self._train_and_save(stop)
            finally:
                if self._updates:
                    self._updates.close()
                self._updates = None
                metrics_logger.seconds()
                self._notify("on_end")
                self._loop = Routine([])  # The old loop's hooks would keep the trainer alive.
        if self._signals:
            raise KeyboardInterrupt

    def status(self) -> Status:
        """Return the text of the progress line."""
        step, steps, history = (
            self._run.step,
            self._run.plan.steps,
            self._run.metrics_logger.history,
        )
        done, position = min(step / max(steps, 1), 1), f"{step:,}/{steps:,}"
        if rollouts := self._run.selector.rollouts:
            return Status(done, f"{position}  {rollouts.status('evaluating').text}")
        rate = (step - self._first_step) / max(time.monotonic() - self._started, 1e-9)
        returns = (row["episode_return"] for row in reversed(history) if "episode_return" in row)
        recent = next((f"{x:.4g}" for x in returns), "-")
        left = datetime.timedelta(seconds=round(max(steps - step, 0) / rate)) if rate else "?"
        return Status(done, f"{position}  {rate:,.0f} steps/s  return {recent}  {left} left")

    def _build_loop(self) -> Routine:
        run = self._run
        run.follow_agent()
        intrinsic = run.directed.learner if run.directed else None
        hooks = self._loop_hooks()
        if not (run.overlap and run.collection):
            return training_loop(run.counter, run.collection, run.learner, hooks, intrinsic)
        self._updates = self._updates or UpdateThread(run.overlap, run.learner, hooks.on_update)
        return overlapped_loop(run.collection, self._updates, hooks, intrinsic)

    def _wait_for_updates(self) -> None:
        """Let any second thread finish. This must precede every use of the agent or its learner."""
        if self._updates:
            self._updates.wait()

    def _loop_hooks(self) -> LoopHooks:
        on_update = self._hooks("on_update")
        per_episode = (self._on_episode_end or self._run.selector.takes_turns) and not self._on_step
        return LoopHooks(
            before_store=[self._copy_steps] if self._on_step else [],
            after_episodes=[self._report_step] if per_episode else [],
            after_step=[self._report_step] if self._on_step else [],
            on_update=functools.partial(self._call_all, on_update) if on_update else None,
        )

    def _copy_steps(self) -> None:
        self._steps = cast(Collector, self._collector).current_steps()

    def _report_step(self) -> None:
        """Call the step and episode hooks, and pause if an evaluation is waiting for that."""
        episodes, selector = self._count_episodes(), self._run.selector
        for step in self._steps:
            self._call_all(self._on_step, step)
        for episode in episodes:
            self._call_all(self._on_episode_end, episode)
        if episodes and selector.takes_turns and selector.is_ready(self._run.step, self._collector):
            self._loop.leave()

    def _count_episodes(self) -> list[Episode]:
        ended = self._collector.take_episodes() if self._collector else []
        for step, episode in ended:
            self._run.metrics_logger.add_episode(episode)
            self._run.diagnostics.add_episode(episode, learned=step > self._run.learner.first_round)
        return [episode for _, episode in ended]

    def _train(self, stop: int) -> None:
        run, checkpointer = self._run, self._checkpointer
        # These finish what an error or an interrupt left undone.
        if self._updates and not self._updates.catch_up(lambda: self._signals):
            return
        if not self._train_until(0):
            return
        self._evaluate_and_log()
        while (start := run.step) < stop and not (self._halted or run.selector.solved):
            if run.collection and run.collection.collector.needs_reset:
                run.collection.collector.restart()
                run.collection.writer.end_episodes()
            if not self._train_until(self._next_pause(stop)):
                return
            self._evaluate_and_log()
            if time.perf_counter() > self._deadline:
                self.halt()
            if checkpointer and run.step < stop and checkpointer.is_due(start, run.step):
                self._wait_for_updates()
                checkpointer.save()

    def _train_until(self, pause: int) -> bool:
        """Run the loop until step `pause` or a stop request.

        Return False if a signal interrupted pending updates.
        """
        try:
            self._run.counter.pause_at(pause)
            while not self._loop.run():
                self._run.counter.pause_at(0)
                if self._signals:
                    return self._loop.run()
            return True
        except Exception as error:
            if self._collector:
                self._collector.on_error(error)
            raise
        finally:
            self._count_episodes()
            self._run.agent.device.raise_deferred()

    def _next_pause(self, stop: int) -> int:
        """Return the next step at which something besides collecting and learning may be due."""
        run, step = self._run, self._run.step
        steps: list[float] = [stop, run.metrics_logger.due]
        if run.selector.due > step:  # Otherwise the evaluation is waiting for an episode to end.
            steps.append(run.selector.due)
        steps += [tuner.due for tuner in run.tuners.values()]
        if self._checkpointer:
            steps.append(self._checkpointer.next_after(step))
        if run.collection:
            steps.append(run.collection.explorer.draw_from(step))
            # A compiled loop pauses by itself, but a step in Python may take any time.
            if self._checkpointer and not run.is_compiled:
                steps.append(step + 100 * run.collection.collector.current.n_envs)
            if run.plan.config.time_budget and not run.is_compiled:
                steps.append(step + 10)
        return int(min(steps))

    def _train_and_save(self, stop: int) -> None:
        """Train, then save the run as of its last complete step, however the loop ended."""
        run, checkpointer, before = self._run, self._checkpointer, self._progress()
        try:
            try:
                self._train(stop)
            finally:
                self._wait_for_updates()
        except (Exception, KeyboardInterrupt) as error:
            # A second Ctrl-C may come in the middle of a step, where no state can be trusted.
            mid_step = self._signals and isinstance(error, KeyboardInterrupt)
            if mid_step and self._collector:
                self._collector.needs_reset = True
            if checkpointer and run.step > self._first_step and not mid_step:
                try:
                    checkpointer.save()
                except OSError as second:
                    error.add_note(f"Saving failed, so the last checkpoint stands: {second}")
            if self._signals and isinstance(error, Exception):
                return  # The signal also reached the environment's workers, and ended them.
            if isinstance(error, DivergenceError):
                kept = "The agent keeps its last good weights."
                error.args = (f"At step {run.step}: {error} {kept}",)
            raise
        if checkpointer and (self._progress() != before or not run.step):
            checkpointer.save()
        elif checkpointer:
            checkpointer.repair()

    def _progress(self) -> tuple[int, int, int]:
        run = self._run
        return run.step, int(run.learner.counters.updates), len(run.metrics_logger.history)

    def _evaluate_and_log(self) -> None:
        """Evaluate the agent, write a row of metrics and consult the tuners, each if it is due."""
        run, row = self._run, {}
        step, selector, metrics_logger = run.step, run.selector, run.metrics_logger
        logged = bool(metrics_logger.history) and metrics_logger.history[-1]["step"] >= step
        ending = step >= run.plan.steps and not logged
        needs_final = ending and (selector.best or step >= selector.due)
        if needs_final or selector.is_ready(step, self._collector):
            if (evaluation := self._evaluate()) is None:
                return
            row = metrics_logger.evaluation_metrics(evaluation) | selector.extra_metrics
            self._require_criterion(evaluation)
            self._notify("on_evaluation", evaluation)
        if row or ending or step >= metrics_logger.due:
            self._wait_for_updates()
            row |= {"updates": int(run.learner.counters.updates), "epsilon": run.epsilon}
            row["learning_rate"] = run.agent.optimizer.lr
            for tuner in run.tuners.values():
                row |= tuner.metrics()
            run.diagnostics.scan_rewards()
            if self._collector:
                metrics_logger.warn_if_endless(self._collector.longest_episode, ending)
            self._notify(
                "on_log", metrics_logger.close_row(step, row | run.learner.metrics.take_means())
            )
            self._write_metrics()
        for tuner in run.tuners.values():
            if step >= tuner.due:
                self._wait_for_updates()
                if tuner.adjust(step):
                    self._loop = self._build_loop()

    def _write_metrics(self) -> None:
        if self._checkpointer:
            self._checkpointer.write_metrics()

    def _evaluate(self) -> Evaluation | None:
        """Evaluate the agent. Return None if a signal or the time budget interrupted that."""
        self._wait_for_updates()
        run, evaluation = self._run, None
        shared = run.collection if run.selector.takes_turns else None
        if shared:
            shared.collector.needs_reset = True
        with suppress(_Halted):
            evaluation = run.selector.evaluate(run.step, self._check_halt)
        if shared:
            shared.collector.resume_after_evaluation()
            shared.writer.end_episodes()
        return evaluation

    def _require_criterion(self, evaluation: Evaluation) -> None:
        if select_by := self._run.plan.config.select_by:
            key, last = criterion_of(select_by).key, evaluation.infos[-1]
            known = self._run.metrics_logger.has_seen(key) or infos.means(evaluation.infos, [key])
            if not known and key != infos.SUCCESS:  # That key may appear only on success.
                raise InputError(
                    f"`select_by` cannot choose an agent. {infos.missing_key_message(key, last)}"
                )

    def _check_halt(self) -> None:
        # An evaluation at the first step is finished, or a short budget would never get past it.
        late = self._run.step > self._first_step and time.perf_counter() > self._deadline
        if self._signals or late:
            self.halt()
            raise _Halted

    def _notify(self, hook: str, *arguments: object) -> None:
        self._call_all(self._hooks(hook), *arguments)

    def _call_all(self, functions: list[Callable[..., None]], *arguments: object) -> None:
        collector = self._collector
        for function in functions:
            self._wait_for_updates()
            if collector:
                collector.release_env()
            try:
                function(*arguments)
            finally:
                if collector:
                    collector.reclaim_env()
            if collector and collector.needs_reset:
                self._loop.leave()


@contextmanager
def deferring_signals(on_signal: Callable[[], None]) -> Iterator[list[int]]:
    """Turn Ctrl-C and SIGTERM into calls of `on_signal`, and yield the list of signals so far.

    A second Ctrl-C raises KeyboardInterrupt at once, in case a step is stuck.
    """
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
