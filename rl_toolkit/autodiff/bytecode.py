"""Finds the globals, closure cells and attributes that a function's bytecode reads."""

import dis
import functools
import itertools
import os
import site
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_INSTALLED = tuple(
    os.path.join(x, "") for x in (*site.getsitepackages(), site.getusersitepackages())
)
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")


class AttributeRead(NamedTuple):
    """An attribute that code reads.

    Attributes:
        called: Whether it is called, which tells `optimizer.step(...)` from a counter named `step`.
        of_self: Whether it is read directly from `self`.
    """

    name: str
    called: bool = False
    of_self: bool = True


class CodeReads(NamedTuple):
    """The names that can affect a result. Names that are only set or incremented are left out.

    Attributes:
        passes_self: Whether `self` is passed on, so that other code may know it by another name.
    """

    globals: tuple[str, ...]
    cells: frozenset[str]
    attributes: tuple[AttributeRead, ...]
    passes_self: bool


_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> CodeReads:
    """Return the names that `code` and its nested functions read."""
    steps = [x for x in _instructions(code) if x.opname not in ("COPY", "SWAP", "EXTENDED_ARG")]
    counted = Counter(
        steps[i].argval for i in range(3, len(steps)) if _counts(*steps[i - 3 : i + 1])
    )

    def read(*loads: str) -> list[str]:
        return list(Counter(x.argval for x in steps if x.opname in loads) - counted)

    outer, names, pairs = read("LOAD_GLOBAL"), read(*_ATTRIBUTES), list(itertools.pairwise(steps))
    attributes = [
        AttributeRead(x.argval, x.opname == "LOAD_METHOD" or "NULL" in x.argrepr, _is_self(before))
        for before, x in pairs
        if x.opname in _ATTRIBUTES and x.argval in names
    ]
    if "getattr" in outer:
        texts = (x.argval for x in steps if x.opname == "LOAD_CONST" and type(x.argval) is str)
        attributes += map(AttributeRead, texts)
    passes = any(
        _is_self(x) and after.opname not in (*_ATTRIBUTES, "STORE_ATTR") for x, after in pairs
    )
    return CodeReads(tuple(outer), frozenset(read("LOAD_DEREF")), tuple(attributes), passes)


def _is_self(step: dis.Instruction) -> bool:
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and "self" in names


def _counts(
    load: dis.Instruction, _: dis.Instruction, operation: dis.Instruction, store: dis.Instruction
) -> bool:
    """Return whether four instructions are the end of `n += ...`, or are `n = n + 1`."""
    if operation.opname != "BINARY_OP" or not store.opname.startswith("STORE"):
        return False
    return operation.argrepr.endswith("=") or load.argval == store.argval


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_ours(package: str) -> bool:
    return package == package_of(__name__)


def is_library(package: str) -> bool:
    """Return whether a package is part of Python or installed, judging by its location."""
    module = sys.modules.get(package)
    file = str(getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), ""))
    return package in sys.builtin_module_names or file.startswith((_STANDARD, *_INSTALLED))
