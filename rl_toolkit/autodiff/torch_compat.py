"""Errors that name our equivalent of a PyTorch method or keyword argument."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_GRADIENTS = "`grads = loss.backward()` gives the gradients, and `grads[parameter]` one of them"
_FRESH = "nothing: each `loss.backward()` gives new gradients, for `optimizer.step(model, grads)`"
_EQUIVALENTS = {
    "unsqueeze": "`x[:, None]`, with None where the new axis goes",
    "view": "`reshape`",
    "view_as": "`x.reshape(other.shape)`",
    "permute": "`transpose`, with the order of all axes",
    "gather": "`rl.take_along_axis(x, indices, axis)`",
    "clamp": "`clip`",
    "clamp_min": "`x.clip(min=...)`",
    "clamp_max": "`x.clip(max=...)`",
    "expand": "`broadcast_to`",
    "expand_as": "`x.broadcast_to(other.shape)`",
    "masked_fill": "`rl.where(mask, value, x)`",
    "chunk": "`rl.split`",
    "split": "`rl.split`",
    "pow": "`x ** y`",
    "matmul": "`x @ y`",
    "dim": "`ndim`",
    "numel": "`size`, which is a number",
    "float": "`x.astype('float32')`",
    "double": "`x.astype('float64')`",
    "long": "`x.astype(int)`",
    "bool": "`x.astype(bool)`",
    "cpu": "`x.to('cpu')`",
    "cuda": "`x.to('cuda')`",
    "clone": "the tensor itself, which never changes",
    "contiguous": "the tensor itself, which has no layout",
    "copy_": "`assign`",
    "data": "`detach()` to read, and `assign` to write",
    "grad": f"no attribute: {_GRADIENTS}",
    "zero_grad": _FRESH,
    "param_groups": "`optimizer.lr`",
    "register_buffer": "an attribute that is an `rl.Variable`",
}
_KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "unbiased": "ddof", "correction": "ddof"}


def attribute_error(owner: object, name: str) -> AttributeError:
    """Return the error for a missing attribute, with advice if PyTorch has that attribute."""
    text = f"'{type(owner).__name__}' object has no attribute '{name}'"
    advice = f". Here that is {_EQUIVALENTS[name]}." if name in _EQUIVALENTS else ""
    return AttributeError(text + advice, name=name, obj=owner)


def with_numpy_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Accept the empty `dtype` and `out` that `np.mean(x)` passes, and explain PyTorch's `dim`."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in list(kwargs):
            if name in _KEYWORDS:
                raise TypeError(f"`{function.__name__}` takes `{_KEYWORDS[name]}=`, not `{name}=`.")
            if name in ("dtype", "out") and kwargs.pop(name) is not None:
                raise TypeError(
                    f"A tensor's `{function.__name__}` takes no `{name}`. Use `astype`, or give "
                    "NumPy an array: `x.numpy()`."
                )
        return function(*args, **kwargs)

    return checked
