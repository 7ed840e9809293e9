"""`backward`, `grad`, and the function transformations that are built on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from numpy.typing import ArrayLike

from rl_toolkit.autodiff import tape
from rl_toolkit.autodiff.context import context, scope
from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.scan import evaluate_on_tensors
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, full, record, saved_tensors, tensor
from rl_toolkit.autodiff.tracing import Trace
from rl_toolkit.errors import AutodiffError


def _origin(x: Tensor) -> tape.Node | Tensor:
    return x._node or x


def _pull_back(
    nodes: Sequence[tape.Node],
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    targets: Sequence[Tensor],
) -> list[Tensor]:
    """Return the targets' cotangents. They are computed with `bind`, so they are differentiable."""
    roots, types = [_origin(y) for y in outputs], [y._type for y in outputs]
    program = tape.transpose(nodes, roots, types, [_origin(x) for x in targets])
    device = outputs[0].device
    return evaluate_on_tensors(program, [*seeds, *saved_tensors(nodes, device)], device)


def _unit_cotangent(y: Tensor, caller: str) -> Tensor:
    if not isinstance(y, Tensor) or y.size != 1:
        found = f"shape {y.shape}" if isinstance(y, Tensor) else type(y).__name__
        raise AutodiffError(f"`{caller}` needs a scalar tensor, not {found}. Use `sum` or `mean`.")
    one = tensor(1, y.dtype, device=y.device)
    return one.reshape(y.shape) if y.shape else one


def backward(loss: Tensor, into: Gradients | None) -> Gradients:
    seed, device = _unit_cotangent(loss, "backward"), loss.device
    if not loss.requires_grad:
        raise AutodiffError(
            "This loss depends on no trainable parameter and no tensor with requires_grad=True. "
            "Was it computed under `no_grad`, or from detached values?"
        )
    nodes, leaves = tape.history([_origin(loss)])
    if context.trace:
        context.trace.differentiates(nodes, leaves, whole=True)
        with scope(grad_enabled=False):
            parts = _pull_back(nodes, [loss], [seed], leaves)
    else:
        program = tape.transpose(nodes, [_origin(loss)], [loss._type], leaves)
        saved = [data for node in nodes for data in node.saved]
        arrays = program.evaluate([seed._data, *saved], device.apply)
        parts = [
            Tensor(data, leaf._type, device) for data, leaf in zip(arrays, leaves, strict=True)
        ]
    tape.run_effects(nodes)
    gradients = Gradients._of(zip(leaves, parts, strict=True))
    if into is None:
        return gradients
    into._accumulate(gradients)
    return into


