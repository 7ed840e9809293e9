"""`einsum`, as transposes, sums and matrix products."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.tensor import Tensor, arange, unify_strong
from rl_toolkit.errors import InputError, short_repr

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _LabelledTensor(NamedTuple):
    """A tensor with one letter per axis. The axes of an ellipsis get control characters."""

    x: Tensor
    names: str

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """Transpose and reshape the tensor so that each group of letters becomes one axis."""
        sizes = dict(zip(self.names, self.x.shape, strict=True))
        turned = self.x.transpose([self.names.index(name) for group in groups for name in group])
        return turned.reshape([math.prod(sizes[name] for name in group) for group in groups])

    def summed(self, kept: str) -> "_LabelledTensor":
        axes = tuple(i for i, name in enumerate(self.names) if name not in kept)
        names = "".join(name for name in self.names if name in kept)
        return _LabelledTensor(self.x.sum(axes).astype(self.x.dtype), names) if axes else self


def einsum(subscripts: str, *operands: ArrayLike) -> Tensor:
    """Return the Einstein sum of `operands`, with `subscripts` in NumPy's notation ("bi,oi->bo").

    Operands are multiplied from left to right, without a search for a cheaper order.
    """
    if not isinstance(subscripts, str) or not operands:
        raise InputError(
            f"`einsum` takes a string, then tensors, but got {short_repr(subscripts)} first."
        )
    given = unify_strong(*operands)
    terms, output = _parsed(subscripts, [x.ndim for x in given])
    sizes: dict[str, int] = {}
    for term, x in zip(terms, given, strict=True):
        for name, size in zip(term, x.shape, strict=True):
            if size != 1 and sizes.setdefault(name, size) != size:
                shapes = " and ".join(str(y.shape) for y in given)
                raise InputError(f"Shapes {shapes} do not agree on the axes of '{subscripts}'.")
    result, *rest = (
        _diagonal(_LabelledTensor(x.broadcast_to([sizes.get(name, 1) for name in term]), term))
        for term, x in zip(terms, given, strict=True)
    )
    for i, other in enumerate(rest, 2):
        result = _product(result, other, output + "".join(terms[i:]))
    return result.summed(output).arranged(*output)


def _parsed(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spare = [n - len(term.replace("...", "")) for term, n in zip(terms, ranks, strict=False)]
    fits = all(n == 0 or (n > 0 and "..." in term) for term, n in zip(terms, spare, strict=False))
    if not (len(terms) == len(ranks) and fits and all(map(_TERM.fullmatch, [*terms, output]))):
        raise InputError(
            f"{short_repr(subscripts)} must have a letter for each axis of each operand, as in "
            f"'ij,jk->ik'. The operands have {list(ranks)} axes."
        )
    hidden = "".join(map(chr, range(max(spare))))
    terms = [x.replace("...", hidden[len(hidden) - n :]) for x, n in zip(terms, spare, strict=True)]
    counts = Counter("".join(terms))
    if not arrow:
        output = "..." + "".join(sorted(x for x, n in counts.items() if n == 1 and x not in hidden))
    output = output.replace("...", hidden)
    if len(set(output)) < len(output) or not set(hidden) <= set(output) <= set(counts):
        raise InputError(
            f"The result of {short_repr(subscripts)} must have distinct letters of the operands, "
            "and their ellipsis if they have one."
        )
    return terms, output


def _diagonal(named: _LabelledTensor) -> _LabelledTensor:
    """Take diagonals until no letter appears twice."""
    x, names = named
    for first, name in enumerate(names):
        if (second := names.find(name, first + 1)) > 0:
            others, n = [i for i in range(x.ndim) if i not in (first, second)], x.shape[first]
            square = x.transpose([first, second, *others]).reshape(
                n * n, *(x.shape[i] for i in others)
            )
            along = take_rows(square, arange(n, x.device) * (n + 1))
            return _diagonal(_LabelledTensor(along, name + "".join(names[i] for i in others)))
    return named


def _product(a: _LabelledTensor, b: _LabelledTensor, kept: str) -> _LabelledTensor:
    a, b = a.summed(kept + b.names), b.summed(kept + a.names)
    sizes = dict(zip(a.names + b.names, a.x.shape + b.x.shape, strict=True))
    batch = [name for name in a.names if name in b.names and name in kept]
    inner = [name for name in a.names if name not in kept]
    rows, columns = ([x for x in p.names if x not in q.names] for p, q in ((a, b), (b, a)))
    product = a.arranged(batch, rows, inner) @ b.arranged(batch, inner, columns)
    names = "".join(batch + rows + columns)
    return _LabelledTensor(product.reshape([sizes[name] for name in names]), names)
