"""Metrics reach their files as the run goes, and a resumed run has each row once."""

import shutil
from pathlib import Path

import pytest
from helpers import quick_trainer

import rl_toolkit as rl
from rl_toolkit.runs.metrics import read_csv

TIMES = "seconds", "steps_per_second"


def trainer(out, *callbacks, resume=False, **settings):
    options = {"out": out, "callbacks": callbacks, "resume": resume}
    return quick_trainer("CartPole-v1", 400, options=options, log_every=50, **settings)


def rows_in(folder):
    rows = read_csv(Path(folder, "metrics.csv"))
    return [{k: x for k, x in row.items() if k not in TIMES} for row in rows]


def steps_in_tensorboard(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    found = events.EventAccumulator(f"{folder}/tensorboard").Reload()
    return [x.step for x in found.Scalars("epsilon")]


class Killed(rl.Callback):
    """Copies the folder as a kill at step 275 would leave it. A new column appears before that."""

    def on_step(self, trainer, transition):
        if trainer.step > 120:
            trainer.log("late", 1)
        if trainer.step == 275 and trainer.out.name == "whole":
            shutil.copytree("whole", "killed", ignore=shutil.ignore_patterns(".lock"))


def test_the_file_has_every_row_before_any_checkpoint():
    seen = []

    class Reader(rl.Callback):
        def on_step(self, trainer, transition):
            seen.append(read_csv(Path("run/metrics.csv")) == trainer.history)

    trainer("run", Killed(), Reader(), checkpoint_every=0).run()
    assert seen == [True] * 400


@pytest.mark.parametrize("checkpoint_every", [0, 150])
def test_a_killed_run_resumes_to_the_rows_of_an_unbroken_one(checkpoint_every):
    trainer("whole", Killed(), checkpoint_every=checkpoint_every).run()
    assert rows_in("killed") == rows_in("whole")[:5]
    with pytest.raises(rl.InputError, match="already holds a run"):
        trainer("killed")
    trainer("killed", Killed(), resume=True, checkpoint_every=checkpoint_every).run()
    assert rows_in("killed") == rows_in("whole")


def test_tensorboard_follows_too():
    pytest.importorskip("tensorboard")
    trainer("whole", Killed(), checkpoint_every=150, tensorboard=True).run()
    assert steps_in_tensorboard("killed") == list(range(50, 275, 50))
    trainer("killed", resume=True, tensorboard=True).run()
    assert steps_in_tensorboard("killed") == list(range(50, 401, 50))


def test_metrics_that_are_no_runs_are_never_overwritten():
    Path("mine").mkdir()
    Path("mine/metrics.csv").write_text("mine")
    with pytest.raises(rl.InputError, match=r"holds metrics\.csv"):
        trainer("mine", resume=True)
