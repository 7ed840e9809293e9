"""What a function's code reads, and whose code it is."""

import dis
import functools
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


class Reads(NamedTuple):
    """Names that matter to the result. One that is only set, or only counted up, does not."""

    globals: tuple[str, ...]
    cells: frozenset[str]
    attributes: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    """Nested code included."""
    instructions = list(_instructions(code))

    def read(loads: tuple[str, ...], store: str) -> tuple[str, ...]:
        counts = Counter(x.argval for x in instructions if x.opname in loads)
        counts.subtract(x.argval for x in instructions if x.opname == store)
        return tuple(name for name, count in counts.items() if count > 0)

    outer = read(("LOAD_GLOBAL",), "STORE_GLOBAL")
    attributes = read(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"), "STORE_ATTR")
    if "getattr" in outer:
        constants = (x.argval for x in instructions if x.opname == "LOAD_CONST")
        attributes += tuple(x for x in constants if isinstance(x, str))
    return Reads(outer, frozenset(read(("LOAD_DEREF",), "STORE_DEREF")), attributes)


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
    """Whether it is part of Python or installed, by where its files are."""
    module = sys.modules.get(package)
    file = str(getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), ""))
    return package in sys.builtin_module_names or file.startswith((_STANDARD, *_INSTALLED))
