"""The record of a forward pass, and its transposition into a derivative program."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from rl_toolkit.errors import AutodiffError
from rl_toolkit.program.cache import Cache, CacheStats
from rl_toolkit.program.elementwise import add
from rl_toolkit.program.ir import Builder, Params, Primitive, Program, Symbol, Type
from rl_toolkit.program.reductions import sum_to


class Pullback(NamedTuple):
    """The derivative of one operation.

    Attributes:
        program: Maps the output's cotangent and the saved values to the tracked operands'
            cotangents.
        saves: The positions of the operands that the program reads. One past the last is the
            output.
    """

    program: Program
    saves: tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def type_and_pullback(
    op: Primitive, params: Params, types: tuple[Type, ...], tracked: tuple[bool, ...]
) -> tuple[Type, Pullback | None]:
    """Return an operation's result type and its derivative, which saves only what it reads."""
    result = op.infer(*types, *params)
    if not any(tracked) or op.derivative is None or result.dtype.kind != "f":
        return result, None
    builder = Builder()
    cotangent, output, *operands = (builder.input(x) for x in (result, result, *types))
    parts = [
        sum_to(op.derivative(i, cotangent, output, *operands, *params), operand.shape)
        for i, operand in enumerate(operands)
        if tracked[i]
    ]
    program, saves = builder.finish(parts, [cotangent], [*operands, output])
    return result, Pullback(program, tuple(saves))


_serials = itertools.count()


class Node:
    """One operation on the tape. It never refers to its own result, so the tape has no cycles."""

    __slots__ = ("effect", "parents", "pullback", "saved", "serial", "versions")

    def __init__(
        self,
        pullback: Pullback | None,
        parents: Sequence[Any],
        saved: Sequence[Any],
        versions: Sequence[tuple[Any, int]],
    ) -> None:
        self.pullback = pullback
        self.parents = parents  # Per operand: its Node, the leaf itself, or None if untracked.
        self.saved = saved
        self.versions = versions  # The version of each variable that it read.
        self.serial = next(_serials)
        self.effect: Callable[[], None] | None = None  # Runs when a derivative first passes.


class JitResultNode(Node):
    """A stand-in for the tape of a finished `jit` call. `leaves` are its results' sources."""

    __slots__ = ("leaves",)

    def __init__(self, leaves: Iterable[object]) -> None:
        super().__init__(None, (), (), ())
        self.leaves = frozenset(leaves)


class MultiOutputNode(Node):
    """A traced operation with several results, each of which has an `OutputNode`.

    `derivative` returns the pullback program for the output slots that have cotangents.
    """

    __slots__ = ("derivative", "kept")

    def __init__(
        self,
        derivative: Callable[[tuple[int, ...]], Program],
        parents: Sequence[Any],
        versions: Sequence[tuple[Any, int]],
    ) -> None:
        super().__init__(None, parents, (), versions)
        self.derivative, self.kept = derivative, list[Any]()  # The tensors that it saves.


class OutputNode(Node):
    __slots__ = ("slot",)

    def __init__(self, fork: MultiOutputNode, slot: int) -> None:
        super().__init__(None, [fork], (), ())
        self.slot = slot


def next_serial() -> int:
    return next(_serials)


_derivatives: Cache[Program] = Cache(256)


def cache_stats() -> CacheStats:
    """Return the entries, hits, misses and evictions of the cache of derivative programs."""
    return _derivatives.stats()


def clear_cache() -> None:
    """Empty the cache of derivative programs, and reset its statistics."""
    _derivatives.clear()


def _walk(
    roots: Sequence[Any], within: Container[Node] | None = None
) -> tuple[list[Node], list[Any]]:
    nodes, leaves, seen, pending = [], [], set(), list(roots)
    while pending:
        item = pending.pop()
        if item is None or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Node) and (within is None or item in within):
            nodes.append(item)
            pending += item.parents
        else:
            leaves.append(item)
    return nodes, leaves


