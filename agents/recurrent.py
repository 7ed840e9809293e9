"""A recurrent model's state as one row of floats per lane, in which all zeros start an episode.

That is the form that actors carry, replay stores and ONNX takes. The last column marks a row that
has begun, and the others are the state's tensors, flattened and joined.
"""

import inspect
import itertools
import math
from typing import NamedTuple

import numpy as np

from rl_toolkit import nn
from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.functions import concatenate, flatten, one_hot
from rl_toolkit.autodiff.scan import scan
from rl_toolkit.autodiff.tensor import Tensor, full, to_default_device, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.envs.actions import ActionIndexer
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.nn import Module
from rl_toolkit.nn.recurrent import gru_step, input_gates, lstm_step
from rl_toolkit.program.ir import FLOAT32, INT64, Array

NEEDS_AN_ACTOR = (
    "This agent has a memory, so what it does depends on the episode so far. Make an actor with "
    "`actor = agent.actor()`, call `actor.act(obs)` or `actor.q_values(obs)`, and `actor.reset()` "
    "when an episode starts."
)


def is_recurrent(model: Module) -> bool:
    if not callable(getattr(model, "initial_state", None)):
        return False
    return len(inspect.signature(model.forward).parameters) > 1


def initial_state(model: Module, n: int) -> Tree:
    def checked(x: object) -> Tensor:
        if not isinstance(x, Tensor) or x.shape[:1] != (n,):
            raise InputError(
                "`initial_state(n)` must give a tensor, or a tuple or dict of them, each with a "
                f"first axis of length n, here {n}, but gave {getattr(x, 'shape', short_repr(x))}."
            )
        return to_default_device(x)

    with scope(default_device=model.device):
        return trees.map_leaves(checked, model.initial_state(n))  # type: ignore[attr-defined]


def zero_rnn_state(model: Module, n: int) -> Array | None:
    """That of n lanes at an episode's start. None for a model without one."""
    if not is_recurrent(model):
        return None
    width = sum(x.size for x in trees.leaves_of(initial_state(model, 1)))
    return np.zeros((n, width + 1), FLOAT32)


def where_state(rows: Tensor, yes: Tree, no: Tree) -> Tree:
    """One state in these lanes, and the other elsewhere."""
    others = iter(trees.leaves_of(no))
    return trees.map_leaves(
        lambda x: where(rows.reshape(len(x), *[1] * (x.ndim - 1)), x, next(others)), yes
    )


def unpack_state(model: Module, rnn_state: Tensor) -> Tree:
    """The model's state."""
    blank = initial_state(model, len(rnn_state))
    sizes = [math.prod(x.shape[1:]) for x in trees.leaves_of(blank)]
    if rnn_state.shape[1:] != (sum(sizes) + 1,):
        raise InputError(
            f"This memory has shape {rnn_state.shape}, but needs {sum(sizes) + 1} columns."
        )
    spans = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
    kept = trees.map_leaves(
        lambda x: rnn_state[:, next(spans)].reshape(x.shape).astype(x.dtype), blank
    )
    return where_state(rnn_state[:, -1] != 0, kept, blank)


def pack_state(state: Tree) -> Tensor:
    parts = [flatten(x).astype(FLOAT32) for x in trees.leaves_of(state)]
    return concatenate([*parts, full((len(parts[0]), 1), 1, FLOAT32, parts[0].device)], 1)


Cells = tuple[Tensor, ...]


class CoreState(NamedTuple):
    cells: Cells
    """h, and for an LSTM c."""
    action: Tensor
    """The previous one's number in each branch, or -1."""


class RecurrentCore(nn.Module):
    """Its output is the cell's beside its input, so what can be seen need not be remembered.

    Sequences have their rows time by time, and `action_index` are the actions taken, (time, batch).
    """

    def __init__(self, kind: str, actions: ActionIndexer, inputs: int, size: int) -> None:
        self.n_actions, self.n_branches = actions.n, len(actions.branches)
        self.width = inputs + size
        self.cell = (nn.GRUCell if kind == "gru" else nn.LSTMCell)(inputs + actions.n, size)

    def initial_state(self, n: int) -> CoreState:
        weight = self.cell.weight_hh
        zeros = full((n, self.cell.hidden_size), 0, weight.dtype, weight.device)
        cells = (zeros,) if isinstance(self.cell, nn.GRUCell) else (zeros, zeros)
        return CoreState(cells, full((n, self.n_branches), -1, INT64, weight.device))

    def forward(self, x: Tensor, state: CoreState) -> tuple[Tensor, CoreState]:
        cells = self._step(self._gates(x, state.action), state.cells)
        return concatenate([x, cells[0]], 1), state._replace(cells=cells)

    def with_last_action(self, state: CoreState, action_index: Tensor) -> CoreState:
        return state._replace(action=action_index.reshape(state.action.shape))

    def unroll(self, x: Tensor, state: CoreState, action_index: Tensor) -> Tensor:
        def step(cells: Cells, gates: Tensor) -> tuple[Cells, Tensor]:
            cells = self._step(gates, cells)
            return cells, cells[0]

        taken = action_index.reshape(len(action_index), *state.action.shape)
        _, h = scan(step, state.cells, self._gates_along(x, state, taken))
        return concatenate([x, h.reshape(len(x), -1)], 1)

    def burn_in(
        self, x: Tensor, state: CoreState, action_index: Tensor, valid: Tensor
    ) -> CoreState:
        """The state after the steps that are `valid`, which are the last ones."""

        def step(cells: Cells, given: tuple[Tensor, Tensor]) -> tuple[Cells, None]:
            return where_state(given[0], self._step(given[1], cells), cells), None

        taken = where(
            valid[:, :, None], action_index.reshape(len(valid), *state.action.shape), state.action
        )
        cells, _ = scan(step, state.cells, (valid, self._gates_along(x, state, taken)))
        return CoreState(cells, taken[-1])

    def _gates(self, x: Tensor, previous: Tensor) -> Tensor:
        marks = one_hot(previous, self.n_actions).any(1).astype(x.dtype)
        return input_gates(self.cell, concatenate([x, marks], 1))

    def _gates_along(self, x: Tensor, state: CoreState, taken: Tensor) -> Tensor:
        previous = concatenate([state.action[None], taken[:-1]]).reshape(len(x), self.n_branches)
        return self._gates(x, previous).reshape(*taken.shape[:2], -1)

    def _step(self, gates: Tensor, cells: Cells) -> Cells:
        if isinstance(self.cell, nn.GRUCell):
            return (gru_step(self.cell, gates, *cells),)
        return lstm_step(self.cell, gates, *cells)
