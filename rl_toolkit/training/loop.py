"""The training loop. Its steps are compiled, but for those that are the user's own Python."""

from typing import NamedTuple

from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.routines import LoopSteps, Routine
from rl_toolkit.devices.control_flow import If, While
from rl_toolkit.training.assemble import Parts
from rl_toolkit.training.learners.base import OnUpdate
from rl_toolkit.training.present import Present
from rl_toolkit.training.storing import storing


class Listeners(NamedTuple):
    """The Python that has to hear of things at once. All else waits for a pause."""

    before_storing: LoopSteps
    after_episodes: LoopSteps
    after_step: LoopSteps
    on_update: OnUpdate


def training_loop(parts: Parts, listeners: Listeners) -> Routine:
    """Act, step and store; then sync and learn, when those are due."""
    source, learner = parts.source, parts.learner
    # The sync comes first, so that updates at this step see the new target.
    learn = [*learner.syncing(), *learner.learning(listeners.on_update)]
    gather = _gathering(parts, listeners) if source.acts else source.stepping()
    # What an error or an interrupt left undone comes first.
    return Routine([*learn, While(PreparedCall(Present.is_running, source.now), [*gather, *learn])])


def _gathering(parts: Parts, listeners: Listeners) -> LoopSteps:
    explorer, source = parts.explorer, parts.source
    others = source.overhearing(parts.writer) if parts.learner.target else []  # Not into rollouts.
    between_episodes = [
        *explorer.hearing(),
        *others,
        *source.advancing(),
        *listeners.after_episodes,
    ]
    return [
        *explorer.acting(),
        *source.stepping(),
        *listeners.before_storing,
        If(storing(source.now, parts.writer), between_episodes),
        *listeners.after_step,
    ]
