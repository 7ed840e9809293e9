"""Stores each frame of image observations once, although it appears in several frame stacks."""

from collections.abc import Sequence

from rl_toolkit.program.ir import Array, Type

_SPARE_BYTES = 32 << 20
_MIN_IMAGE_BYTES = 256  # A smaller observation is quicker to store whole.


class FrameRing:
    """The bookkeeping of a ring of frames, which replay rows refer to by number.

    A transition usually adds one frame, and an episode one more. Frames are compared before they
    are shared, so a wrong `stack` wastes memory but never corrupts an observation. If very short
    episodes use up the spare room, the oldest transitions are evicted early.

    Attributes:
        frame: The type of one frame.
        stack: The number of frames in an observation.
        room: The number of frames that the ring holds.
        reach: How many frames back a new row may refer. This bounds the rows that an overwritten
            frame can affect.
        count: The number of frames that have ever been added.
    """

    def __init__(self, frame: Type, stack: int, room: int, reach: int = 0) -> None:
        self.frame, self.stack, self.room, self.reach = frame, stack, room, reach
        self.count = 0

    def add(
        self, frames: Array, shared: list[int], obs: Array, next_obs: Array
    ) -> tuple[list[int], list[int]]:
        """Put a transition's new frames into `frames`, and return both observations' numbers.

        `shared` has the numbers of `obs` if an earlier transition led to it, or else is empty.
        """
        before, after = (x.reshape(self.stack, *self.frame.shape) for x in (obs, next_obs))
        if not shared or shared[0] < self.count - self.reach:
            shared = self._append(frames, before)
        if before[1:].tobytes() == after[:-1].tobytes():
            return shared, shared[1:] + self._append(frames, after[-1:])
        return shared, self._append(frames, after)

    def _append(self, frames: Array, new: Array) -> list[int]:
        numbers = []
        for i, frame in enumerate(new):
            if not i or frame.tobytes() != new[i - 1].tobytes():
                frames[self.count % self.room] = frame
                self.count += 1
            numbers.append(self.count - 1)
        return numbers

    def first_needed(self, mark: int) -> int:
        """Return the oldest frame that a row may refer to, given `count` when it was written."""
        return max(0, mark - self.reach)

    def first_kept_after(self, transitions: int) -> int:
        """Return the oldest frame that so many more transitions are sure not to overwrite."""
        return self.count + 2 * self.stack * transitions - self.room


def frame_rings(leaves: Sequence[Type], capacity: int, stack: int | None) -> dict[int, FrameRing]:
    """Return a ring for each leaf of the observation that is an image. Without `stack`, none."""
    rings = {}
    for i, leaf in enumerate(leaves):
        nbytes = leaf.size * leaf.dtype.itemsize
        if stack and len(leaf.shape) > 1 and nbytes >= _MIN_IMAGE_BYTES:
            depth = stack if leaf.shape[0] == stack else 1
            frame = Type(leaf.shape[1:] if depth > 1 else leaf.shape, leaf.dtype)
            reach = min(64 + capacity // 128, 2048) * depth
            spare = max(capacity // 32, min(2 * depth * capacity, _SPARE_BYTES * depth // nbytes))
            rings[i] = FrameRing(frame, depth, capacity + spare + reach + 4 * depth, reach)
    return rings
