"""Multi-head attention."""

import math

from numpy.typing import ArrayLike

from rl_toolkit.autodiff.functions import linear, split
from rl_toolkit.autodiff.tensor import Tensor, arange, as_tensor, where
from rl_toolkit.nn import init
from rl_toolkit.nn.layers import Dropout, Linear
from rl_toolkit.nn.module import Module, Parameter, positive_size
from rl_toolkit.program.ir import BOOL


class MultiheadAttention(Module):
    """Multi-head attention (Vaswani et al., 2017), with PyTorch's parameters.

    Args:
        embed_dim: The width of the inputs and of the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The dropout probability of the attention weights.
        bias: Whether the projections have a bias.
        batch_first: Whether inputs are (batch, length, width) instead of (length, batch, width).
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = False,
    ) -> None:
        self.embed_dim = positive_size("embed_dim", embed_dim)
        self.num_heads, self.batch_first = positive_size("num_heads", num_heads), batch_first
        if embed_dim % num_heads:
            raise ValueError(f"`embed_dim` ({embed_dim}) must be a multiple of `num_heads`.")
        self.in_proj_weight = Parameter(init.xavier_uniform((3 * embed_dim, embed_dim)))
        self.in_proj_bias = Parameter(init.zeros((3 * embed_dim,))) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            self.out_proj.bias.assign(init.zeros((embed_dim,)))
        self.dropout = Dropout(dropout) if dropout else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: ArrayLike | None = None,
        need_weights: bool = True,
        attn_mask: ArrayLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend from each query to the keys. A query that may see no key gets zero weights.

        In both masks, True hides a key, and floats are added to the scores.

        Args:
            query: The queries, shape (length, batch, width) unless `batch_first`.
            key: The keys, in the same layout.
            value: The values, one per key.
            key_padding_mask: The keys to hide in each row of the batch, shape (batch, keys).
            need_weights: Whether to return the attention weights.
            attn_mask: The keys to hide, shape (queries, keys) or (batch * heads, queries, keys).
            average_attn_weights: Whether the returned weights are averaged over the heads.
            is_causal: Whether to hide from each query the keys that come after it.

        Returns:
            The output in the shape of `query`, and the weights or None. The weights have shape
            (batch, queries, keys), or (batch, heads, queries, keys) if they are not averaged.
        """
        if not (query.ndim == key.ndim == value.ndim and query.ndim in (2, 3)):
            shapes = ", ".join(str(x.shape) for x in (query, key, value))
            raise ValueError(f"Attention takes three tensors of 3 axes, or of 2, not {shapes}.")
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        q, k, v = (
            self._by_head(linear(x, weight, bias))
            for x, weight, bias in zip(
                (query, key, value), split(self.in_proj_weight, 3), biases, strict=True
            )
        )
        scores = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[-1])
        batch, heads, rows, columns = scores.shape
        if key_padding_mask is not None:
            scores = _masked(scores, "key_padding_mask", key_padding_mask, (batch, 1, 1, columns))
        if attn_mask is not None:
            each = (1, 1) if as_tensor(attn_mask).ndim == 2 else (batch, heads)
            scores = _masked(scores, "attn_mask", attn_mask, (*each, rows, columns))
        elif is_causal:
            later = arange(rows, q.device)[:, None] < arange(columns, q.device)
            scores = where(later, -math.inf, scores)
        sees = (scores > -math.inf).any(-1, keepdims=True)
        weights = where(sees, where(sees, scores, 0).softmax(), 0)
        weights = self.dropout(weights) if self.dropout else weights

        out = self.out_proj((weights @ v).swapaxes(1, 2).reshape(batch, rows, self.embed_dim))
        weights = weights.mean(1) if average_attn_weights else weights
        if query.ndim == 2:
            out, weights = out[0], weights[0]
        elif not self.batch_first:
            out = out.swapaxes(0, 1)
        return out, weights if need_weights else None

    def _by_head(self, x: Tensor) -> Tensor:
        """Reshape to (batch, heads, length, width of a head)."""
        if x.ndim == 2:
            x = x[None]
        elif not self.batch_first:
            x = x.swapaxes(0, 1)
        width = self.embed_dim // self.num_heads
        return x.reshape(*x.shape[:2], self.num_heads, width).swapaxes(1, 2)


def _masked(scores: Tensor, name: str, given: ArrayLike, shape: tuple[int, ...]) -> Tensor:
    mask = as_tensor(given, scores.device)
    if mask.size != math.prod(shape) or mask.shape[-1] != shape[-1] or mask.dtype.kind in "iu":
        raise ValueError(
            f"`{name}` is {mask.dtype}{list(mask.shape)}, but must be booleans or floats that fit "
            f"a batch of {len(scores)}, {scores.shape[2]} queries and {shape[-1]} keys. Inputs are "
            "(length, batch, width) unless `batch_first`."
        )
    mask = mask.reshape(shape)
    return where(mask, -math.inf, scores) if mask.dtype == BOOL else scores + mask
