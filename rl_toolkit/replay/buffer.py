"""`ReplayBuffer`."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.program.ir import DTYPES, INT64, Array, Type, numbers_in
from rl_toolkit.replay.batch import Batch
from rl_toolkit.replay.intake import Intake, VectorIntake
from rl_toolkit.replay.samplers import Sampler, open_table
from rl_toolkit.replay.schema import Transition
from rl_toolkit.replay.storage import RowSchema
from rl_toolkit.replay.sum_tree import Priorities
from rl_toolkit.replay.transforms import Sequencing
from rl_toolkit.replay.writer import LaneWriter, RewardScaling, Writer
from rl_toolkit.settings import parse_number


class ReplayBuffer:
    """The latest `capacity` transitions. The first one added fixes all shapes and dtypes.

    `seed` fixes the samples. With `n_steps`, a sample spans up to that many consecutive steps,
    discounted by `gamma`. If `prioritized`, odds are (priority + `priority_eps`) **
    `priority_alpha`.

    With `stacked_frames`, observations whose first axis has that length are stored a frame at a
    time. Left out, that is done for uint8 screens if the first transition shifts them by one frame.

    With `sequence_length`, a sample of n has n sequences for an agent with a memory, each with
    `burn_in` steps before it.
    """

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
        self._stack = stacked_frames and parse_number(
            "stacked_frames", stacked_frames, int, 1, 1024
        )
        priorities = Priorities(
            alpha=parse_number("priority_alpha", priority_alpha, float, 0, 1),
            eps=parse_number("priority_eps", priority_eps, float, 0),
        )
        self._priorities = priorities if prioritized else None
        self._sequencing = None
        if sequence_length is not None:
            length = parse_number("sequence_length", sequence_length, int, 1, 4096)
            self._sequencing = Sequencing(length, parse_number("burn_in", burn_in, int, 0, 4096))
        elif burn_in:
            raise InputError("`burn_in` comes before a sequence, so it needs `sequence_length`.")
        self._stream, self._may_sample = RandomStream(seed), False
        self._sampler: Sampler | None = None  # These wait for the first transition's shapes.
        self._writer: Writer | None = None
        self._intake: Intake | None = None
        self._vectors: VectorIntake | None = None

    def __len__(self) -> int:
        return len(self._sampler.table.held) if self._sampler else 0

    @property
    def nbytes(self) -> int:
        """The memory that it takes when full, once it knows the shapes."""
        return self._sampler.table.nbytes if self._sampler else 0

    @property
    def gamma(self) -> float:
        """The discount within a sample's steps. An agent with another one refuses the sample."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma = parse_number("gamma", gamma, float, 0, 1)

    def add(
        self,
        obs: trees.Tree,
        action: ArrayLike,
        reward: float,
        next_obs: trees.Tree,
        terminated: bool,
        truncated: bool = False,
        *,
        mask: ArrayLike | None = None,
        next_mask: ArrayLike | None = None,
    ) -> None:
        """Copy one transition in: `action` in `obs` gave `reward`, and led to `next_obs`.

        It continues the last one if it starts where that ended, unless that was `terminated` or
        `truncated`. `mask` and `next_mask` have a truth for each action.
        """
        quick, over, cut = self._vectors, bool(terminated), bool(truncated)
        unmasked = mask is None and next_mask is None
        if quick and unmasked and quick.adds(obs, action, reward, next_obs, over, cut):
            return
        legal = next_legal = None
        if next_mask is not None:
            next_legal = np.asarray(next_mask, bool)
            legal = np.ones_like(next_legal) if mask is None else np.asarray(mask, bool)
        elif mask is not None:
            raise InputError("`mask` needs `next_mask` too, which the bootstrap target uses.")
        step = Transition(obs, action, reward, next_obs, over, cut, legal, next_legal)
        writer = self._writer
        if not (writer and self._intake and self._intake.takes_as_it_is(step)):
            writer = self._checked(step)
        if not writer.ended_in(step.obs):
            writer.cut()
        writer.write(step)

    def _checked(self, step: Transition) -> Writer:
        """Make the step as the table stores it, or say what is wrong."""
        treedef, step.obs = in_parts(step.obs)
        next_treedef, step.next_obs = in_parts(step.next_obs)
        step.action = np.asarray(step.action)
        require_finite(
            obs=step.obs,
            next_obs=step.next_obs,
            reward=[np.asarray(step.reward)],
            action=[step.action],
        )
        form = (
            self._sampler.table.form
            if self._sampler
            else RowSchema.like(treedef, step.obs, step.action, step.mask)
        )
        require_same("structure", (treedef, next_treedef), (form.treedef, form.treedef))
        conform(step, form)
        return self._writer or self._open(form, step)

    def _open(self, form: RowSchema, first: Transition) -> Writer:
        stack = self._stack or max(map(evident_stack, first.obs, first.next_obs))
        self._sampler = open_table(
            form, self.capacity, stack, self._stream, self._priorities, self._sequencing
        )
        lane = LaneWriter(self._sampler.table, RewardScaling(), 1)
        self._writer, self._intake = Writer(lane, 0), Intake(form)
        self._vectors = VectorIntake(lane) if VectorIntake.suits(form) else None
        return self._writer

    def sample(self, batch_size: int, *, beta: float = 1.0) -> Batch:
        """A `Batch` of `batch_size`, drawn with replacement. `beta` is its weights' exponent."""
        if not (type(batch_size) is int and 0 < batch_size <= 2**24):
            batch_size = parse_number("batch_size", batch_size, int, 1, 2**24)
        if not (type(beta) is float and 0 <= beta <= 1):
            beta = parse_number("beta", beta, float, 0, 1)
        self._may_sample = self._may_sample or len(self) > 0
        if not (self._may_sample and self._sampler):
            raise InputError("The replay buffer is empty: `add` a transition before you sample.")
        return self._sampler.sample(batch_size, self.gamma, self._n_steps, beta)

    def update_priorities(self, index: ArrayLike, priorities: ArrayLike) -> None:
        """Set the `priorities` (batch,) of a batch's `index`, usually to `result.priority`."""
        if not self._priorities:
            raise InputError("This buffer has no priorities. Make it with prioritized=True.")
        rows, values = np.asarray(index), np.asarray(priorities, np.float64)
        if rows.ndim != 1 or rows.shape != values.shape or rows.dtype.kind not in "iu":
            raise InputError(
                f"Expected one priority per integer index, not {values.shape} for {rows.shape}."
            )
        rows = rows.astype(INT64)
        held = self._sampler.table.held if self._sampler else range(0)
        age = (rows - held.start) % self.capacity
        if ((rows < 0) | (rows >= self.capacity) | (age >= len(held))).any():
            raise InputError("An index is not that of a stored transition. Pass `batch.index`.")
        if self._sampler and rows.size:
            self._sampler.catch_up()
            call(type(self._sampler).reprioritize, self._sampler, rows, values)


