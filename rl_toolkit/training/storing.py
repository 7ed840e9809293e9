"""The loop's step that puts the present transition into replay."""

from dataclasses import replace

from rl_toolkit.autodiff.prepared import PreparedCall
from rl_toolkit.autodiff.routines import LoopStep
from rl_toolkit.autodiff.tensor import Tensor, host_array
from rl_toolkit.replay.writers import LaneWriter, Writer
from rl_toolkit.training.present import Present


def storing(now: Present, writer: LaneWriter) -> LoopStep:
    """It then moves on, and gives whether any episode has ended."""
    if not writer.table.frame_stores:
        return PreparedCall(_store, now, writer)
    writers = [Writer(writer, lane) for lane in range(now.lanes)]
    steps, move_on = now.in_memory(), PreparedCall(Present.move_on, now)
    real, explored = host_array(now.real), host_array(now.explored)

    def store_frames() -> bool:
        """Frames are compared before they are shared, which takes Python."""
        taken = replace(steps, action=now.actions[steps.action])
        for lane in real.nonzero()[0].tolist():
            writers[lane].write(taken.pick(lane), bool(explored[lane]))
        return bool(move_on.run()[0])

    return store_frames


def _store(now: Present, writer: LaneWriter) -> Tensor:
    writer.write(now.transition(), now.real, now.explored)
    return now.move_on()
