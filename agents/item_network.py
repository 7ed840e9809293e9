"""The built-in network for `item_actions`, which gives each row of a set its own Q-value."""

import functools
from dataclasses import replace

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.convolutions import convolutions
from rl_toolkit.agents.encoders import Encoded, InputShapes
from rl_toolkit.agents.layers import LinearLayers
from rl_toolkit.agents.networks import BuiltInNetwork, QNetwork, built_in_features, images_among
from rl_toolkit.agents.rows import fold, for_each_row, masked_mean, unfold
from rl_toolkit.agents.set_features import (
    RowEncoder,
    RowLayer,
    by_key,
    is_present,
    log_count,
    pooled,
)
from rl_toolkit.autodiff.functions import concatenate
from rl_toolkit.autodiff.tensor import Tensor


class ItemQNetwork(BuiltInNetwork):
    """Scores each row of the set `key` from the row, a summary of the set, and the other inputs.

    With `dueling`, only the state's value sees the number of rows. The choice among the rows then
    carries over to sizes that training never had.
    """

    def __init__(self, shapes: InputShapes, key: str, config: DQNConfig, limit: int) -> None:
        linear = LinearLayers(config, limit)
        others = dict(shapes) if isinstance(shapes, dict) else {"": shapes}
        self.key = key if isinstance(shapes, dict) else ""
        _, inputs = others.pop(self.key)
        linear.reserve_convolutions(images_among(others))
        for_image = functools.partial(convolutions, config=config)
        self.features, n_others = built_in_features(others, for_image, linear)
        self.has_others, width = bool(others), linear.first_width
        self.encode = RowEncoder(inputs, n_others, linear)
        self.compare = RowLayer(width, n_others + 2 * width, width, linear)
        hidden, plain = config.net_arch or (width, width), replace(config, dueling=False)
        self.output = QNetwork((width,), 1, replace(plain, net_arch=hidden[2:]), None, limit)
        self.value = None
        if config.dueling:
            summary = (n_others + 2 * width + 1,)
            self.value = QNetwork(summary, 1, replace(plain, net_arch=hidden[:1]), None, limit)

    def forward(self, x: Encoded, fractions: Tensor | None = None) -> Tensor:
        rows, context = by_key(x)[self.key], self.features(x) if self.has_others else None
        h, present = self.encode(rows, context), is_present(rows)
        summary = pooled(h, present)
        summary = summary if context is None else concatenate([context, summary], 1)
        by_row = None if fractions is None else for_each_row(fractions, rows.shape[1])
        out: Tensor = unfold(self.output(fold(self.compare(h, summary)), by_row)[:, 0], len(rows))
        if self.value is None:
            return out
        value: Tensor = self.value(concatenate([summary, log_count(present, rows)], 1), fractions)
        return value + out - masked_mean(out, present)[:, None]
