"""The built-in feature extractor for sets, whose result does not depend on the order of rows.

This is Deep Sets: Zaheer et al., 2017.
"""

from collections.abc import Mapping

from rl_toolkit import nn
from rl_toolkit.agents.encoders import Encoded, InputShapes
from rl_toolkit.agents.layers import LinearLayers
from rl_toolkit.agents.rows import masked_max, masked_mean
from rl_toolkit.autodiff.functions import concatenate
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.program.ir import Shape


def sets_among(shapes: InputShapes) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """Split a network's inputs by key into the sets and the others. A lone input's key is ""."""
    by_key = shapes if isinstance(shapes, dict) else {"": shapes}
    sets: dict[str, Shape] = {key: shape for key, shape in by_key.items() if len(shape) == 2}
    return sets, {key: shape for key, shape in by_key.items() if key not in sets}


def by_key(x: Encoded) -> Mapping[str, Tensor]:
    return x if isinstance(x, dict) else {"": x}


def is_present(rows: Tensor) -> Tensor:
    return rows[:, :, -1] > 0


def pooled(h: Tensor, present: Tensor) -> Tensor:
    """Return the mean and the maximum over the rows, which keep their scale at any size."""
    return concatenate([masked_mean(h, present), masked_max(h, present)], 1)


def log_count(present: Tensor, like: Tensor) -> Tensor:
    return (present.astype(like.dtype).sum(1, keepdims=True) + 1).log()


class RowLayer(nn.Module):
    """A hidden layer for each row, which also sees a `context` that all rows share."""

    def __init__(self, inputs: int, n_context: int, width: int, linear: LinearLayers) -> None:
        self.own = linear.make(inputs, width, noisy=False)
        self.shared = linear.make(n_context, width, noisy=False) if n_context else None
        self.nonlinearity = nn.Sequential(*linear.nonlinearity(width))

    def forward(self, rows: Tensor, context: Tensor | None) -> Tensor:
        h = self.own(rows)
        out: Tensor = self.nonlinearity(h + self.shared(context)[:, None] if self.shared else h)
        return out


class RowEncoder(nn.Module):
    """Maps a set (batch, rows, inputs) to (batch, rows, width), by the same layers for each row."""

    def __init__(self, inputs: int, n_context: int, linear: LinearLayers) -> None:
        self.width = width = linear.first_width
        self.first = RowLayer(inputs, n_context, width, linear)
        self.second = linear.stack([width, width], noisy=False)

    def forward(self, rows: Tensor, context: Tensor | None) -> Tensor:
        h: Tensor = self.second(self.first(rows, context))
        return h


class SetFeatures(nn.Module):
    """Joins the features of the `others` inputs with a summary of each set, and its size.

    Each row is encoded together with those features, so that it can be related to them.
    """

    def __init__(
        self, sets: dict[str, Shape], others: nn.Module, n_others: int, linear: LinearLayers
    ) -> None:
        self.keys, self.others = tuple(sets), others if n_others else None
        self.encoders = tuple(RowEncoder(shape[1], n_others, linear) for shape in sets.values())
        self.width = n_others + sum(2 * x.width + 1 for x in self.encoders)

    def forward(self, x: Encoded) -> Tensor:
        context = self.others(x) if self.others else None
        features = [] if context is None else [context]
        for key, encode in zip(self.keys, self.encoders, strict=True):
            rows = by_key(x)[key]
            present = is_present(rows)
            features += pooled(encode(rows, context), present), log_count(present, rows)
        return concatenate(features, 1)
