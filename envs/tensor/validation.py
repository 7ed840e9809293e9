"""Checks a tensor environment's results: shapes and dtypes once, and values in compiled code."""

from collections.abc import Sequence

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.functions import concatenate, flatten
from rl_toolkit.autodiff.indexing import ensure, take_rows
from rl_toolkit.autodiff.tensor import Tensor, as_tensor, tensor, to_default_device
from rl_toolkit.autodiff.trees import Tree, TreeDef
from rl_toolkit.envs.codecs.base import ActionCodec
from rl_toolkit.envs.codecs.continuous import discrete_part
from rl_toolkit.envs.codecs.discrete import BranchedIndexer, JointIndexer
from rl_toolkit.envs.spaces import Space
from rl_toolkit.errors import EnvError, InputError, short_repr
from rl_toolkit.program.ir import BOOL, FLOAT32, FLOAT64, INT64

_NOT_STORED = "This was not stored or learned from."


def _tensor(what: str, value: Tree) -> Tensor:
    try:
        return to_default_device(as_tensor(value))
    except (TypeError, ValueError):
        raise EnvError(f"{what} must be a tensor, not {short_repr(value)}.") from None


def _require(holds: Tensor, checked: Tensor | bool, problem: str) -> None:
    valid = flatten(holds).all(1)
    ensure(valid if checked is True else valid | ~checked, EnvError, f"{problem}. {_NOT_STORED}")


def checked_leaves(method: str, tree: Tree, n_envs: int) -> tuple[TreeDef, list[Tensor]]:
    """Flatten a result, checking that each tensor has one row per sub-environment."""
    found: list[Tree] = []
    treedef = trees.flatten(tree, found)
    parts = [_tensor(f"Each part of what {method} gives", x) for x in found]
    for x in parts:
        if x.shape[:1] != (n_envs,):
            raise EnvError(
                f"{method} gave a tensor of shape {x.shape}, but each needs a first axis of length "
                f"n, here {n_envs}, with a row for each sub-environment."
            )
    return treedef, parts


def checked_state(
    method: str, treedef: TreeDef, parts: list[Tensor], first: TreeDef, kept: Sequence[Tensor]
) -> list[Tensor]:
    """Return a new state's tensors in the order and dtypes of `kept`, which nests as `first`."""
    given = trees.unflatten(treedef, iter(parts))
    try:
        ordered = parts if treedef == first else trees.pick(first, given)
    except (LookupError, TypeError):
        ordered = []
    shapes = [getattr(x, "shape", 0) for x in ordered]
    if len(parts) != len(kept) or shapes != [x.shape for x in kept]:
        before, now = (_shapes(x) for x in (trees.unflatten(first, iter(kept)), given))
        raise EnvError(f"{method} gave a state of the form {now}, but it began as {before}.")
    for new, old in zip(ordered, kept, strict=True):
        if old.dtype.kind != "f" and new.dtype.kind not in ("b" if old.dtype == BOOL else "biu"):
            raise EnvError(
                f"{method} gave {new.dtype} for a part of the state that began as {old.dtype}. "
                "Make them agree with `astype`, or with `dtype=` in `start`."
            )
    return [new.astype(old.dtype) for new, old in zip(ordered, kept, strict=True)]


def _shapes(tree: Tree) -> Tree:
    return trees.map_leaves(lambda x: list(x.shape), tree)


def _one_per_env(what: str, value: Tree, n_envs: int) -> Tensor:
    x = _tensor(what, np.float64(value) if isinstance(value, float) else value)
    if x.shape not in ((), (n_envs,)):
        raise EnvError(f"{what} has shape {x.shape}, but needs one value each: ({n_envs},).")
    return x.broadcast_to((n_envs,))


def checked_reward(value: Tree, n_envs: int, checked: Tensor | bool) -> Tensor:
    x = _one_per_env("The reward", value, n_envs).astype(FLOAT64)
    _require(x.astype(FLOAT32).isfinite(), checked, "The reward is not finite")
    return x


def checked_terminated(value: Tree, n_envs: int, checked: Tensor | bool) -> Tensor:
    x = _one_per_env("`terminated`", value, n_envs)
    if x.dtype != BOOL:
        problem = "`terminated` is not 0 or 1, and `step` must return (state, reward, terminated)"
        _require((x == 0) | (x == 1), checked, problem)
    return x.astype(BOOL)


def checked_observation(
    space: Space, obs: Tree, n_envs: int, checked: Tensor | bool
) -> list[Tensor]:
    """Return the observation's tensors, in the dtypes that they are stored in."""
    try:
        given = space.split(obs)
    except (InputError, ValueError):
        raise EnvError(f"`observe` gave {short_repr(obs)}, which is not in {space}.") from None
    parts = []
    for value, (path, leaf) in zip(given, space.leaves(), strict=True):
        name = "The observation" + "".join(f"[{key!r}]" for key in path)
        x = _tensor(name, value)
        if x.shape != (n_envs, *leaf.shape):
            raise EnvError(
                f"{name} has shape {x.shape}, but {n_envs} rows of {leaf} need "
                f"{(n_envs, *leaf.shape)}. `rl.stack(parts, 1)` stacks vectors as columns."
            )
        parts.append(stored := x.astype(leaf.storage))
        if leaf.storage.kind == "f":
            _require(stored.isfinite(), checked, f"{name} is not finite")
        elif x.dtype not in (BOOL, leaf.storage):
            _require(stored == x, checked, f"{name} is not in {leaf}")
        if leaf.kind == "discrete":
            _require(
                is_within(stored, leaf.starts, leaf.sizes), checked, f"{name} is outside {leaf}"
            )
    return parts


def is_within(x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Return whether each component of each row is in its range, shape (rows, components)."""
    digits = flatten(x) - tensor(starts, INT64, device=x.device)
    return (digits >= 0) & (digits < tensor(sizes, INT64, device=x.device))


def checked_mask(mask: Tree, codec: ActionCodec, goes_on: Tensor | bool) -> Tensor:
    """Return one boolean per column of Q, as `ActionIndexer.mask` does for arrays."""
    if (actions := discrete_part(codec)) is None:
        raise EnvError(f"There is an action mask, but {codec.space} has no discrete part.")
    by_component = isinstance(mask, tuple | list)
    given = concatenate(map(flatten, mask), 1) if by_component else flatten(mask)
    if given.dtype != BOOL:
        _require((given == 0) | (given == 1), True, "An action mask holds more than 0 and 1")
    columns, width = given.astype(BOOL), given.shape[1]
    if isinstance(actions, JointIndexer) and len(actions.sizes) > 1 and width == sum(actions.sizes):
        if width == actions.n and not by_component and mask.ndim == 2:
            raise EnvError(
                f"A flat mask for {actions.space} could be per action or per component. Give a "
                "tuple with one mask per component."
            )
        if by_component or mask.ndim == 2:
            columns = take_rows(columns.T, tensor(actions.components, device=given.device)).all(1).T
    if columns.shape[1] != actions.n:
        raise EnvError(
            f"The action mask has {width} columns, but {actions.space} needs {actions.n}."
        )
    if isinstance(actions, BranchedIndexer):
        for first, size in zip(actions.offsets.tolist(), actions.sizes, strict=True):
            columns = columns & columns[:, first : first + size].any(1, keepdims=True)
    _require(columns.any(1), goes_on, "The action mask allows no action, but the episode goes on")
    return columns
