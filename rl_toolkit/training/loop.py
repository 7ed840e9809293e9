"""The training loop. Its steps are compiled, but for those that are the user's own Python."""

from dataclasses import replace
from typing import NamedTuple

from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.routines import LoopStep, LoopSteps, Routine
from rl_toolkit.autodiff.tensor import Tensor, host_array
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.replay.writer import LaneWriter, Writer
from rl_toolkit.training.builder import Components
from rl_toolkit.training.learners.base import OnUpdate
from rl_toolkit.training.step_state import StepState


class Listeners(NamedTuple):
    """The Python that has to hear of things at once. All else waits for a pause."""

    before_storing: LoopSteps
    after_episodes: LoopSteps
    after_step: LoopSteps
    on_update: OnUpdate


def training_loop(parts: Components, listeners: Listeners) -> Routine:
    """Act, step and store; then sync and learn, when those are due."""
    collector, learner = parts.collector, parts.learner
    # The sync comes first, so that updates at this step see the new target.
    learn = [*learner.build_sync_steps(), *learner.build_update_steps(listeners.on_update)]
    gather = _gathering(parts, listeners) if collector.acts else collector.build_env_steps()
    # What an error or an interrupt left undone comes first.
    return Routine(
        [*learn, While(PreparedCall(StepState.is_running, collector.current), [*gather, *learn])]
    )


def _gathering(parts: Components, listeners: Listeners) -> LoopSteps:
    explorer, collector = parts.explorer, parts.collector
    others = (
        collector.overhearing(parts.writer) if parts.learner.target else []
    )  # Not into rollouts.
    between_episodes = [
        *explorer.hearing(),
        *others,
        *collector.build_reset_steps(),
        *listeners.after_episodes,
    ]
    return [
        *explorer.build_act_steps(),
        *collector.build_env_steps(),
        *listeners.before_storing,
        If(storing(collector.current, parts.writer), between_episodes),
        *listeners.after_step,
    ]


def storing(current: StepState, writer: LaneWriter) -> LoopStep:
    """It then moves on, and gives whether any episode has ended."""
    if not writer.table.frame_stores:
        return PreparedCall(_store, current, writer)
    writers = [Writer(writer, env_index) for env_index in range(current.n_envs)]
    steps, move_on = current.in_memory(), PreparedCall(StepState.move_on, current)
    valid, explored = host_array(current.valid), host_array(current.explored)

    def store_frames() -> bool:
        """Frames are compared before they are shared, which takes Python."""
        taken = replace(steps, action=current.actions[steps.action])
        for env_index in valid.nonzero()[0].tolist():
            writers[env_index].write(taken.pick(env_index), bool(explored[env_index]))
        return bool(move_on.run()[0])

    return store_frames


def _store(current: StepState, writer: LaneWriter) -> Tensor:
    writer.write(current.transition(), current.valid, current.explored)
    return current.move_on()
