"""Action numbers, which are the columns of Q: the best, a random one, and the one taken."""

import math

import numpy as np

from rl_toolkit.autodiff.functions import flatten
from rl_toolkit.autodiff.indexing import ensure, take_rows
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor, tensor, where
from rl_toolkit.envs.actions import ActionIndexer, BranchedIndexer
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import INT64, Shape


def expect_shape(shape: Shape, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and x.shape != shape:
            raise InputError(f"`{name}` must have shape {shape}, but has {x.shape}.")


def legal_values(q: Tensor, mask: Tensor | None) -> Tensor:
    """Minus infinity for each illegal action."""
    expect_shape(q.shape, mask=mask)
    return q if mask is None else where(mask, q, -math.inf)


def best_action(q: Tensor, mask: Tensor | None = None) -> Tensor:
    return legal_values(q, mask).argmax(1)


def shuffled_by_chance(q: Tensor, epsilon: Tensor, stream: RandomStream) -> Tensor:
    """With probability `epsilon`, a row becomes noise, whose best legal action is a random one."""
    draws = stream.uniform((len(q), 1 + q.shape[1]))
    chance, noise = draws[:, :1], draws[:, 1:]
    return where(chance < epsilon, noise, q)


def own_actions(numbers: Tensor, actions: ActionIndexer) -> Tensor:
    """A batch of the environment's own actions, from their numbers."""
    table = tensor(actions.table, device=numbers.device)
    return take_rows(table, numbers).reshape(len(numbers), *actions.space.shape)


def taken_action(action: Tensor, actions: ActionIndexer | None, q_shape: Shape) -> Tensor:
    """The numbers of a batch of the environment's own actions."""
    expect_shape(q_shape[:1] + (actions.space.shape if actions else ()), action=action)
    sizes, starts = (actions.sizes, actions.starts) if actions else (q_shape[1:], (0,))
    if action.dtype.kind == "f":
        ensure(action == action.floor(), InputError, "Actions must be whole numbers.")
    digits, number = flatten(action).astype(INT64), None
    if isinstance(actions, BranchedIndexer):
        first, count = (tensor(np.array(x), device=action.device) for x in (starts, sizes))
        message = f"An action in the batch is out of range: expected one in {actions.space}."
        ensure((digits >= first) & (digits < first + count), IndexError, message)
        return digits - first + tensor(actions.offsets, device=action.device)
    for i, (size, start) in enumerate(zip(sizes, starts, strict=True)):
        digit = digits[:, i] - start
        message = f"An action in the batch is out of range: expected {start} to {start + size - 1}."
        ensure((digit >= 0) & (digit < size), IndexError, message)
        number = digit if number is None else number * size + digit
    assert number is not None
    return number
