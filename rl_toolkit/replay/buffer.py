"""`ReplayBuffer`, the public interface to replay, which checks what users add."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor, host_array
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import BOOL, DTYPES, FLOAT32, INT64, Array, Type, numbers_in
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.samplers import PrioritizedSampler, Sampler, new_storage, sampler_for
from rl_toolkit.replay.schema import MASK, NEXT_MASK, RNN_STATE, RowSchema, Transition, mask_extras
from rl_toolkit.replay.sum_tree import Priorities
from rl_toolkit.replay.transforms import NStepReturns, Sequences, sample_batch
from rl_toolkit.replay.writer import RewardScaling, SingleWriter
from rl_toolkit.settings import parse_number

_NO_FIELDS = dict.fromkeys(Batch.__annotations__)
_PLAIN_NUMBERS = frozenset([float, int, np.float64, np.float32])


class ReplayBuffer:
    """Holds the latest transitions, for a training loop of your own.

    The first transition that you add fixes all shapes and dtypes.

    Args:
        capacity: The number of transitions to keep.
        seed: The seed for sampling.
        n_steps: The number of consecutive steps that a sampled transition may span (n-step
            returns).
        gamma: The discount for the rewards within such a transition. It must be the agent's.
        stacked_frames: The number of frames along an observation's first axis, so that each is
            stored once. By default this is detected for uint8 screens, from the first transition.
        prioritized: Whether to sample in proportion to priorities (prioritized experience replay).
        priority_alpha: The exponent that turns a priority into a sampling weight.
        priority_eps: A number added to each priority, so that every transition can be sampled.
        sequence_length: For a recurrent agent, the steps in each sampled sequence. `batch_size`
            then counts sequences.
        burn_in: The steps before each sequence that only update the recurrent state.
    """

    _stop_at: str | None = None  # See `NStepReturns`.
    _takes_masks: bool | None = None  # None sends every transition through `_validated`.

    def __init__(
        self,
        capacity: int,
        seed: int | None = None,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        stacked_frames: int | None = None,
        prioritized: bool = False,
        priority_alpha: float = 0.5,
        priority_eps: float = 1e-6,
        sequence_length: int | None = None,
        burn_in: int = 0,
    ) -> None:
        self.capacity: int = parse_number("capacity", capacity, int, 1)
        self._n_steps = parse_number("n_steps", n_steps, int, 1, 64)
        self._gamma: float = parse_number("gamma", gamma, float, 0, 1)
        self._stack = parse_number("stacked_frames", stacked_frames or 1, int, 1, 1024)
        self._stack = self._stack if stacked_frames else None
        priorities = Priorities(
            alpha=parse_number("priority_alpha", priority_alpha, float, 0, 1),
            eps=parse_number("priority_eps", priority_eps, float, 0),
        )
        self._priorities = priorities if prioritized else None
        self._sequences = None
        if sequence_length is not None:
            length = parse_number("sequence_length", sequence_length, int, 1, 4096)
            burn_in = parse_number("burn_in", burn_in, int, 0, 4096)
            self._sequences = Sequences(length, burn_in, self._n_steps)
        elif burn_in:
            raise InputError("`burn_in` comes before a sequence, so it needs `sequence_length`.")
        self._stream, self._may_sample = RandomStream(seed), False
        self._sampler: Sampler | None = None  # Both need the first transition's shapes.
        self._writer: SingleWriter | None = None
        self._sampling: tuple[object, PreparedCall, trees.TreeDef] | None = None

    def __len__(self) -> int:
        return len(self._sampler.storage.stored) if self._sampler else 0

    @property
    def nbytes(self) -> int:
        """The bytes that the buffer takes when it is full, or 0 before the first transition."""
        return self._sampler.storage.nbytes if self._sampler else 0

    @property
    def gamma(self) -> float:
        """The discount within n-step transitions. An agent with another one refuses the batch."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma = parse_number("gamma", gamma, float, 0, 1)

    def add(
        self,
        obs: trees.Tree,
        action: trees.Tree,
        reward: float,
        next_obs: trees.Tree,
        terminated: bool,
        truncated: bool = False,
        *,
        mask: ArrayLike | None = None,
        next_mask: ArrayLike | None = None,
    ) -> None:
        """Copy one transition into the buffer.

        It continues the previous transition's episode if it starts where that one ended, unless
        that one was terminated or truncated.

        Args:
            obs: The observation: an array, or a dict or tuple of arrays.
            action: The action that was taken in it, in the environment's own form. A tuple of plain
                numbers is stored as one array.
            reward: The reward for that action.
            next_obs: The observation that followed, before any reset.
            terminated: Whether the episode ended, so that nothing is bootstrapped from `next_obs`.
            truncated: Whether the episode was cut off, for example by a time limit.
            mask: One boolean for each action, true where it was legal in `obs`.
            next_mask: The same for `next_obs`. It is required if `mask` is given.
        """
        masks = None
        if next_mask is not None:
            legal = np.asarray(next_mask, bool)
            legal_now = np.ones_like(legal) if mask is None else np.asarray(mask, bool)
            masks = {MASK: legal_now, NEXT_MASK: legal}
        elif mask is not None:
            raise InputError("`mask` needs `next_mask` too, which the bootstrap target uses.")
        rest = action, reward, bool(terminated), bool(truncated)
        writer = self._writer
        if writer and type(reward) in _PLAIN_NUMBERS and self._takes_masks is (masks is not None):
            try:  # Most transitions already have the stored types. The writer rejects the rest.
                leaves = (obs, next_obs) if self._is_flat else self._flattened(obs, next_obs)
                return writer.add(leaves + rest, masks)
            except (TypeError, ValueError, OverflowError):
                pass
        step = self._validated(Transition(obs, action, reward, next_obs, *rest[2:], masks or {}))
        assert self._writer
        actions = self._writer.storage.schema.by_column(step.action).values()
        fields = *step.obs, *step.next_obs, *actions, step.reward, *rest[2:]
        return self._writer.add(fields, masks)

    def _flattened(self, obs: trees.Tree, next_obs: trees.Tree) -> tuple[object, ...]:
        assert self._sampler
        leaves, treedef = list[object](), self._sampler.storage.schema.treedef
        if any(trees.flatten(x, leaves, trees.records) != treedef for x in (obs, next_obs)):
            raise TypeError
        return tuple(leaves)

    def _validated(self, step: Transition) -> Transition:
        """Convert a transition to the stored types, or raise. The first one creates the storage."""
        treedef, step.obs = _leaves_of(step.obs)
        next_treedef, step.next_obs = _leaves_of(step.next_obs)
        step.action = self._as_arrays(step.action)
        reward = np.asarray(step.reward)
        require_finite(obs=step.obs, next_obs=step.next_obs, reward=[reward])
        require_finite(action=trees.leaves_of(step.action))
        extras = mask_extras(step.extras[MASK].shape if step.extras else None)
        own = RowSchema.like(treedef, step.obs, step.action, extras)
        schema = self._sampler.storage.schema if self._sampler else own
        require_same("structure", (treedef, next_treedef), (schema.treedef, schema.treedef))
        require_same("action's structure", own.action_treedef, schema.action_treedef)
        conform(step, schema)
        if self._sampler is None:
            self._open(schema, self._stack or max(map(_detect_stack, step.obs, step.next_obs)))
        return step

    def _as_arrays(self, action: trees.Tree) -> trees.Tree:
        """Convert each part of an action to an array."""
        if self._sampler:
            is_nested = self._sampler.storage.schema.action_treedef is not None
        else:
            has_arrays = isinstance(action, tuple) and not all(map(np.isscalar, action))
            is_nested = has_arrays or isinstance(action, dict)
        if not is_nested:
            return np.asarray(action)
        treedef, leaves = _leaves_of(action)
        return trees.unflatten(treedef, iter(leaves))

    def _open(self, schema: RowSchema, stack: int) -> None:
        storage = new_storage(schema, self.capacity, stack, self._priorities is not None)
        sampler = sampler_for(storage, self._stream, self._priorities)
        self._attach(sampler, SingleWriter(storage, RewardScaling()))

    def _attach(self, sampler: Sampler, writer: SingleWriter) -> None:
        self._sampler, self._writer, schema = sampler, writer, sampler.storage.schema
        self._is_flat, self._takes_masks = schema.treedef is None, schema.extra(MASK) is not None
        # The writer would take any value for a boolean, and takes an action as its leaves.
        if Type((), BOOL) in schema.observations or schema.action_treedef:
            self._takes_masks = None

    def sample(self, batch_size: int, *, beta: float = 1.0) -> Batch:
        """Sample transitions with replacement.

        Args:
            batch_size: The number of transitions, or of sequences if the buffer has
                `sequence_length`.
            beta: The exponent of the importance weights, for a prioritized buffer.

        Returns:
            A `Batch` of NumPy arrays.
        """
        if not (type(batch_size) is int and 0 < batch_size <= 2**24):
            batch_size = parse_number("batch_size", batch_size, int, 1, 2**24)
        if not (type(beta) is float and 0 <= beta <= 1):
            beta = parse_number("beta", beta, float, 0, 1)
        self._may_sample = self._may_sample or len(self) > 0
        if not (self._may_sample and self._sampler):
            raise InputError("The replay buffer is empty: `add` a transition before you sample.")
        self._sampler.refresh()
        key = batch_size, self.gamma, threading.get_ident()
        if self._sequences or not self._sampling or self._sampling[0] != key:
            powers = np.array([self.gamma**k for k in range(self._n_steps)])
            arguments = np.array(beta), powers, batch_size, self._sequences, self._stop_at
            if self._sequences:
                fields = call(_sample_fields, self._sampler, *arguments)
                fields = trees.map_leaves(lambda x: x if x is None else x.numpy(), fields)
                return Batch(**_NO_FIELDS | fields)
            prepared = PreparedCall(_sample_fields, self._sampler, *arguments)
            self._sampling = key, prepared, prepared.result_treedef()
        _, prepared, treedef = self._sampling
        results = prepared.run((beta,))
        arrays = map(np.ndarray.copy if type(results[0]) is np.ndarray else np.array, results)
        batch = object.__new__(Batch)  # The constructor would take as long as the sampling.
        assert treedef
        _, names, nested = treedef
        fields = (
            trees.unflatten(treedef, arrays) if any(nested) else zip(names, arrays, strict=False)
        )
        vars(batch).update(_NO_FIELDS)
        vars(batch).update(fields)
        return batch

    def update_priorities(self, index: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of sampled transitions, in a prioritized buffer.

        Args:
            index: The rows, as `batch.index` gives them, shape (batch,).
            priorities: Their new priorities, shape (batch,), usually the `priority` of an update.
        """
        if not self._priorities:
            raise InputError("This buffer has no priorities. Make it with prioritized=True.")
        rows, values = np.asarray(index), np.asarray(priorities, np.float64)
        if rows.ndim != 1 or rows.shape != values.shape or rows.dtype.kind not in "iu":
            raise InputError(
                f"Expected one priority per integer index, not {values.shape} for {rows.shape}."
            )
        rows = rows.astype(INT64)
        held = self._sampler.storage.stored if self._sampler else range(0)
        age = (rows - held.start) % self.capacity
        if ((rows < 0) | (rows >= self.capacity) | (age >= len(held))).any():
            raise InputError("An index is not that of a stored transition. Pass `batch.index`.")
        if self._sampler and rows.size:
            self._sampler.refresh()
            call(type(self._sampler).update_priorities, self._sampler, rows, values)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_sampling": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_intake" in state:
            self._upgrade(state)

    def _upgrade(self, state: dict[str, Any]) -> None:
        """Copy the transitions out of the objects that an earlier release pickled."""
        old = state["_sampler"]
        sequences = old.sequencing if old else state["_sequencing"]
        self._sequences = sequences and replace(sequences, n_steps=self._n_steps)
        self._sampler = self._writer = self._sampling = None
        if old:
            form, columns, stores = old.table.form, dict(old.table.columns), old.table.frame_stores
            names = [x for x in columns if x in (MASK, NEXT_MASK, RNN_STATE, "explored")]
            extras = tuple((x, Type(columns[x].shape[1:], columns[x].dtype)) for x in names)
            self._stream, self._stop_at = old.stream, "explored" if form.cuts else None
            stack = max((x.stack for x in stores), default=0)
            self._open(RowSchema(form.outline, form.leaves, (form.action,), extras), stack)
            assert self._sampler and self._writer
            storage = self._sampler.storage
            for name, column in columns.items():
                storage.array(name)[...] = host_array(column)[: len(storage.array(name))]
            for ring, store in zip(storage.frames.values(), stores, strict=True):
                ring.count = store.count
            storage.cursors.assign(old.table.cursors.numpy())
            self._writer.latest.assign(state["_writer"].arguments[0].latest)
            if isinstance(self._sampler, PrioritizedSampler):
                self._sampler.tree, self._sampler.synced = old.tree, vars(old)["_known"]


def _sample_fields(
    sampler: Sampler,
    beta: Tensor,
    powers: Tensor,
    size: int,
    sequences: Sequences | None,
    stop_at: str | None,
) -> dict[str, trees.Tree]:
    """Return the fields of a batch that are not None. `powers` are those of gamma."""
    n_step = NStepReturns(powers.astype(FLOAT32), stop_at)
    batch = sample_batch(sampler, size, [sequences, n_step] if sequences else [n_step], beta)
    if batch.steps is not None:
        batch = replace(batch, gamma=powers[1].broadcast_to(batch.steps.shape))
    return {name: value for name, value in vars(batch).items() if value is not None}


def _leaves_of(obs: trees.Tree) -> tuple[trees.TreeDef, list[Array]]:
    """Flatten an observation. Text in a dict is left out, as the agent leaves it out."""
    if isinstance(obs, dict):
        obs = {key: value for key, value in obs.items() if not isinstance(value, str)}
    leaves: list[object] = []
    treedef = trees.flatten(obs, leaves, trees.records)
    return treedef, [numbers_in(np.asarray(x)) for x in leaves]


def require_finite(**fields: Sequence[Array]) -> None:
    for name, arrays in fields.items():
        for x in arrays:
            if not (np.isfinite(x).all() if x.dtype.kind == "f" else x.dtype in DTYPES):
                raise InputError(f"`{name}` must hold finite numbers, but has {short_repr(x)}.")


def require_same(name: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise InputError(
            f"This transition differs from the first in its {name}: {found}, not {wanted}."
        )


def conform(step: Transition, schema: RowSchema) -> None:
    """Check a transition's shapes against the schema, then convert it to the schema's dtypes."""
    shapes, mask = [x.shape for x in schema.observations], schema.extra(MASK)
    require_same("shapes", [x.shape for x in (*step.obs, *step.next_obs)], shapes + shapes)
    actions = list(schema.by_column(step.action).values())
    for action, type_ in zip(actions, schema.actions, strict=True):
        require_same("action", action.shape, type_.shape)
    require_same("reward", np.shape(step.reward), ())
    for name in NEXT_MASK, MASK:
        require_same("mask", np.shape(step.extras.get(name, 0)), mask.shape if mask else ())
    step.obs = list(map(_as_stored, step.obs, schema.observations))
    step.next_obs = list(map(_as_stored, step.next_obs, schema.observations))
    step.action = trees.unflatten(schema.action_treedef, map(_as_stored, actions, schema.actions))
    step.reward = float(step.reward)


def _as_stored(array: Array, type_: Type) -> Array:
    with np.errstate(all="ignore"):
        stored = array.astype(type_.dtype, order="C")
    is_float = stored.dtype.kind == "f"
    if not (np.isfinite(stored).all() if is_float else np.array_equal(stored, array)):
        raise InputError(
            f"Replay stores {stored.dtype}, like the first transition, which cannot hold "
            f"{short_repr(array)}."
        )
    return stored


def _detect_stack(obs: Array, next_obs: Array) -> int:
    """Return the number of stacked frames, if this step shifts them by one, and 1 otherwise."""
    if obs.dtype != np.uint8 or obs.ndim < 3:
        return 1
    frames, height, width = obs.shape[:3]
    # Three planes count as colour channels, because a blank screen would also seem to shift.
    screens = frames != 3 and frames <= 16 and min(height, width) > 32
    return frames if screens and np.array_equal(obs[1:], next_obs[:-1]) else 1
