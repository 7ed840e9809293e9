"""Flattens and rebuilds nested tuples, lists, dicts and dataclasses, as JAX does for pytrees."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.stateful import Stateful

T = TypeVar("T")
Tree = Any  # A leaf, or containers of leaves to any depth.
# A container's type, its children's names if any, and their structures. None stands for a leaf.
TreeDef: TypeAlias = "tuple[type, Any, tuple[TreeDef, ...]] | None"
_Opener = Callable[[Tree], tuple[type, object, Iterable[Tree]]]


@functools.lru_cache(maxsize=256)
def _any_container(kind: type) -> _Opener | None:
    """Return the function that opens this kind of container, or None if it is a leaf."""
    if issubclass(kind, tuple | list):
        return lambda tree: (kind, None, tree)
    if issubclass(kind, dict):
        return lambda tree: (kind, tuple(tree), tree.values())
    if kind is Gradients:
        return lambda tree: (kind, _Keys(tree), tree._store.values())
    if not issubclass(kind, Stateful) and dataclasses.is_dataclass(kind):
        names = tuple(field.name for field in dataclasses.fields(kind))
        return lambda tree: (kind, names, [getattr(tree, name) for name in names])
    return None


@functools.lru_cache(maxsize=256)
def records(kind: type) -> _Opener | None:
    """Open only tuples, and dicts in the order of their keys. A list is a leaf, like an array."""
    if issubclass(kind, tuple):
        return lambda tree: (tuple, None, tree)
    if issubclass(kind, dict):
        return lambda tree: (dict, keys := tuple(sorted(tree)), [tree[key] for key in keys])
    return None


def flatten(
    tree: Tree, leaves: list[Tree], containers: Callable[[type], _Opener | None] = _any_container
) -> TreeDef:
    """Append the tree's leaves to `leaves`, and return its structure."""
    opener = containers(type(tree))
    if opener is None:
        leaves.append(tree)
        return None
    kind, names, children = opener(tree)
    return kind, names, tuple([flatten(child, leaves, containers) for child in children])


def leaves_of(tree: Tree) -> list[Tree]:
    leaves: list[Tree] = []
    flatten(tree, leaves)
    return leaves


def pick(treedef: TreeDef, tree: Tree) -> list[Tree]:
    """Return what `tree` holds at each leaf of `treedef`, ignoring anything else in it."""
    if treedef is None:
        return [tree]
    _, names, treedefs = treedef
    children = enumerate(treedefs) if names is None else zip(names, treedefs, strict=True)
    return [leaf for key, child in children for leaf in pick(child, tree[key])]


def unflatten(treedef: TreeDef, leaves: Iterator[object]) -> Tree:
    if treedef is None:
        return next(leaves)
    kind, names, treedefs = treedef
    children = [unflatten(child, leaves) for child in treedefs]
    if names is None:
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    if kind is Gradients:
        gradients = Gradients._of(zip(names.leaves, children, strict=True), names.closed)
        gradients._borrowed = True
        return gradients
    if issubclass(kind, dict):
        return dict(zip(names, children, strict=True))
    instance: object = object.__new__(kind)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(instance, name, child)
    return instance


def has_gradients(treedef: TreeDef) -> bool:
    return treedef is not None and (treedef[0] is Gradients or any(map(has_gradients, treedef[2])))


def map_leaves(function: Callable[[Tree], object], tree: T) -> T:
    leaves: list[Tree] = []
    mapped: T = unflatten(flatten(tree, leaves), map(function, leaves))
    return mapped


class _Keys:
    """The keys of a Gradients, compared by identity."""

    def __init__(self, gradients: Gradients) -> None:
        self.leaves, self.closed = tuple(gradients._store), gradients._closed
        self._key = (*map(id, self.leaves), self.closed)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keys) and self._key == other._key
