"""Runs a recurrent model for one step, or along sequences."""

from rl_toolkit.agents import memory
from rl_toolkit.agents.encoding import Encoded
from rl_toolkit.agents.networks import RecurrentQNetwork
from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.scan import scan
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.nn import Module


def stepped(model: Module, x: Encoded, state: Tree, *fractions: Tensor) -> tuple[Tensor, Tree]:
    """The outputs, and the new state in the form of the old."""
    result = model(x, state, *fractions)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise InputError(
            f"A recurrent model must return (outputs, state), not {short_repr(result)}."
        )
    old: list[Tensor] = []
    treedef = trees.flatten(state, old)
    try:
        new = trees.pick(treedef, result[1]) if treedef else [result[1]]
    except (LookupError, TypeError, ValueError):
        new = trees.leaves_of(result[1])
    if [getattr(x, "shape", None) for x in new] != [x.shape for x in old]:
        shapes = [getattr(x, "shape", type(x).__name__) for x in trees.leaves_of(result[1])]
        raise InputError(
            f"The model's new state has shapes {shapes}, but `initial_state` gives "
            f"{[x.shape for x in old]}."
        )
    return result[0], trees.unflatten(
        treedef, (x.astype(y.dtype) for x, y in zip(new, old, strict=True))
    )


def after_acting(model: Module, state: Tree, numbers: Tensor) -> Tree:
    """The built-in network remembers the action that was taken."""
    return model.core.remember(state, numbers) if isinstance(model, RecurrentQNetwork) else state


def _by_time(x: Tree, length: int) -> Tree:
    return trees.map_leaves(lambda y: y.reshape(length, len(y) // length, *y.shape[1:]), x)


def unrolled(model: Module, x: Encoded, state: Tree, numbers: Tensor, *fractions: Tensor) -> Tensor:
    """The outputs along sequences, in which `numbers` (time, batch) are the actions taken.

    The rows of `x`, of any fractions and of the result go through the batch for each time in turn.
    """
    if isinstance(model, RecurrentQNetwork):
        return model.unroll(x, state, numbers, *fractions)

    def step(state: Tree, given: Tree) -> tuple[Tree, Tensor]:
        outputs, state = stepped(model, given[0], state, *given[1:])
        return state, outputs

    _, outputs = scan(step, state, _by_time((x, *fractions), len(numbers)))
    flat: Tensor = outputs.reshape(-1, *outputs.shape[2:])
    return flat


def warmed(
    model: Module, x: Encoded, state: Tree, numbers: Tensor, real: Tensor, *fractions: Tensor
) -> Tree:
    """The state after those steps of the sequences that are `real`."""
    if isinstance(model, RecurrentQNetwork):
        return model.warm(x, state, numbers, real)

    def step(state: Tree, given: Tree) -> tuple[Tree, None]:
        counts, x = given
        return memory.chosen(counts, stepped(model, x, state, *fractions)[1], state), None

    return scan(step, state, (real, _by_time(x, len(real))))[0]
