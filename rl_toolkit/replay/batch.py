"""`Batch`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

BatchField = Any
"""An array or a tensor, or for observations also a dict or tuple of those."""


class SequenceSteps(NamedTuple):
    """Consecutive steps. Each field begins with the axes (time, sequence)."""

    obs: BatchField
    action: BatchField
    valid: BatchField
    """False where a step only fills up a sequence."""


class History(NamedTuple):
    steps: SequenceSteps
    before: SequenceSteps | None
    """The burn-in, whose real steps are its last."""
    memory: BatchField
    """What the agent remembered at each sequence's first real step. None for a blank memory."""
    place: BatchField
    """Each transition's among `steps`, counted time by time."""
    next_place: BatchField


@dataclass(frozen=True, eq=False)
class Batch:
    """Transitions along the first axis. Observations and actions are the environment's own.

    `obs`, `action`, `reward`, `next_obs` and `terminated` are needed. `mask` and `next_mask` are
    (batch, actions), and `steps`, `weight`, `index`, `gamma` and `caution` are (batch,). Those and
    `history` may be None.
    """

    obs: BatchField
    action: BatchField
    reward: BatchField
    """For n steps, their discounted sum."""
    next_obs: BatchField
    """None makes `reward` the whole target."""
    terminated: BatchField
    next_mask: BatchField = None
    """The legal actions in `next_obs`."""
    steps: BatchField = None
    """The exponent of gamma; 1 if left out."""
    weight: BatchField = None
    """Each transition's factor in the loss."""
    index: BatchField = None
    """Each transition's place in replay, for `update_priorities`."""
    mask: BatchField = None
    """The legal actions in `obs`."""
    gamma: BatchField = None
    """The discount that summed each n-step `reward`. It must be the agent's."""
    history: History | None = None
    """From a buffer with `sequence_length`: the sequences that the transitions lie in."""
    caution: BatchField = None
    """Each transition's factor in the conservative penalty; 1 if left out."""
