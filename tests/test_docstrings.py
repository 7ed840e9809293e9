"""Docstrings are whole sentences, and public ones describe their arguments and their result."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
from compatibility.interface import MODULES

import rl_toolkit as rl
from rl_toolkit.agents.actor import Actor

ROOT = Path(__file__).parents[1]
SOURCES = sorted(
    x for name in ("agents", "envs", "rl_toolkit") for x in (ROOT / name).glob("**/*.py")
)
UNDERSTOOD = {"self", "cls", "args", "kwargs", "trainer"}
# These openings refer to something that a reader of the docstring alone cannot see.
DANGLING = re.compile(
    r"(It|Its|They|Their|Those|That|These|Of|Or|And|But|As|With|Without|By|For|From|In|Then|Else)"
    r"\b(?!-)"
)
SECTION = re.compile(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", re.MULTILINE)
MOST_ARGUMENTS_IN_PROSE = 3


def problems_in(function, doc):
    """List what keeps `doc` from describing the arguments and the result of `function`."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # A property, or an exception.
        return []
    names = signature.parameters.keys() - UNDERSTOOD
    listed = "".join(SECTION.findall(doc))
    entries = dict(re.findall(r"^    \**(\w+): (.*(?:\n {8}.*)*)", listed, re.MULTILINE))
    entries |= dict(re.findall(r"^- `(\w+)` \(.*?\): (.*)", doc, re.MULTILINE))  # Settings.
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", doc))))
    in_prose = quoted if len(names) <= MOST_ARGUMENTS_IN_PROSE else set()
    problems = [f"{x} is not described" for x in names - in_prose - entries.keys()]
    problems += [
        f"{x} only repeats its name"
        for x, text in entries.items()
        if set(re.findall(r"\w+", text.lower())) <= {"the", "a", *x.split("_")}
    ]
    returns = not inspect.isclass(function) and signature.return_annotation not in (None, "None")
    if returns and not re.search(r"\b[Rr]eturns?\b", doc):
        problems.append("the result is not described")
    return problems


def public():
    yield "Actor", Actor
    for suffix in MODULES:
        module = importlib.import_module("rl_toolkit" + suffix)
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield f"rl{suffix}.{name}", value


@pytest.mark.parametrize(
    ("name", "value"), list(public()), ids=lambda x: x if type(x) is str else ""
)
def test_a_public_name_is_described(name, value):
    assert value.__doc__
    assert not value.__doc__.startswith(value.__name__ + "(")
    if value not in (rl.Tensor, rl.no_grad):  # The first is not called, and the second is no value.
        assert not problems_in(value, inspect.getdoc(value))
    for key, member in inspect.getmembers(value) if inspect.isclass(value) else ():
        code = member.fget if isinstance(member, property) else member
        if not key.startswith("_") and getattr(code, "__module__", "").startswith("rl_toolkit"):
            assert inspect.getdoc(member), key
            if code.__doc__:  # An override without a docstring is described by its base class.
                assert not problems_in(member, inspect.getdoc(member)), key


def test_filler_is_not_a_description():
    def train(agent, env, steps, seed) -> int: ...

    filler = "Gives a count. `agent`, `env`, `steps` and `seed` are as usual."
    assert len(problems_in(train, filler)) == 5
    listed = "Return the steps.\n\nArgs:\n" + "".join(
        f"    {x}: The {x}.\n" for x in ("agent", "env", "steps", "seed")
    )
    assert len(problems_in(train, listed)) == 4


def test_no_docstring_opens_with_a_dangling_word():
    found = []
    for file in SOURCES:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if is_text and DANGLING.match(str(node.value.value)):
                found.append(f"{file.relative_to(ROOT)}:{node.lineno}")
    assert not found
