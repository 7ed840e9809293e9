"""A recurrent model's state as one row of floats per lane, in which all zeros start an episode.

That is the form that actors carry, replay stores and ONNX takes. The last column marks a row that
has begun, and the others are the state's tensors, flattened and joined.
"""

import inspect
import itertools
import math

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.functions import concatenate, flatten
from rl_toolkit.autodiff.tensor import Tensor, full, to_default_device, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.nn import Module
from rl_toolkit.program.ir import FLOAT32, Array

NEEDS_AN_ACTOR = (
    "This agent has a memory, so what it does depends on the episode so far. Make an actor with "
    "`actor = agent.actor()`, call `actor.act(obs)` or `actor.q_values(obs)`, and `actor.reset()` "
    "when an episode starts."
)


def is_recurrent(model: Module) -> bool:
    if not callable(getattr(model, "initial_state", None)):
        return False
    return len(inspect.signature(model.forward).parameters) > 1


def initial_state(model: Module, n: int) -> Tree:
    def checked(x: object) -> Tensor:
        if not isinstance(x, Tensor) or x.shape[:1] != (n,):
            raise InputError(
                "`initial_state(n)` must give a tensor, or a tuple or dict of them, each with a "
                f"first axis of length n, here {n}, but gave {getattr(x, 'shape', short_repr(x))}."
            )
        return to_default_device(x)

    with scope(default_device=model.device):
        return trees.map_leaves(checked, model.initial_state(n))  # type: ignore[attr-defined]


def blank_memory(model: Module, n: int) -> Array | None:
    """That of n lanes at an episode's start. None for a model without one."""
    if not is_recurrent(model):
        return None
    width = sum(x.size for x in trees.leaves_of(initial_state(model, 1)))
    return np.zeros((n, width + 1), FLOAT32)


def chosen(lanes: Tensor, yes: Tree, no: Tree) -> Tree:
    """One state in these lanes, and the other elsewhere."""
    others = iter(trees.leaves_of(no))
    return trees.map_leaves(
        lambda x: where(lanes.reshape(len(x), *[1] * (x.ndim - 1)), x, next(others)), yes
    )


def recalled(model: Module, memory: Tensor) -> Tree:
    """The model's state."""
    blank = initial_state(model, len(memory))
    sizes = [math.prod(x.shape[1:]) for x in trees.leaves_of(blank)]
    if memory.shape[1:] != (sum(sizes) + 1,):
        raise InputError(
            f"This memory has shape {memory.shape}, but needs {sum(sizes) + 1} columns."
        )
    spans = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
    kept = trees.map_leaves(
        lambda x: memory[:, next(spans)].reshape(x.shape).astype(x.dtype), blank
    )
    return chosen(memory[:, -1] != 0, kept, blank)


def packed(state: Tree) -> Tensor:
    parts = [flatten(x).astype(FLOAT32) for x in trees.leaves_of(state)]
    return concatenate([*parts, full((len(parts[0]), 1), 1, FLOAT32, parts[0].device)], 1)
