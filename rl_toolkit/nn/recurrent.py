"""Cells of recurrent networks, with PyTorch's parameters. `rl.scan` runs one along a sequence."""

import math

from rl_toolkit.autodiff.functions import linear, split
from rl_toolkit.autodiff.tensor import Tensor, full
from rl_toolkit.nn import init
from rl_toolkit.nn.module import Module, Parameter, positive_size


class _Cell(Module):
    _gates: int

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.input_size = positive_size("input_size", input_size)
        self.hidden_size = positive_size("hidden_size", hidden_size)
        bound, rows = 1 / math.sqrt(hidden_size), self._gates * hidden_size
        self.weight_ih, self.weight_hh = (
            Parameter(init.uniform((rows, n), -bound, bound)) for n in (input_size, hidden_size)
        )
        self.bias_ih, self.bias_hh = (
            Parameter(init.uniform((rows,), -bound, bound)) if bias else None for _ in range(2)
        )

    def _zeros(self, x: Tensor) -> Tensor:
        return full((*x.shape[:-1], self.hidden_size), 0, self.weight_hh.dtype, x.device)


class GRUCell(_Cell):
    """One step of a gated recurrent unit (Cho et al., 2014).

    `cell(x, h)` returns the new h. Passing None for h starts from zeros.

    Args:
        input_size: The width of x, which has shape (batch, input_size).
        hidden_size: The width of h, which has shape (batch, hidden_size).
        bias: Whether the gates have bias terms.
    """

    _gates = 3

    def forward(self, x: Tensor, hx: Tensor | None = None) -> Tensor:
        return gru_step(self, input_gates(self, x), self._zeros(x) if hx is None else hx)


class LSTMCell(_Cell):
    """One step of an LSTM (Hochreiter and Schmidhuber, 1997).

    `cell(x, (h, c))` returns the new pair. Passing None for the pair starts from zeros.

    Args:
        input_size: The width of x, which has shape (batch, input_size).
        hidden_size: The width of h and c, which have shape (batch, hidden_size).
        bias: Whether the gates have bias terms.
    """

    _gates = 4

    def forward(self, x: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError("An LSTMCell's state is a pair (h, c).")
        return lstm_step(self, input_gates(self, x), *(hx or [self._zeros(x)] * 2))


def input_gates(cell: _Cell, x: Tensor) -> Tensor:
    """Return the input's share of the gates, which can be computed for a whole sequence at once."""
    return linear(x, cell.weight_ih, cell.bias_ih)


def gru_step(cell: _Cell, given: Tensor, h: Tensor) -> Tensor:
    outer, inner = (split(x, 3, -1) for x in (given, linear(h, cell.weight_hh, cell.bias_hh)))
    reset, update = ((outer[i] + inner[i]).sigmoid() for i in range(2))
    new = (outer[2] + reset * inner[2]).tanh()
    return new + update * (h - new)


def lstm_step(cell: _Cell, given: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    input_, forget, new, output = split(given + linear(h, cell.weight_hh, cell.bias_hh), 4, -1)
    c = forget.sigmoid() * c + input_.sigmoid() * new.tanh()
    return output.sigmoid() * c.tanh(), c
