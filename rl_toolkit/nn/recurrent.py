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
    """One step of a gated recurrent unit (Cho et al., 2014), with `bias` terms or without.

    `cell(x, h)` takes (batch, `input_size`) and (batch, `hidden_size`), and gives the new h. None
    stands for zeros.
    """

    _gates = 3

    def forward(self, x: Tensor, hx: Tensor | None = None) -> Tensor:
        return gru_step(self, input_gates(self, x), self._zeros(x) if hx is None else hx)


class LSTMCell(_Cell):
    """One step of an LSTM (Hochreiter and Schmidhuber, 1997), with `bias` terms or without.

    `cell(x, (h, c))` takes (batch, `input_size`) and two of (batch, `hidden_size`), and gives the
    new pair. None stands for zeros.
    """

    _gates = 4

    def forward(self, x: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError("An LSTMCell's state is a pair (h, c).")
        return lstm_step(self, input_gates(self, x), *(hx or [self._zeros(x)] * 2))


def input_gates(cell: _Cell, x: Tensor) -> Tensor:
    """The input's share of the gates, which can be worked out for a whole sequence at once."""
    return linear(x, cell.weight_ih, cell.bias_ih)


def gru_step(cell: _Cell, given: Tensor, h: Tensor) -> Tensor:
    outer, inner = (split(x, 3, -1) for x in (given, linear(h, cell.weight_hh, cell.bias_hh)))
    reset, keep = ((outer[i] + inner[i]).sigmoid() for i in range(2))
    new = (outer[2] + reset * inner[2]).tanh()
    return new + keep * (h - new)


def lstm_step(cell: _Cell, given: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    admit, keep, new, show = split(given + linear(h, cell.weight_hh, cell.bias_hh), 4, -1)
    c = keep.sigmoid() * c + admit.sigmoid() * new.tanh()
    return show.sigmoid() * c.tanh(), c
