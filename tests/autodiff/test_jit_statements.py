"""A compiled call equals the eager one, whatever statement reads a value and whatever holds it."""

import argparse
import collections
import dataclasses
import types

import numpy as np
import pytest

import rl_toolkit as rl


@dataclasses.dataclass
class Record:
    k: float = 2.0
    n: int = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float = 2.0
    n: int = 0


class DictWithAttributes(dict):
    def __init__(self):
        self.k, self.n = 2.0, 0


# How to make the holder `h`, and how to name its setting and its counter.
HOLDERS = {
    "namespace": (lambda: types.SimpleNamespace(k=2.0, n=0), "h.k", "h.n"),
    "dataclass": (Record, "h.k", "h.n"),
    "slots": (Slotted, "h.k", "h.n"),
    "class": (lambda: type("Settings", (), {"k": 2.0, "n": 0}), "h.k", "h.n"),
    "inherited": (lambda: type("Settings", (), {"k": 2.0, "n": 0})(), "h.k", "h.n"),
    "dict subclass": (DictWithAttributes, "h.k", "h.n"),
    "vars": (lambda: argparse.Namespace(k=2.0, n=0), "vars(h)['k']", "h.n"),
    "computed name": (Record, "vars(h)['K'.lower()]", "h.n"),
    "dict": (lambda: {"k": 2.0, "n": 0}, "h['k']", "h['n']"),
    "defaultdict": (lambda: collections.defaultdict(lambda: 2.0), "h['k']", "h['n']"),
    "list": (lambda: [2.0, 0], "h[0]", "h[1]"),
    "array": (lambda: np.array([2.0, 0]), "h[0]", "h[1]"),
    "global": (dict, "K", "N"),
}
STATEMENTS = [
    "k = {k} ** 3",
    "k = 1.5; k *= {k}",
    "k = 1.5; k = k + {k}",
    "j = 3; k = {k} * j",
    "k = sum({k} for _ in range(2))",
    "k = 1 if {k} > 2.5 else 4",
    "{n} += 1; k = {k}",
    "{n} = {n} + {k}; k = {k}",
]


def make_function(holder, statement):
    make, k, n = HOLDERS[holder]
    names = {"h": make(), "K": 2.0, "N": 0, "__name__": "script"}
    exec(f"def f(x):\n    global N\n    {statement.format(k=k, n=n)}\n    return x * k", names)
    return names, k, n


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_changed_value_is_seen(holder, statement):
    names, k, n = make_function(holder, statement)
    twin, x = make_function(holder, statement)[0], rl.tensor(1.0)
    compiled = rl.jit(names["f"])
    for value in 3.0, 0.5, 0.5:
        for _ in range(3):
            assert compiled(x).item() == twin["f"](x).item()
        exec(f"{k} = {value}", names)
        exec(f"{k} = {value}", twin)
    assert isinstance(eval(n, names), int | float)


@pytest.mark.parametrize("statement", ["{n} += 1; k = {n}", "{n} += 1; k = 2 if {n} > 50 else 1"])
@pytest.mark.parametrize("holder", sorted(HOLDERS.keys() - {"array"}))
def test_a_counter_that_affects_the_result_is_refused(holder, statement):
    compiled = rl.jit(make_function(holder, statement)[0]["f"])
    with pytest.raises(rl.TraceError, match="changes a Python value that it also reads"):
        [compiled(1.0) for _ in range(3)]


def test_a_counter_counts_each_trace_once():
    names, _, _ = make_function("dataclass", "{n} += 1; k = {k}")
    compiled = rl.jit(names["f"])
    assert [compiled(1.0).item() for _ in range(4)] == [2] * 4
    assert names["h"] == Record(2.0, 1)


def test_an_attribute_that_appears_later_is_seen():
    config = types.SimpleNamespace()
    compiled = rl.jit(lambda x: x * getattr(config, "gain", 1))
    compiled(1.0)
    config.gain = 3
    assert compiled(1.0).item() == 3


@pytest.mark.parametrize(
    ("argument", "statement"),
    [
        ({"h": 1.0}, "a['h'] += 1"),
        ([1.0], "a.append(2)"),
        (np.ones(2), "a *= 2"),
        (Record(), "a.k = 1"),
    ],
)
def test_changing_an_argument_in_place_is_refused(argument, statement):
    exec(f"def f(a): {statement}", names := {})
    with pytest.raises(rl.TraceError, match="changes an argument in place"):
        rl.jit(names["f"])(argument)


def test_a_float_argument_is_refused_as_a_key():
    with pytest.raises(rl.TraceError, match="cannot be a key"):
        rl.jit(lambda x: {0.5: 2}.get(x, 1))(0.5)
