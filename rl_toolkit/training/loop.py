"""The training loop. All its steps are compiled, except those that run the user's Python."""

from typing import NamedTuple

from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.routines import LoopStep, LoopSteps, Routine
from rl_toolkit.autodiff.tensor import host_array
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.replay.writer import SingleWriter, Writer
from rl_toolkit.training.collectors.base import Collector
from rl_toolkit.training.exploration import Explorer
from rl_toolkit.training.learners.base import Learner, OnUpdate
from rl_toolkit.training.overlap import UpdateThread
from rl_toolkit.training.step_state import StepCounter, StepState


class LoopHooks(NamedTuple):
    """Python that must run at once when something happens. All other Python waits for a pause."""

    before_store: LoopSteps
    after_episodes: LoopSteps
    after_step: LoopSteps
    on_update: OnUpdate


class DataCollection(NamedTuple):
    """The parts that gather experience. An offline run has none.

    Attributes:
        user_writer: Stores the transitions that are added through `trainer.replay`.
        learns_from_opponents: Whether the opponents' moves in self-play are stored too.
    """

    collector: Collector
    explorer: Explorer
    writer: Writer
    user_writer: SingleWriter
    learns_from_opponents: bool

    def build_steps(self, hooks: LoopHooks) -> LoopSteps:
        """Return the loop steps that act, step the environment, store and reset."""
        collector, explorer = self.collector, self.explorer
        between_episodes = [
            *explorer.build_episode_end_steps(),
            *(collector.build_opponent_steps(self.writer) if self.learns_from_opponents else []),
            *collector.build_reset_steps(),
            *hooks.after_episodes,
        ]
        return [
            *explorer.build_act_steps(),
            *collector.build_env_steps(),
            *hooks.before_store,
            *explorer.build_observe_steps(),
            If(self._build_store_step(), between_episodes),
            *hooks.after_step,
        ]

    def _build_store_step(self) -> LoopStep:
        """Return the loop step that stores the transition, and tells whether an episode ended."""
        current, writer = self.collector.current, self.writer
        store = PreparedCall(StepState.store, current, writer)
        if not writer.storage.frames:
            return store
        arrays, valid = current.host_arrays(), host_array(current.valid)

        def store_with_frames() -> bool:
            writer.store_frames(arrays, valid.nonzero()[0].tolist())
            ended = bool(store.run()[0])
            writer.evict_rows_without_frames()
            return ended

        return store_with_frames


def training_loop(
    counter: StepCounter,
    collection: DataCollection | None,
    learner: Learner,
    hooks: LoopHooks,
    intrinsic: Learner | None = None,
) -> Routine:
    """Build the loop: collect a step, then make the syncs and updates that are due.

    `intrinsic` is the learner of any exploration agent.
    """
    learn = [
        *learner.build_steps(hooks.on_update),
        *(intrinsic.build_steps(None) if intrinsic else []),
    ]
    only_count = [PreparedCall(StepCounter.increment, counter)]
    step = collection.build_steps(hooks) if collection else only_count
    # The first `learn` finishes whatever an error or an interrupt left undone.
    return Routine([*learn, While(PreparedCall(StepCounter.is_running, counter), [*step, *learn])])


def overlapped_loop(
    collection: DataCollection, updates: UpdateThread, hooks: LoopHooks, intrinsic: Learner | None
) -> Routine:
    """Build the loop for `overlap`, in which the run's own agent learns on the thread `updates`."""
    learn = intrinsic.build_steps(None) if intrinsic else []
    step = [*updates.build_steps(), *collection.build_steps(hooks), *learn]
    is_running = PreparedCall(StepCounter.is_running, collection.collector.current)
    return Routine([*learn, While(is_running, step)])
