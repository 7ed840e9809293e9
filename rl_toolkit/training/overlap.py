"""Makes the updates on a second thread while the environment steps, for the setting `overlap`.

A run is cut into windows of a fixed number of steps. During one window, a clone of the agent acts,
and the second thread makes the updates that came due in the window before. It reads only rows of
replay that were stored before the window began, and that the window does not overwrite. The two
threads thus share nothing that changes, so their timing cannot affect the result.
"""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.update import UpdateResult, polyak_update
from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.routines import LoopSteps, Routine
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.devices import CPU
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.replay.storage import Storage
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.learners.base import Learner, OnUpdate
from rl_toolkit.training.step_state import StepCounter, StepState

_SHORTEST_WINDOW = 20  # Handing over to the other thread would cost too much of a shorter one.


def window_size(train_freq: int, n_envs: int) -> int:
    """Return the steps in a window, so that all windows have about as many updates."""
    unit = math.ceil(train_freq / n_envs) * n_envs
    return math.ceil(_SHORTEST_WINDOW / unit) * unit


class Overlap:
    """The state that `overlap` adds to a run.

    Attributes:
        actor: The clone that acts. It gets the agent's weights when a window begins.
        counter: The learner's own count of steps, which runs up to the start of the window.
    """

    def __init__(self, agent: Agent, current: StepState, storage: Storage, train_freq: int) -> None:
        self.agent, self.actor, self.current, self.storage = agent, agent.clone(), current, storage
        self.window, self.counter = window_size(train_freq, current.n_envs), StepCounter()
        self._visible_until = storage.allow_hiding()

    def follow_agent(self) -> None:
        """Move the actor to the agent's device, and the count to that of the environment's."""
        self.actor.to(self.agent.device)
        self.counter.to(self.current.device)

    def state_dict(self) -> Document:
        return {
            "actor": self.actor.state_dict(),
            "count": self.counter.step,
            "window_start": self.counter.pause,
            "visible_until": self._visible_until.item(),
        }

    def load_state_dict(self, state: Document) -> None:
        self.actor.load_state_dict(state["actor"])
        self.counter.load_state_dict(state)
        self.counter.pause_at(state["window_start"])
        self._visible_until.assign(state["visible_until"])


class UpdateThread:
    """Runs a learner's steps for one call of `Trainer.run`. Close it afterwards.

    Args:
        overlap: The run's state.
        learner: The learner, whose step count is `overlap.counter`.
        on_update: Is called with the result of each update, on the thread that calls `wait`.
    """

    def __init__(self, overlap: Overlap, learner: Learner, on_update: OnUpdate) -> None:
        self._overlap, self._on_update = overlap, on_update
        self._results: list[UpdateResult] = []
        counter, learn = overlap.counter, learner.build_steps(on_update and self._results.append)
        advance = PreparedCall(StepCounter.increment, counter, overlap.current.n_envs)
        is_behind = PreparedCall(StepCounter.is_running, counter)
        self._updates = Routine([*learn, While(is_behind, [advance, *learn])])
        self._copy_to_actor = PreparedCall(polyak_update, overlap.actor, overlap.agent, None)
        self._executor = ThreadPoolExecutor(1, "rl_toolkit-updates")
        self._running: Future[bool] | None = None
        self._closed = False

    def build_steps(self) -> LoopSteps:
        """Return the loop steps that precede each action, and begin a window if one is due."""
        overlap = self._overlap
        is_due = PreparedCall(_window_is_due, overlap.current, overlap.window)
        return [If(is_due, [self._begin_window])]

    def _begin_window(self) -> None:
        overlap, step = self._overlap, self._overlap.current.step
        if step and overlap.counter.pause == step:
            return  # The environment failed at the window's first step, which is now repeated.
        self.wait()
        self._copy_to_actor.run()
        overlap.counter.pause_at(step)
        has_room = overlap.storage.hide_next(overlap.window)
        # An accelerator needs no thread to work while Python goes on.
        if has_room and overlap.agent.device is CPU:
            self._running = self._executor.submit(self._update, lambda: self._closed)
        else:
            self.catch_up(lambda: False)

    def _update(self, is_interrupted: Callable[[], object]) -> bool:
        while not self._updates.run():
            if is_interrupted():
                return False
        return True

    def catch_up(self, is_interrupted: Callable[[], object]) -> bool:
        """Make any updates that are due on this thread. Return whether all of them were made."""
        if finished := self._update(is_interrupted):
            self._overlap.storage.show_all()
        self._report()
        return finished

    def wait(self) -> None:
        """Wait for the window's updates, and raise their error. The agent is then safe to use."""
        running, self._running = self._running, None
        if not running:
            return
        try:
            running.result()
            self._overlap.storage.show_all()
        except KeyboardInterrupt:
            self.close()
            raise
        finally:
            self._report()

    def _report(self) -> None:
        while self._on_update and self._results:
            self._on_update(self._results.pop(0))

    def close(self) -> None:
        """End the thread, even if it has updates left."""
        self._closed = True
        self._executor.shutdown()


def _window_is_due(current: StepState, window: int) -> Tensor:
    return current.count % window == 0