def in_parts(obs: trees.Tree) -> tuple[trees.TreeDef, list[Array]]:
    """Text under a dict's keys is left out, as it is by the agent."""
    if isinstance(obs, dict):
        obs = {key: value for key, value in obs.items() if not isinstance(value, str)}
    leaves: list[object] = []
    treedef = trees.flatten(obs, leaves, trees.records)
    return treedef, [numbers_in(np.asarray(x)) for x in leaves]


def _is_finite(x: Array) -> bool:
    if x.dtype.kind != "f":
        return x.dtype in DTYPES
    # For a few numbers, Python is several times quicker than NumPy.
    return (
        all(map(math.isfinite, x.ravel().tolist())) if x.size < 32 else bool(np.isfinite(x).all())
    )


def require_finite(**fields: Sequence[Array]) -> None:
    for name, arrays in fields.items():
        for x in arrays:
            if not _is_finite(x):
                raise InputError(f"`{name}` must hold finite numbers, but has {short_repr(x)}.")


def require_same(name: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise InputError(f"This transition does not fit in its {name}: {found}, not {wanted}.")


def conform(step: Transition, form: RowSchema) -> None:
    """Give the step's observations the table's dtypes, once all of it is seen to fit."""
    shapes = [x.shape for x in form.leaves]
    require_same("shapes", [x.shape for x in (*step.obs, *step.next_obs)], shapes + shapes)
    require_same("action", step.action.shape, form.action.shape)
    require_same("reward", np.shape(step.reward), ())
    for mask in step.next_mask, step.mask:
        require_same("mask", () if mask is None else mask.shape, form.mask or ())
    step.obs = list(map(_as_stored, step.obs, form.leaves))
    step.next_obs = list(map(_as_stored, step.next_obs, form.leaves))
    step.action = step.action.astype(form.action.dtype)[()]
    step.reward = float(step.reward)


def _as_stored(array: Array, type_: Type) -> Array:
    if array.dtype == type_.dtype:
        return array
    stored = array.astype(type_.dtype)
    if stored.dtype.kind != "f" and not np.array_equal(stored, array):
        raise InputError(
            f"Replay holds {stored.dtype}, as it was first given, which cannot hold "
            f"{short_repr(array)}."
        )
    return stored


def evident_stack(obs: Array, next_obs: Array) -> int:
    """How many frames an observation stacks, if this step shifts them by one."""
    if obs.dtype != np.uint8 or obs.ndim < 3:
        return 1
    frames, height, width = obs.shape[:3]
    # Three planes are taken for colours, which a blank screen would also seem to shift.
    screens = frames != 3 and frames <= 16 and min(height, width) > 32
    return frames if screens and np.array_equal(obs[1:], next_obs[:-1]) else 1
