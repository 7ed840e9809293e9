"""Batch transforms: the steps between choosing rows and computing a loss.

A transform is a function of tensors from a batch to a batch, and may read more rows of storage.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from rl_toolkit.autodiff.context import no_grad
from rl_toolkit.autodiff.functions import concatenate
from rl_toolkit.autodiff.indexing import ensure, take_rows
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.scan import scan
from rl_toolkit.autodiff.tensor import Tensor, arange, full, where
from rl_toolkit.autodiff.trees import Tree, leaves_of, map_leaves
from rl_toolkit.errors import InputError
from rl_toolkit.players import TRUNCATED
from rl_toolkit.program.ir import BOOL, FLOAT32, INT64
from rl_toolkit.replay.batch import ONE_STEP_OBS, Batch, History, SequenceSteps
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.schema import LIVES, PLAYER_STATUS, RNN_STATE
from rl_toolkit.replay.storage import Storage

Transform = Callable[[Batch, Storage, RandomStream], Batch]
BonusFunction = Callable[[Batch], Tensor]
_MAX_PRIORITY_WEIGHT = 0.9  # R2D2's weight of a sequence's largest priority against its mean.


def transformed_batch(
    sampler: Sampler, rows: Tensor, transforms: Sequence[Transform], weight: Tensor | None = None
) -> Batch:
    """Read these rows of the sampler's storage, and apply the transforms in order."""
    batch = sampler.storage.read_batch(rows, weight)
    for transform in transforms:
        batch = transform(batch, sampler.storage, sampler.stream)
    return batch


def sample_batch(
    sampler: Sampler, size: int, transforms: Sequence[Transform], beta: Tensor | None
) -> Batch:
    """Sample and transform a batch. `beta` is the exponent of any importance weights."""
    rows, weight = sampler.sample_rows(size, beta)
    return transformed_batch(sampler, rows, transforms, weight)


def keep_one_step_obs(batch: Batch, storage: Storage, stream: RandomStream) -> Batch:
    """Copy `next_obs` to the extras, before `NStepReturns` replaces it."""
    return replace(batch, extras=(batch.extras or {}) | {ONE_STEP_OBS: batch.next_obs})


def next_in_return(storage: Storage, rows: Tensor, stop_at: str | None) -> Tensor:
    """Return the row that continues each multi-step return, or -1 where the return ends.

    A return also ends after a lost life or a player's last step, and before a row whose extra
    column `stop_at` is true.
    """
    following = storage.next_rows(rows)
    if storage.schema.extra(LIVES):
        following = where(storage.is_terminal(rows), -1, following)
    if storage.schema.extra(PLAYER_STATUS):
        leaves = storage.read(PLAYER_STATUS, rows) >= TRUNCATED
        following = where(leaves.any(-1), -1, following)
    if stop_at:
        return where(storage.read(stop_at, following.clip(min=0)), -1, following)
    return following


@dataclass(frozen=True)
class NStepReturns:
    """Extends each transition to n steps, or to the end of its episode or of the data.

    Attributes:
        discounts: The first n powers of gamma, from gamma ** 0.
        stop_at: An extra column that marks exploratory actions, which cut a return as in Watkins's
            Q(lambda).
    """

    discounts: Sequence[float] | Tensor
    stop_at: str | None = None

    def __call__(self, batch: Batch, storage: Storage, stream: RandomStream) -> Batch:
        if len(self.discounts) == 1:
            return batch
        last, steps, reward = batch.index, batch.index * 0 + 1, batch.reward
        for k in range(1, len(self.discounts)):
            following = next_in_return(storage, last, self.stop_at)
            continues = following >= 0
            last, steps = where(continues, following, last), steps + continues
            reward = reward + where(continues, self.discounts[k] * storage.read("reward", last), 0)
        end = storage.read_batch(last)
        if history := batch.history:
            following = history.position + history.steps.valid.shape[1] * steps
            batch = replace(batch, history=history._replace(next_position=following))
        batch = replace(batch, reward=reward, steps=steps, terminated=end.terminated)
        return replace(batch, next_obs=end.next_obs, next_mask=end.next_mask)


def bonus_of(function: BonusFunction, steps: Batch) -> Tensor:
    """Return the user's `reward_bonus` for one-step transitions, checked, shape (batch,)."""
    with no_grad():
        bonus = function(steps)
    if not isinstance(bonus, Tensor) or bonus.shape != steps.reward.shape:
        found = bonus.shape if isinstance(bonus, Tensor) else type(bonus).__name__
        raise InputError(
            "`reward_bonus` must return a tensor with one number for each transition, of shape "
            f"{steps.reward.shape}, not {found}."
        )
    bonus = bonus.detach().astype(FLOAT32)
    ensure(bonus.isfinite(), InputError, "`reward_bonus` returned a number that is not finite.")
    return bonus


def add_bonus(
    function: BonusFunction | None, batch: Batch, storage: Storage, discounts: Sequence[float]
) -> Batch:
    """Add any bonus to each reward in the returns that were summed with `discounts`."""
    if function is None:
        return batch
    rows, _ = follow_links(storage.next_rows, batch.index, len(discounts) - 1)
    bonus = bonus_of(function, storage.read_batch(rows.flatten())).reshape(rows.shape)
    return replace(batch, reward=batch.reward + discounted_sum(bonus, discounts, batch.steps))


