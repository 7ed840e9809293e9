"""A program written against a release keeps working, and the interface grows only on purpose."""

import importlib.util
import json

import pytest
from compatibility import interface

import rl_toolkit as rl

PINNED = json.loads(interface.FILE.read_text())


def changes(pinned, found):
    return {key: (was, found.get(key)) for key, was in pinned.items() if found.get(key) != was}


@pytest.mark.parametrize("part", interface.PARTS)
def test_nothing_is_removed_changed_or_added_unnoticed(part):
    extras = interface.WITH_EXTRAS.items()
    unrun = tuple(f"{x[0]} prints" for module, x in extras if not importlib.util.find_spec(module))
    pinned = {key: value for key, value in PINNED[part].items() if not key.startswith(unrun)}
    found = interface.PARTS[part]()
    assert changes(pinned, found) == {}
    assert found.keys() - pinned.keys() == set(), "Pin these with compatibility/interface.py."


def test_a_changed_default_a_moved_argument_and_a_lost_method_are_seen(monkeypatch):
    def evaluate(
        policy,
        env,
        seed=0,
        episodes=100,
        max_steps=9,
        *,
        epsilon=0.0,
        on_step=None,
        progress=None,
        opponent=None,
    ):
        pass

    monkeypatch.setattr(rl, "evaluate", evaluate)
    monkeypatch.delattr(rl.Trainer, "extend")
    assert set(changes(PINNED["python"], interface.python())) == {
        "rl.evaluate(seed)",
        "rl.evaluate(episodes)",
        "rl.evaluate(max_steps)",
        "rl.Trainer.extend",
        "rl.Trainer.extend(steps)",
        "Trainer has extend",
    }
