"""The built-in network's memory: a cell that sees the features and the previous action."""

from typing import NamedTuple

from rl_toolkit import nn
from rl_toolkit.agents.memory import chosen
from rl_toolkit.autodiff.functions import concatenate, one_hot
from rl_toolkit.autodiff.scan import scan
from rl_toolkit.autodiff.tensor import Tensor, full, where
from rl_toolkit.envs.actions import Actions
from rl_toolkit.nn.recurrent import gru_step, input_gates, lstm_step
from rl_toolkit.program.ir import INT64

Cells = tuple[Tensor, ...]


class State(NamedTuple):
    cells: Cells
    """h, and for an LSTM c."""
    action: Tensor
    """The previous one's number in each branch, or -1."""


class Core(nn.Module):
    """Its output is the cell's beside its input, so what can be seen need not be remembered.

    Sequences have their rows time by time, and `numbers` are the actions taken, (time, batch).
    """

    def __init__(self, kind: str, actions: Actions, inputs: int, size: int) -> None:
        self.n_actions, self.n_branches = actions.n, len(actions.branches)
        self.width = inputs + size
        self.cell = (nn.GRUCell if kind == "gru" else nn.LSTMCell)(inputs + actions.n, size)

    def initial_state(self, n: int) -> State:
        weight = self.cell.weight_hh
        zeros = full((n, self.cell.hidden_size), 0, weight.dtype, weight.device)
        cells = (zeros,) if isinstance(self.cell, nn.GRUCell) else (zeros, zeros)
        return State(cells, full((n, self.n_branches), -1, INT64, weight.device))

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        cells = self._step(self._gates(x, state.action), state.cells)
        return concatenate([x, cells[0]], 1), state._replace(cells=cells)

    def remember(self, state: State, numbers: Tensor) -> State:
        return state._replace(action=numbers.reshape(state.action.shape))

    def unroll(self, x: Tensor, state: State, numbers: Tensor) -> Tensor:
        def step(cells: Cells, gates: Tensor) -> tuple[Cells, Tensor]:
            cells = self._step(gates, cells)
            return cells, cells[0]

        taken = numbers.reshape(len(numbers), *state.action.shape)
        _, h = scan(step, state.cells, self._gates_along(x, state, taken))
        return concatenate([x, h.reshape(len(x), -1)], 1)

    def warm(self, x: Tensor, state: State, numbers: Tensor, real: Tensor) -> State:
        """The state after the steps that are `real`, which are the last ones."""

        def step(cells: Cells, given: tuple[Tensor, Tensor]) -> tuple[Cells, None]:
            return chosen(given[0], self._step(given[1], cells), cells), None

        taken = where(
            real[:, :, None], numbers.reshape(len(real), *state.action.shape), state.action
        )
        cells, _ = scan(step, state.cells, (real, self._gates_along(x, state, taken)))
        return State(cells, taken[-1])

    def _gates(self, x: Tensor, previous: Tensor) -> Tensor:
        marks = one_hot(previous, self.n_actions).any(1).astype(x.dtype)
        return input_gates(self.cell, concatenate([x, marks], 1))

    def _gates_along(self, x: Tensor, state: State, taken: Tensor) -> Tensor:
        previous = concatenate([state.action[None], taken[:-1]]).reshape(len(x), self.n_branches)
        return self._gates(x, previous).reshape(*taken.shape[:2], -1)

    def _step(self, gates: Tensor, cells: Cells) -> Cells:
        if isinstance(self.cell, nn.GRUCell):
            return (gru_step(self.cell, gates, *cells),)
        return lstm_step(self.cell, gates, *cells)
