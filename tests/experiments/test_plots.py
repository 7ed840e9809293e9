from pathlib import Path

import pytest
from helpers import Walk

import rl_toolkit as rl
from rl_toolkit.experiments.plots import _plain


def test_one_run_has_a_true_title_and_its_info():
    class Telling(Walk):
        def notes(self):
            return {"cost in $_$": 3, "is_success": True}

    rl.run(Telling, "run", steps=20, eval_every=10, info_keys=["cost in $_$"])
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        rl.plot("run", out="curves.svg")
    drawn = Path("curves.svg").read_text(encoding="utf-8")
    for text in "Learning curves", "Evaluation cost in $_$", "Training is_success":
        assert text in drawn
    assert "median" not in drawn


def test_numbers_on_axes_are_plain():
    values = [2e6, 1500.5, 0.5, 1e-6, -1e-17, 0.1 + 0.2, -20.0]
    assert " ".join(map(_plain, values)) == "2,000,000 1,500.5 0.5 0.000001 0 0.3 -20"


def test_an_offline_run_counts_updates_and_has_no_empty_panel():
    rl.run(rl.record(lambda *_: 0, Walk, 4), "run", steps=20, log_every=5)
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        rl.plot("run", out="curves.svg")
    drawn = Path("curves.svg").read_text(encoding="utf-8")
    assert [x in drawn for x in ("Updates", "Environment steps", " return")] == [True, False, False]
