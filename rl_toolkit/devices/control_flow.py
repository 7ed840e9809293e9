"""Loops and branches over whole tasks, each of which commits its state before the next begins."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from rl_toolkit.program.ir import Instruction, Program
from rl_toolkit.program.loops import repeat

Leaf = Any  # A task, in whichever form the calling layer holds it.
# The cost in nanoseconds after which a native loop returns to Python, so that Ctrl-C works.
FUEL = 20_000_000


@dataclass(frozen=True)
class If:
    test: Leaf
    body: Sequence[Statement]


@dataclass(frozen=True)
class While:
    """A loop. Its test may change state, but testing twice in a row must equal testing once."""

    test: Leaf
    body: Sequence[Statement]


Statement: TypeAlias = Leaf | If | While


def tasks_in(steps: Sequence[Statement]) -> Iterator[Leaf]:
    for step in steps:
        if isinstance(step, If | While):
            yield step.test
            yield from tasks_in(step.body)
        else:
            yield step


def map_tasks(function: Callable[[Leaf], Leaf], step: Statement) -> Statement:
    if isinstance(step, If | While):
        kind = If if isinstance(step, If) else While
        return kind(function(step.test), tuple(map_tasks(function, x) for x in step.body))
    return function(step)


class Jump(NamedTuple):
    """A row of a jump table: a task, and the rows to go to if it returns true or false."""

    leaf: Leaf
    yes: int
    no: int
    loops: bool = False


def to_jumps(steps: Sequence[Statement], first: int = 0, then: int | None = None) -> list[Jump]:
    """Flatten `steps` to rows numbered from `first`, which end by jumping to `then` or past the
    end.
    """
    rows: list[Jump] = []
    for i, step in enumerate(steps, 1):
        at = first + len(rows)
        after = at + len(list(tasks_in([step]))) if then is None or i < len(steps) else then
        if isinstance(step, If | While):
            loops = isinstance(step, While)
            onward = at if loops else after
            rows.append(Jump(step.test, at + 1 if step.body else onward, after, loops))
            rows += to_jumps(step.body, at + 1, onward)
        else:
            rows.append(Jump(step, after, after))
    return rows


def cost_of(program: Program) -> int:
    """Return a rough estimate of the nanoseconds that one core needs for a program."""
    types = program.types

    def cost(x: Instruction) -> int:
        sizes = [types[i].size for i in x.operands]
        if x.op is repeat:
            return int(x.params[0].length * cost_of(x.params[0].body))
        if x.op.name == "matmul":
            return math.isqrt(x.type.size * math.prod(sizes)) // 32
        if x.op.name.startswith("conv"):
            return max(x.type.size, *sizes) * 8
        if x.op.name == "put":
            return sizes[2]
        if x.op.name in ("take", "reshape", "window"):  # These may be views of a whole table.
            return x.type.size * (x.op.name == "take")
        return max([x.type.size, *sizes]) // 4

    return 20 + sum(2 + cost(x) for x in program.instructions)