def sources(root: object) -> set[object]:
    """Return the leaves that a node was computed from, including through finished `jit` calls."""
    nodes, leaves = _walk([root])
    return set(leaves).union(*(node.leaves for node in nodes if isinstance(node, JitResultNode)))


def bytes_saved(x: Any) -> int:
    """Return how many bytes the tape behind a tensor holds. A shared array counts once."""
    nodes, _ = _walk([x._node])
    return sum({id(data): data.nbytes for node in nodes for data in node.saved}.values())


def history(roots: Sequence[Any]) -> tuple[list[Node], list[Any]]:
    """Return the nodes that led to `roots`, latest first, and the leaves that they start from."""
    nodes, leaves = _walk(roots)
    nodes.sort(key=lambda node: -node.serial)
    if JitResultNode in map(type, nodes):
        raise AutodiffError(
            "This value came out of a `jit` function, whose tape ends with the call. "
            "Call `backward` or `grad` inside that function, or `detach()` its result."
        )
    for node in nodes:
        for variable, version in node.versions:
            if variable._version != version:
                raise AutodiffError(
                    f"{variable._label()} was changed after the forward pass, so its gradient "
                    "would be wrong. Call `backward` before the update, or run the forward "
                    "pass again."
                )
    return nodes, leaves


def history_within(roots: Sequence[Any], inner: Container[Node]) -> tuple[list[Node], list[Any]]:
    """Return the same as `history`, treating every node outside `inner` as a leaf."""
    nodes, edge = _walk(roots, inner)
    return sorted(nodes, key=lambda node: -node.serial), edge


def run_effects(nodes: Sequence[Node]) -> None:
    for node in reversed(nodes):
        if effect := node.effect:
            node.effect = None
            effect()


def transpose(
    nodes: Sequence[Node], roots: Sequence[object], types: Sequence[Type], targets: Sequence[object]
) -> Program:
    """Return the program from the roots' cotangents and the saved values to the targets'
    cotangents.

    Every target must be a root or in the roots' history.
    """
    number = {id(item): i for i, item in enumerate(itertools.chain(nodes, targets))}
    steps = []
    for node in nodes:
        step: list[object] = [number[id(node)], node.pullback or node]
        for parent in node.parents:
            if parent is not None:
                step.append(number.get(id(parent)))
        steps.append(tuple(step))
    seeds = tuple(zip([number.get(id(root)) for root in roots], types, strict=True))
    key = tuple(steps), seeds, tuple([number[id(target)] for target in targets])
    if MultiOutputNode in map(type, nodes):  # Such a tape is unique, so skip the cache.
        return _accumulate(*key)
    return _derivatives.get(key, lambda: _accumulate(*key))


def _accumulate(steps: Sequence[Any], seeds: Sequence[Any], targets: Sequence[int]) -> Program:
    """Build the backward pass, which hands each cotangent to the node's parents and sums there."""
    builder = Builder()
    cotangents: dict[int | None, Symbol] = {}
    by_slot: dict[int, dict[int, Symbol]] = {}  # The cotangents of multi-output nodes.

    def contribute(to: int | None, part: Symbol) -> None:
        if to is not None:
            cotangents[to] = add(cotangents[to], part) if to in cotangents else part

    inputs = [builder.input(type_) for _, type_ in seeds]
    for (root, _), seed in zip(seeds, inputs, strict=True):
        contribute(root, seed)
    for node, pullback, *parents in steps:
        if isinstance(pullback, OutputNode):
            by_slot.setdefault(parents[0], {})[pullback.slot] = cotangents[node]
            continue
        if isinstance(pullback, MultiOutputNode):
            program, given = pullback.derivative(tuple(by_slot[node])), [*by_slot[node].values()]
        else:
            program, given = pullback.program, [cotangents[node]]
        saved = [builder.input(type_) for type_ in program.inputs[len(given) :]]
        inputs += saved
        parts = program.evaluate([*given, *saved], builder.record)
        for parent, part in zip(parents, parts, strict=True):
            contribute(parent, part)
    return builder.finish([cotangents[target] for target in targets], inputs)[0]
