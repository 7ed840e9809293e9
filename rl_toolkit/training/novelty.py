"""Measures how new an observation is, by counting visits to the cells of several grids.

Counting in a hash table is from Tang et al., "#Exploration", 2017. Coarse grids tell regions apart
where no state recurs, and fine ones tell single states apart. One more count is that of the rarest
value of any single input, which inputs that are mere noise do not hide.

A lifelong count suits a fixed world, and first visits within an episode suit one that is generated
anew each time. Their product suits both: Henaff, Jiang and Raileanu, "A study of global and
episodic bonuses for exploration in contextual MDPs", 2023.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from rl_toolkit.autodiff.functions import concatenate, flatten, maximum, stack
from rl_toolkit.autodiff.indexing import put_rows, take_along_axis, take_rows
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, arange, tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.envs.spaces import MASK_KEY, Space
from rl_toolkit.program.ir import FLOAT32, FLOAT64, INT64, Array, Type

_GRIDS = 4, 16, 64, 1024  # The cells between an input's first value and its farthest one.
_SINGLE = 1  # The grid whose cells are also counted for each input alone.
_TABLE = 2**18 - 5  # The counters for each grid. A prime number mixes the hashes best.
_NO_CELL = 0

# This extra column has a counter's index for each grid, or `_NO_CELL` if the episode has been in
# that cell before. Rewards are computed from it with the counts of the time of learning.
CELLS, CELLS_TYPE = "novelty_cells", Type((len(_GRIDS) + 1,), np.dtype(np.int32))


class VisitCounts(Stateful):
    """Counts observations in hash tables. The grids follow each input's range, whatever its units.

    Args:
        space: The observation space.
        first: The leaves of a batch of observations. The first of them is the grids' origin.
        seed: The seed of the hash functions.
    """

    def __init__(self, space: Space, first: Sequence[Array], seed: int) -> None:
        leaves = list(space.leaves())
        self._counted = tuple(path[:1] != (MASK_KEY,) or len(leaves) == 1 for path, _ in leaves)
        is_label = [np.full(math.prod(x.shape), x.kind == "discrete") for _, x in leaves]
        self._is_label = Variable(np.concatenate(list(itertools.compress(is_label, self._counted))))
        self._origin = Variable(self._inputs([tensor(x) for x in first])[0])
        self._reach = Variable(np.zeros(self._origin.shape))
        shape = 2, len(self._origin)
        self._factors = Variable(np.random.default_rng(seed).integers(1, _TABLE, shape), INT64)
        # How often each input's cells have changed their size, followed by how often any have.
        self._resizes = Variable(np.zeros(len(self._origin) + 1), FLOAT32)
        # Each row has a count, an index into `_resizes`, and the value there at the latest visit.
        self._counters = Variable(np.zeros((1 + CELLS_TYPE.size * _TABLE, 3)), FLOAT32)
        self._last_episode = Variable(np.full(len(_GRIDS) * _TABLE, -1), INT64)

    def _inputs(self, obs: Sequence[Tensor]) -> Tensor:
        leaves = itertools.compress(obs, self._counted)
        return concatenate([flatten(x).astype(FLOAT64) for x in leaves], 1)

    def visit(self, obs: Sequence[Tensor], episode: Tensor, valid: Tensor) -> Tensor:
        """Count the `valid` rows of a batch, and return their `CELLS`.

        `episode` has a number for each row that no other episode of the run has.
        """
        codes = self._codes(self._inputs(obs), valid)
        grids = arange(len(_GRIDS), valid.device)
        hashes = (codes * self._factors[0]).sum(2)
        cells = 1 + grids * _TABLE + hashes % _TABLE
        singles = (codes[:, _SINGLE] * self._factors[0] + self._factors[1]) % _TABLE
        singles = 1 + len(_GRIDS) * _TABLE + singles
        rarest = take_along_axis(singles, self._counts(singles).argmin(1)[:, None], 1)

        self._add_visits(where(valid[:, None], concatenate([cells, singles], 1), _NO_CELL))
        slots = grids * _TABLE + (hashes + episode[:, None]) % _TABLE
        is_first = take_rows(self._last_episode, slots) != episode[:, None]
        stamps = where(valid, episode, -1)[:, None].broadcast_to(slots.shape)
        self._last_episode.assign(put_rows(self._last_episode, slots.flatten(), stamps.flatten()))
        is_first = concatenate([is_first, is_first[:, -1:]], 1)
        return where(is_first, concatenate([cells, rarest], 1), _NO_CELL)

    def _add_visits(self, cells: Tensor) -> None:
        """Add a visit to each row's cell in each grid, and to that of each single input."""
        n = len(self._origin)
        sources = tensor([n] * len(_GRIDS) + list(range(n)), INT64, device=cells.device)
        columns = self._counts(cells) + 1, sources, take_rows(self._resizes, sources)
        rows = stack([x.astype(FLOAT32).broadcast_to(cells.shape).flatten() for x in columns], 1)
        self._counters.assign(put_rows(self._counters, cells.flatten(), rows))

    def _codes(self, inputs: Tensor, valid: Tensor) -> Tensor:
        """Return an integer for each input's cell in each grid, shape (batch, grids, inputs)."""
        offsets = where(valid[:, None], inputs - self._origin, 0)
        reach = maximum(self._reach, abs(offsets).max(0))
        # Cells change their size only when an input's range doubles, and are then counted anew.
        exponent = _exponent(reach)
        resized = (exponent != _exponent(self._reach)) & (self._reach > 0) & ~self._is_label
        self._resizes.assign(self._resizes + concatenate([resized, resized.any()[None]]))
        self._reach.assign(reach)
        sizes = 2**exponent / tensor(_GRIDS, FLOAT64, device=inputs.device)[:, None]
        cells = (offsets[:, None] / sizes + 0.5).floor() * (2 * exponent + 4099)
        return where(self._is_label, offsets[:, None], cells).astype(INT64)

    def _counts(self, cells: Tensor) -> Tensor:
        return take_rows(self._counters, cells.astype(INT64))[..., 0]

    def novelty(self, cells: Tensor) -> Tensor:
        """Return 1 / sqrt(count) for each of `cells`.

        A cell gives 0 if it has had no visit since its size changed. It may no longer exist, and
        would then keep its low count and lure the agent for ever.
        """
        counters = take_rows(self._counters, cells.astype(INT64))
        count, source, resizes = (counters[..., i] for i in range(3))
        is_live = (cells != _NO_CELL) & (resizes == take_rows(self._resizes, source.astype(INT64)))
        return where(is_live, 1 / count.clip(min=1).sqrt(), 0)

    def rarity(self, cells: Tensor) -> Tensor:
        """Return the mean of 1 / count over the grids, for each row of `cells`.

        A first visit gives 0, since all are first visits where states never recur.
        """
        counts = self._counts(cells[:, :-1])
        return where((cells[:, :-1] != _NO_CELL) & (counts > 1), 1 / counts, 0).mean(-1)


def _exponent(reach: Tensor) -> Tensor:
    """Return the exponent of the power of two that covers each input's reach."""
    return (where(reach > 0, reach, 1).log() / math.log(2) + 0.999).floor()


def is_repeat(cells: Tensor) -> Tensor:
    """Return whether each row's episode had been in its cell of the finest grid before."""
    return cells[:, -1] == _NO_CELL
