"""Finds the names that a function's code uses, and tells users' code from libraries."""

import dis
import functools
import os
import site
import sys
from types import CodeType
from typing import NamedTuple

_INSTALLED = tuple(
    os.path.join(x, "") for x in (*site.getsitepackages(), site.getusersitepackages())
)
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")


class CodeNames(NamedTuple):
    """The names that can affect a result. Where that is in doubt, a name is included.

    Attributes:
        attributes: Every name in the code, and every string in it that could be a name.
        reflects: Whether the code may reach attributes that it does not name, as `vars` does.
    """

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    reflects: bool


_REFLECTION = frozenset(("vars", "getattr", "__dict__", "asdict", "astuple", "attrgetter"))


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> CodeNames:
    """Return the names that `code` and its nested functions use."""
    outer = [
        x.argval
        for x in dis.get_instructions(code)
        if x.opcode in dis.hasname and "ATTR" not in x.opname and "METHOD" not in x.opname
    ]
    names = [*code.co_names, *(x for x in code.co_consts if type(x) is str and x.isidentifier())]
    for nested in (names_in(x) for x in code.co_consts if isinstance(x, CodeType)):
        outer += nested.globals
        names += nested.attributes
    reflects = not _REFLECTION.isdisjoint(names)
    return CodeNames(tuple(dict.fromkeys(outer)), tuple(dict.fromkeys(names)), reflects)


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_ours(package: str) -> bool:
    return package == package_of(__name__)


def is_library(package: str) -> bool:
    """Return whether a package is part of Python or installed, judging by its location."""
    module = sys.modules.get(package)
    file = str(getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), ""))
    return package in sys.builtin_module_names or file.startswith((_STANDARD, *_INSTALLED))