def _cotangents(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    tracked = [i for i, y in enumerate(outputs) if y.requires_grad]
    outputs, seeds = [outputs[i] for i in tracked], [seeds[i] for i in tracked]
    nodes, leaves = tape.history([_origin(y) for y in outputs])
    if context.trace:
        context.trace.differentiates(nodes, leaves, whole=False)
    reached = {id(item) for item in (*nodes, *leaves)}
    targets = [x for x in inputs if id(_origin(x)) in reached]
    pulled = _pull_back(nodes, outputs, seeds, targets) if targets else []
    found = dict(zip(targets, pulled, strict=True))
    tape.run_effects(nodes)
    return [found.get(x) for x in inputs]


def on_backward(x: Tensor, effect: Callable[[], None]) -> Tensor:
    """Return `x` unchanged, and call `effect` when a derivative first passes through it."""
    marked = x.reshape(x.shape)
    if marked._node:
        marked._node.effect = effect
    return marked


@overload
def grad(output: Tensor, inputs: Tensor, *, allow_unused: bool = False) -> Tensor: ...
@overload
def grad(
    output: Tensor, inputs: Sequence[Tensor], *, allow_unused: bool = False
) -> list[Tensor]: ...
def grad(
    output: Tensor, inputs: Tensor | Sequence[Tensor], *, allow_unused: bool = False
) -> object:
    """Return the derivative of a scalar with respect to one tensor or several.

    Args:
        output: The scalar tensor to differentiate.
        inputs: A tensor, or a list of tensors.
        allow_unused: Whether an input that `output` does not depend on gets None, not an error.

    Returns:
        A tensor of each input's shape, in a list if `inputs` is one. It can be differentiated
        again.
    """
    listed = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    results = _cotangents([output], [_unit_cotangent(output, "grad")], listed)
    for x, result in zip(listed, results, strict=True):
        if result is None and not allow_unused:
            cause = "" if x.requires_grad else ", which was made without requires_grad=True"
            raise AutodiffError(
                f"The output does not depend on {x._label()}{cause}. "
                "Pass allow_unused=True to get None for it."
            )
    return results[0] if isinstance(inputs, Tensor) else results


def _fresh_input(value: ArrayLike) -> Tensor:
    """Return the same values as a new tensor, so that nested derivatives keep inputs apart."""
    x = as_tensor(value)
    return x.reshape(x.shape) if x.requires_grad else tensor(x, requires_grad=True)


def _seed(value: ArrayLike, like: Tensor) -> Tensor:
    seed = (
        as_tensor(value, like.device)
        if isinstance(value, Tensor)
        else tensor(value, like.dtype, device=like.device)
    )
    if seed.shape != like.shape:
        raise AutodiffError(f"Expected a vector of shape {like.shape}, but got {seed.shape}.")
    return seed.astype(like.dtype)


def _or_zeros(results: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(results, like, strict=True)
    return [full(x.shape, 0, x.dtype, x.device) if r is None else r for r, x in pairs]


def vjp(
    function: Callable[..., Tensor], *primals: ArrayLike
) -> tuple[Tensor, Callable[[ArrayLike], tuple[Tensor, ...]]]:
    """Return `function(*primals)` and its vector-Jacobian product, as `jax.vjp` does.

    The second result is a function that maps a cotangent of the output's shape to a tuple with one
    cotangent per primal.
    """
    with scope(grad_enabled=True):
        inputs = [_fresh_input(x) for x in primals]
        output = function(*inputs)

    def pullback(cotangent: ArrayLike) -> tuple[Tensor, ...]:
        return tuple(_or_zeros(_cotangents([output], [_seed(cotangent, output)], inputs), inputs))

    return output, pullback


def jvp(
    function: Callable[..., Tensor], primals: Sequence[ArrayLike], tangents: Sequence[ArrayLike]
) -> tuple[Tensor, Tensor]:
    """Return `function(*primals)` and its Jacobian-vector product with one of `tangents` each."""
    listed = isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)
    if not listed or len(primals) != len(tangents):
        raise AutodiffError("`jvp` takes two tuples of equal length: jvp(f, (x,), (dx,)).")
    # The pullback is linear, so its own pullback is the forward derivative.
    with scope(grad_enabled=True):
        output, pullback = vjp(function, *primals)
        probe = _fresh_input(full(output.shape, 0, output.dtype, output.device))
        pulled = pullback(probe)
    seeds = [_seed(tangent, x) for tangent, x in zip(tangents, pulled, strict=True)]
    return output, _or_zeros(_cotangents(pulled, seeds, [probe]), [probe])[0]


def value_and_grad(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Any]]:
    """Return a version of `function` that also returns its gradient for the first argument.

    The gradient is a `Tensor` if that argument is a tensor, and `Gradients` if it is a module.
    """

    @functools.wraps(function)
    def both(first: Stateful | ArrayLike, *args: object, **kwargs: object) -> tuple[Tensor, Any]:
        with scope(grad_enabled=True):
            subject = first if isinstance(first, Stateful) else _fresh_input(first)
            value = function(subject, *args, **kwargs)
        if isinstance(subject, Stateful):
            return value, value.backward().select(subject)
        return value, grad(value, subject)

    return both


def custom_vjp(
    forward: Callable[..., ArrayLike], backward: Callable[..., Any]
) -> Callable[..., Tensor]:
    """Return the tensor function `forward` with a derivative of your own.

    `backward(cotangent, output, *inputs)` returns one cotangent per input, or None for zeros. It is
    written in tensor operations, so it compiles and can itself be differentiated.
    """

    @functools.wraps(forward)
    def function(*arguments: ArrayLike) -> Tensor:
        inputs = [as_tensor(x) for x in arguments]
        with scope(grad_enabled=False):
            output = as_tensor(forward(*(x.detach() for x in inputs)), inputs[0].device).detach()
        if not context.grad_enabled or not any(x.requires_grad for x in inputs):
            return output
        trace = Trace(parent=context.trace)
        with scope(trace=trace, grad_enabled=False):
            cotangent, result, *stand_ins = (
                trace.argument(x._type, x.device) for x in (output, output, *inputs)
            )
            given = backward(cotangent, result, *stand_ins)
            given = given if isinstance(given, tuple | list) else [given]
            if len(given) != len(inputs):
                raise AutodiffError(
                    f"`backward` gave {len(given)} cotangents for {len(inputs)} inputs."
                )
            pairs = zip(_or_zeros(given, inputs), inputs, strict=True)
            parts = [trace.read(_seed(part, x)) for part, x in pairs if x.requires_grad]
        optional = [*(x._data for x in stand_ins), *trace.held.values(), result._data]
        program, saves = trace.builder.finish(parts, [cotangent._data], optional)
        operands = [*inputs, *(x.detach() for x in trace.held)]
        record(output, tape.Pullback(program, tuple(saves)), operands)
        return output

    return function
