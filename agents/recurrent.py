"""The built-in recurrent layer, and the packed form of any recurrent model's state.

Actors, replay and ONNX hold the state as one row of floats per episode: its tensors flattened and
joined, then a column that is 1 once the episode has begun. A row of zeros starts an episode.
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
from rl_toolkit.envs.codecs.discrete import ActionIndexer
from rl_toolkit.envs.tensor.simulation import where_rows
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.nn import Module
from rl_toolkit.nn.recurrent import gru_step, input_gates, lstm_step
from rl_toolkit.program.ir import FLOAT32, INT64, Array

NEEDS_AN_ACTOR = (
    "This agent is recurrent, so what it does depends on the episode so far. Make an actor with "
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
    """Return the packed state of `n` new episodes, or None for a feedforward model."""
    if not is_recurrent(model):
        return None
    width = sum(x.size for x in trees.leaves_of(initial_state(model, 1)))
    return np.zeros((n, width + 1), FLOAT32)


def where_state(rows: Tensor, yes: Tree, no: Tree) -> Tree:
    """Return the state `yes` in the given rows, and `no` in the others."""
    others = iter(trees.leaves_of(no))
    return trees.map_leaves(lambda x: where_rows(rows, x, next(others)), yes)


def unpack_state(model: Module, rnn_state: Tensor) -> Tree:
    """Convert packed rows to the state in the model's own form."""
    blank = initial_state(model, len(rnn_state))
    sizes = [math.prod(x.shape[1:]) for x in trees.leaves_of(blank)]
    if rnn_state.shape[1:] != (sum(sizes) + 1,):
        raise InputError(f"The recurrent state {rnn_state.shape} needs {sum(sizes) + 1} columns.")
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
    """The cell's state (h, and c for an LSTM), and the previous action's indices or -1."""

    cells: Cells
    action: Tensor


class RecurrentCore(nn.Module):
    """A GRU or LSTM layer that is also given the previous action.

    Its output is its input joined with the cell's output, so what is visible need not be
    remembered. Sequences are time-major, and `action_index` has shape (time, batch).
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
        """Return the state after the `valid` steps, which come last in each sequence."""

        def step(cells: Cells, given: tuple[Tensor, Tensor]) -> tuple[Cells, None]:
            return where_state(given[0], self._step(given[1], cells), cells), None

        taken = action_index.reshape(len(valid), *state.action.shape)
        taken = where(valid[:, :, None], taken, state.action)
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
