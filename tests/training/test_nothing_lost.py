"""A run's folder stays whole and tidy, and a resumed run is as it was, or says that it is not."""

import shutil
from pathlib import Path

import pytest
from helpers import assert_same_state, quick_trainer

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent, td_loss


def trainer(agent=None, settings=None, **options):
    return quick_trainer(
        "CartPole-v1", 300, agent, options=options, checkpoint_every=50, **settings or {}
    )


@pytest.mark.parametrize("gone", ["run", "run/checkpoints", "run/checkpoints/replay"])
def test_chunks_that_were_deleted_are_written_again(gone):
    (whole := trainer()).run()
    (first := trainer(out="run")).run(120)
    shutil.rmtree(gone)
    first.run(20)
    (resumed := trainer(out="run", resume=True)).run()
    assert resumed.history[-1]["updates"] == whole.history[-1]["updates"]
    assert trainer(out="run", resume=True).step == 300
    assert_same_state(resumed.agent, whole.agent)


def own(**parts):
    rl.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 2))
    return DQNAgent.for_env("CartPole-v1", model=model, seed=0, **parts)


def test_what_is_frozen_stays_frozen(caplog):
    def begun(**options):
        (made := trainer(own(), **options)).run(100)
        made.agent.model[0].freeze()
        made.agent.model[1].eval()
        made.run(50)
        return made

    (whole := begun()).run()
    begun(out="run")
    (resumed := trainer(own(), out="run", resume=True)).run()
    assert_same_state(resumed.agent, whole.agent)
    loaded = rl.load("run", model=own().model)
    assert [x.requires_grad for x in loaded.model.parameters()] == [False] * 2 + [True] * 4
    assert not caplog.text


def test_what_cannot_be_restored_is_said(caplog):
    (first := trainer(own(loss_fn=lambda *given: td_loss(*given).value * 1), out="run")).run(100)
    first.agent.loss_fn = lambda *given: td_loss(*given).value * 2
    first.agent.model[2].p = 0.5
    first.run(10)
    trainer(own(loss_fn=lambda *given: td_loss(*given).value * 1), out="run", resume=True)
    assert "`loss_fn` was <lambda>" in caplog.text
    assert ".p` was 0.5, now 0.1" in caplog.text


def test_a_start_removes_unfinished_writes_and_nothing_else():
    trainer(out="run").run()
    left = [
        Path("run", x, name)
        for x in ("", "checkpoints/replay")
        for name in (".tmpA1b2C3", ".partial-0f.csv")
    ]
    for path in *left, (mine := Path("run/.tmp-notes")):
        path.touch()
    trainer(out="run", resume=True)
    assert [path for path in (*left, mine) if path.exists()] == [mine]


def test_tensorboard_gets_one_file_with_each_row_once():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {"tensorboard": True, "log_every": 50}
    for steps in 160, 140:
        trainer(settings=settings, out="run", resume=True).run(steps)
        assert len(list(Path("run/tensorboard").iterdir())) == 1
    found = events.EventAccumulator("run/tensorboard").Reload().Scalars("epsilon")
    assert [x.step for x in found] == list(range(50, 301, 50))
