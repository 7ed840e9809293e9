"""Every public name has a docstring, which names its arguments."""

import importlib
import inspect
import re

import pytest
from compatibility.interface import MODULES

import rl_toolkit as rl
from rl_toolkit.agents.actor import Actor

# A tensor comes from `rl.tensor`, and a hook or a layer's `forward` is described by its class.
UNDERSTOOD = {"self", "cls", "args", "kwargs", "trainer"}
BY_THEIR_CLASS = {"forward", "reset", "step", "render"}


def public():
    yield "Actor", Actor
    for suffix in MODULES:
        module = importlib.import_module("rl_toolkit" + suffix)
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield f"rl{suffix}.{name}", value


def unnamed(function):
    try:
        parameters = inspect.signature(function).parameters.keys() - UNDERSTOOD
    except (TypeError, ValueError):  # A property, or an exception.
        return set()
    quoted = " ".join(re.findall(r"`[^`]+`", inspect.getdoc(function)))
    return parameters - set(re.findall(r"\w+", quoted))


@pytest.mark.parametrize(
    ("name", "value"), list(public()), ids=lambda x: x if type(x) is str else ""
)
def test_it_is_described(name, value):
    assert value.__doc__
    assert not value.__doc__.startswith(value.__name__ + "(")
    assert value is rl.Tensor or not unnamed(value)
    for key, member in inspect.getmembers(value) if inspect.isclass(value) else ():
        code = member.fget if isinstance(member, property) else member
        if not key.startswith("_") and getattr(code, "__module__", "").startswith("rl_toolkit"):
            inherits = key in BY_THEIR_CLASS and not code.__doc__
            assert inspect.getdoc(member), key
            assert inherits or not unnamed(member), key