def discounted_sum(rewards: Tensor, discounts: Sequence[float], steps: Tensor | None) -> Tensor:
    """Sum the first `steps` of each column of `rewards`, which has shape (time, batch)."""
    total = rewards[0]
    for k, discount in enumerate(discounts[1:], 1):
        total = total + where(k < cast(Tensor, steps), discount * rewards[k], 0)
    return total


@dataclass(frozen=True)
class Sequences:
    """Replaces each transition with a sequence of its episode, for a recurrent agent.

    The sampled transition lies at a random position in the sequence, so that every step is about
    equally likely to be learned from. The result has `length` transitions of each sequence in
    time-major order. A sequence that ends early is padded with its own transitions, at weight 0.
    This is the stored state with burn-in of R2D2: Kapturowski et al., "Recurrent experience replay
    in distributed reinforcement learning", 2019.

    Attributes:
        length: The number of steps to learn from.
        burn_in: The number of earlier steps that only update the recurrent state.
        n_steps: The number of later steps that the targets need.
    """

    length: int
    burn_in: int
    n_steps: int = 1

    def __call__(self, batch: Batch, storage: Storage, stream: RandomStream) -> Batch:
        size, device = len(batch.index), storage.device
        times = arange(self.length, device)[:, None]
        behind, ahead = self.length - 1 + self.burn_in, self.length - 1 + self.n_steps
        earlier, exists = follow_links(storage.previous_rows, batch.index, behind)
        offset = (stream.uniform((size,)) * self.length).astype(INT64)
        rows, valid = follow_links(storage.next_rows, at_times(earlier, offset), ahead)
        lengths = valid[: self.length].sum(0)
        time = times % lengths
        weight = (times < lengths).astype(FLOAT32) * (self.length / lengths.mean())
        weight = weight if batch.weight is None else weight * batch.weight

        burn_in, first = None, rows[0]
        if self.burn_in:
            steps_back = offset + self.burn_in - arange(self.burn_in, device)[:, None]
            first = (before := at_times(earlier, steps_back))[0]
            obs = storage.read_observations("obs", before)
            burn_in = SequenceSteps(obs, storage.read_actions(before), at_times(exists, steps_back))
        # Reading next observations also gives the one that follows an episode's last step.
        start = storage.read_observations("obs", rows[:1])
        obs = _concatenated(start, storage.read_observations("next", rows[:-1]), axis=0)
        steps = SequenceSteps(obs, storage.read_actions(rows), valid)
        rnn_state = storage.read(RNN_STATE, first) if storage.schema.extra(RNN_STATE) else None
        position = (time * size + arange(size, device)).flatten()
        history = History(steps, burn_in, rnn_state, position, position + size)
        batch = storage.read_batch(at_times(rows, time).flatten(), weight.flatten())
        return replace(batch, history=history)

    def priorities(self, each: Tensor) -> Tensor:
        """Replace the priority of each transition with that of its sequence."""
        each = each.reshape(self.length, -1)
        mixed = _MAX_PRIORITY_WEIGHT * each.max(0) + (1 - _MAX_PRIORITY_WEIGHT) * each.mean(0)
        return mixed.broadcast_to(each.shape).flatten()


def follow_links(
    link: Callable[[Tensor], Tensor], rows: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Follow `count` links from each row. Return the rows visited, and which of them exist.

    Both have shape (count + 1, rows). Past the end of a chain, its last row repeats.
    """
    start = rows, full(rows.shape, True, BOOL, rows.device)

    def follow(current: tuple[Tensor, Tensor], _: None) -> tuple[Tree, Tree]:
        linked = link(current[0])
        return (where(linked < 0, current[0], linked), linked >= 0), current

    return cast(tuple[Tensor, Tensor], scan(follow, start, None, length=count + 1)[1])


def at_times(x: Tensor, times: Tensor) -> Tensor:
    """Index each column of `x`, which has shape (time, batch), by its own times."""
    return take_rows(x.flatten(), times * x.shape[1] + arange(x.shape[1], x.device))


def concatenate_batches(first: Batch, second: Batch, length: int) -> Batch:
    """Join two batches of sequences of this length. All three are in time-major order."""

    def rows(a: Tree, b: Tree) -> Tree:
        a, b = map_leaves(lambda x: x if x is None else x.reshape(length, -1, *x.shape[1:]), (a, b))
        both = _concatenated(a, b, axis=1)
        return map_leaves(lambda x: x if x is None else x.reshape(-1, *x.shape[2:]), both)

    joined: Batch = rows(*(replace(x, history=None) for x in (first, second)))
    if not (a := first.history) or not (b := second.history):
        return joined
    left, right = (len(x.position) // length for x in (a, b))
    positions = (
        rows(x // left * (left + right) + x % left, y // right * (left + right) + y % right + left)
        for x, y in ((a.position, b.position), (a.next_position, b.next_position))
    )
    steps, burn_in = _concatenated(a[:2], b[:2], axis=1)
    rnn_state = _concatenated(a.rnn_state, b.rnn_state, axis=0)
    return replace(joined, history=History(steps, burn_in, rnn_state, *positions))


def split_rows(each: Tensor, size: int, length: int) -> tuple[Tensor, Tensor]:
    """Undo `concatenate_batches` for one value per row. The first batch had `size` sequences."""
    by_time = each.reshape(length, -1)
    return by_time[:, :size].flatten(), by_time[:, size:].flatten()


def _concatenated(a: Tree, b: Tree, axis: int) -> Tree:
    others = iter(leaves_of(b))
    return map_leaves(lambda x: x if (y := next(others)) is None else concatenate([x, y], axis), a)
