"""Takes in the steps that a user adds, at little cost if they are as the table stores them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_toolkit.autodiff.indexing import ensure, take_rows
from rl_toolkit.autodiff.prepared import Execution, PreparedCall
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import full, host_array, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import BOOL, FLOAT64, INT64, Array, Type
from rl_toolkit.replay.schema import Transition
from rl_toolkit.replay.storage import RowSchema
from rl_toolkit.replay.writer import LaneWriter

Recogniser = Callable[[Tree], list[Array] | None]
"""From an observation to its parts, or to None if it needs a closer look."""
_INTEGERS = frozenset([int, np.int64, np.int32])
_REALS = frozenset([float, int, np.float64, np.float32])


def _for_leaf(type_: Type) -> Recogniser:
    shape, dtype = type_
    short, real = len(shape) == 1 and shape[0] <= 64, dtype.kind == "f"
    is_state = type_ == ((), INT64)

    def recognise(x: Tree) -> list[Array] | None:
        if type(x) is not np.ndarray or x.dtype is not dtype or x.shape != shape:
            return [np.array(x, INT64)] if is_state and type(x) in _INTEGERS else None
        # Summing in Python is several times quicker than any NumPy call on a short vector.
        finite = not real or (math.isfinite(sum(x.tolist())) if short else np.isfinite(x).all())
        return [x] if finite else None

    return recognise


def _recogniser(form: RowSchema) -> Recogniser:
    """For one array, or for a dict or tuple of them."""
    leaves = list(map(_for_leaf, form.leaves))
    if form.treedef is None:
        return leaves[0]
    container: Any
    container, names, inner = form.treedef
    keys = names or range(len(inner))

    def recognise(obs: Tree) -> list[Array] | None:
        if type(obs) is not container or len(obs) != len(leaves) or any(inner):
            return None
        parts = []
        for key, leaf in zip(keys, leaves, strict=True):
            if (part := leaf(obs[key] if container is tuple else obs.get(key))) is None:
                return None
            parts += part
        return parts

    return recognise


class VectorIntake(Stateful):
    """Checks and stores the commonest kind of step, from one vector to another, in one call."""

    _unlisted = frozenset({"_views", "_call"})

    def __init__(self, writer: LaneWriter) -> None:
        self._writer, (shape, dtype) = writer, writer.table.form.leaves[0]
        self._obs = tuple(Variable(np.zeros(shape), dtype) for _ in range(2))
        self._numbers = tuple(Variable([0], dtype) for dtype in (INT64, FLOAT64, BOOL, BOOL))
        self._views = [host_array(x).data for x in (*self._obs, *self._numbers)]
        self._call = PreparedCall(VectorIntake._store, self)

    @staticmethod
    def suits(form: RowSchema) -> bool:
        plain = form.treedef is None and form.mask is None and form.action == ((), INT64)
        return plain and len(form.leaves[0].shape) == 1

    def __execution__(self) -> Execution:
        return Execution()

    def __reduce__(self) -> tuple[object, ...]:
        return VectorIntake, (self._writer,)

    def adds(
        self,
        obs: Tree,
        action: Tree,
        reward: Tree,
        next_obs: Tree,
        terminated: bool,
        truncated: bool,
    ) -> bool:
        """False, with nothing stored, if the step needs a closer look."""
        if type(reward) not in _REALS:
            return False
        before, after, actions, rewards, terminations, truncations = self._views
        try:  # A memoryview takes only its own shape and dtype.
            before[:], after[:], actions[0], rewards[0] = obs, next_obs, action, reward
            terminations[0], truncations[0] = terminated, truncated
            self._call.run()
        except (TypeError, ValueError, OverflowError):
            return False
        return True

    def _store(self) -> None:
        writer, (obs, next_obs), (action, reward, *ends) = self._writer, self._obs, self._numbers
        ensure((obs.isfinite() & next_obs.isfinite()).all() & reward.isfinite(), ValueError, "")
        last = take_rows(dict(writer.table.columns)["next0"], writer.latest % writer.table.capacity)
        writer.latest.assign(where((last == obs).all(), writer.latest, -1))
        step = Transition([obs[None]], action, reward, [next_obs[None]], *ends)
        writer.write(step, real=full((1,), True, BOOL), explored=full((1,), False, BOOL))


class Intake:
    def __init__(self, form: RowSchema) -> None:
        self._form, self._recognise, self._mask = form, _recogniser(form), form.mask
        self._actions = _INTEGERS if form.action == ((), INT64) else frozenset()

    def __reduce__(self) -> tuple[object, ...]:
        return Intake, (self._form,)

    def takes_as_it_is(self, step: Transition) -> bool:
        """If so, the step's observations are now in parts."""
        before, after, mask = self._recognise(step.obs), self._recognise(step.next_obs), step.mask
        usual = type(step.action) in self._actions and type(step.reward) in _REALS
        if not (before and after and usual and math.isfinite(step.reward)):
            return False
        if (mask is not None or self._mask) and not (
            mask is not None and mask.shape == step.next_mask.shape == self._mask
        ):
            return False
        step.obs, step.next_obs, step.reward = before, after, float(step.reward)
        return True
