"""`Batch`, the transitions that one update learns from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_toolkit.aliases import released_field, released_names

BatchField = Any  # An array or a tensor. Observations may also be a dict or tuple of those.
# The entry of `Batch.extras` for the observation one step after `obs`, where `next_obs` is further.
ONE_STEP_OBS = "one_step_obs"


class SequenceSteps(NamedTuple):
    """Consecutive steps, with the leading axes (time, sequence). Padding is not `valid`."""

    obs: BatchField
    action: BatchField
    valid: BatchField

    def __getattr__(self, name: str) -> BatchField:
        return released_field(self, name)


class History(NamedTuple):
    """The sequences that a recurrent agent's batch was cut from.

    Attributes:
        steps: The steps to learn from, followed by those that their n-step targets need.
        burn_in: The steps before those, padded at the start. None without burn-in.
        rnn_state: The stored state at each sequence's first valid step, or None for the initial
            state.
        position: The index of each transition's `obs` in `steps`, flattened in time-major order.
        next_position: The same index for each transition's `next_obs`.
    """

    steps: SequenceSteps
    burn_in: SequenceSteps | None
    rnn_state: BatchField
    position: BatchField
    next_position: BatchField

    def __getattr__(self, name: str) -> BatchField:
        return released_field(self, name)


@dataclass(frozen=True, eq=False)
class Batch:
    """Transitions along the first axis, as arrays or as tensors.

    Observations and actions are in the environment's own form. The first five fields are required.

    Args:
        obs: The observations, shape (batch, ...), or a dict or tuple of such arrays.
        action: The actions that were taken, shape (batch, ...).
        reward: The rewards, shape (batch,). For an n-step transition, their discounted sum. In a
            team, shape (batch, players) makes each player learn from its own.
        next_obs: The observations to bootstrap from. None makes `reward` the whole target.
        terminated: Whether the episode ended in `next_obs`, shape (batch,). Truncation does not
            count.
        next_mask: The legal actions in `next_obs`, shape (batch, actions).
        steps: How many steps each transition spans, shape (batch,). The default is 1.
        weight: The importance weight of each transition in the loss, shape (batch,).
        index: The row of each transition in replay, for `update_priorities`, shape (batch,).
        mask: The legal actions in `obs`, shape (batch, actions).
        gamma: The discount that summed each n-step reward, shape (batch,). It must be the agent's.
        history: The sequences that a recurrent agent learns from, as a buffer with
            `sequence_length` provides them.
        caution: The weight of each transition in the CQL penalty, shape (batch,). The default is 1.
        extras: Any further columns of replay by name, each of shape (batch, ...).
    """

    obs: BatchField
    action: BatchField
    reward: BatchField
    next_obs: BatchField
    terminated: BatchField
    next_mask: BatchField = None
    steps: BatchField = None
    weight: BatchField = None
    index: BatchField = None
    mask: BatchField = None
    gamma: BatchField = None
    history: History | None = None
    caution: BatchField = None
    extras: dict[str, BatchField] | None = None


__getattr__ = released_names(__name__)
