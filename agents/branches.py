"""Q's columns in branches, one per component of an action. Without `branching` there is one.

An action's value is the mean of its components' values, so the best action is the best of each
branch. Tavakoli, Pardo and Kormushev, "Action branching architectures", 2018.
"""

import numpy as np

from rl_toolkit.agents.actions import best_action, expect_shape, legal_values
from rl_toolkit.autodiff.functions import one_hot
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.tensor import Tensor, full, tensor
from rl_toolkit.envs.actions import ActionIndexer, BranchedIndexer
from rl_toolkit.program.ir import INT64, Array


class Branches:
    """One branch, of any width. Functions of a row of Q work on what `apart` gives."""

    def apart(self, q: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A row for each branch of each row, and their masks."""
        return q, mask

    def together(self, policy: Tensor) -> Tensor:
        """From each branch's probabilities to the weights of Q's columns, which sum to 1."""
        return policy

    def mean(self, values: Tensor) -> Tensor:
        """From one value per branch to one per row."""
        return values

    def places(self, numbers: Tensor) -> Tensor:
        """From columns of Q to columns of what `apart` gives."""
        return numbers

    def weights(self, numbers: Tensor, q: Tensor) -> Tensor:
        """Those of Q's columns in the values of these actions."""
        return one_hot(numbers, q.shape[1]).astype(q.dtype)

    def best(self, q: Tensor, mask: Tensor | None) -> Tensor:
        """The numbers of each row's best legal action."""
        return best_action(q, mask)

    def at(self, fractions: Tensor, mask: Tensor | None, n: int) -> Tensor:
        """The numbers that lie that far along each branch's legal ones. Q has `n` columns."""
        return (fractions * n).astype(INT64) if mask is None else _legal_at(fractions, mask)


class Several(Branches):
    """Shorter branches are padded with illegal actions."""

    def __init__(self, actions: BranchedIndexer) -> None:
        self._offsets, sizes = actions.offsets, np.array(actions.sizes)[:, None]
        self._count, self._width = len(sizes), int(sizes.max())
        self._real = np.arange(self._width) < sizes
        self._columns = self._offsets[:, None] + np.arange(self._width).clip(max=sizes - 1)

    def _padded(self, x: Tensor) -> Tensor:
        """(batch, branches, width), in which padding repeats a branch's last column."""
        if not self._real.all():
            x = _columns_of(x, self._columns.ravel())
        return x.reshape(len(x), self._count, self._width)

    def apart(self, q: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        expect_shape(q.shape, mask=mask)
        legal = full(q.shape, True, bool, q.device) if mask is None else mask.astype(bool)
        legal = self._padded(legal) & tensor(self._real, device=q.device)
        return self._padded(q).reshape(-1, self._width), legal.reshape(-1, self._width)

    def together(self, policy: Tensor) -> Tensor:
        joined = policy.reshape(-1, self._count * self._width) / self._count
        return joined if self._real.all() else _columns_of(joined, np.flatnonzero(self._real))

    def mean(self, values: Tensor) -> Tensor:
        return values.reshape(-1, self._count).mean(1)

    def places(self, numbers: Tensor) -> Tensor:
        return (numbers - tensor(self._offsets, device=numbers.device)).reshape(-1)

    def weights(self, numbers: Tensor, q: Tensor) -> Tensor:
        return self.together(one_hot(self.places(numbers), self._width).astype(q.dtype))

    def best(self, q: Tensor, mask: Tensor | None) -> Tensor:
        # Of equal values the first wins, so padding never does.
        places = self._padded(legal_values(q, mask)).argmax(2)
        return places + tensor(self._offsets, device=q.device)

    def at(self, fractions: Tensor, mask: Tensor | None, n: int) -> Tensor:
        legal = full((len(fractions), n), True, bool, fractions.device) if mask is None else mask
        legal = self._padded(legal) & tensor(self._real, device=fractions.device)
        return _legal_at(fractions, legal) + tensor(self._offsets, device=fractions.device)


def _legal_at(fractions: Tensor, mask: Tensor) -> Tensor:
    return (mask.cumsum(-1) <= (fractions * mask.sum(-1))[..., None]).sum(-1)


def _columns_of(x: Tensor, columns: Array) -> Tensor:
    return take_rows(x.transpose(1, 0), tensor(columns, device=x.device)).transpose(1, 0)


def branches_of(actions: ActionIndexer | None) -> Branches:
    return Several(actions) if isinstance(actions, BranchedIndexer) else Branches()
