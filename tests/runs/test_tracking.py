"""`track` logs a whole run once, across resumes, and never harms it."""

import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
from helpers import assert_same_state, call, quick_trainer, small_recipe

import rl_toolkit as rl
from rl_toolkit.runs import trackers, tracking

STEPS = list(range(100, 601, 100))


def run(track, out="run", callbacks=(), **settings):
    recipe = small_recipe(log_every=100, track=track, **settings)
    return rl.run(recipe, out, resume=out is not None, episodes=2, callbacks=callbacks)


class Pause(rl.Callback):
    def on_log(self, trainer, row):
        trainer.log("../cost (€)", 2)
        if row["step"] == 300:
            trainer.stop()


@pytest.fixture
def fake(monkeypatch):
    class Fake(trackers.Tracker):
        title, addresses, steps, ends, agents = "Fake", [], [], [], []

        def open(self, address, name, settings):
            self.addresses.append(address)
            return {"id": name}

        def log(self, rows):
            self.steps += [row["step"] for row in rows]

        def log_agent(self, file):
            self.agents.append(rl.load(file))

        def close(self, outcome, results):
            self.ends.append((outcome, results))

    monkeypatch.setitem(trackers.TRACKERS, "wandb", Fake)
    return Fake


def test_a_paused_run_continues_and_ends_with_its_agent_and_score(fake):
    run("wandb", callbacks=[Pause()])
    result = run("wandb")
    assert (fake.addresses, fake.steps) == ([{}, {"id": "run"}], STEPS)
    finished = {"step": 600, "score": result.evaluation.mean}
    assert fake.ends == [("paused", {"step": 300}), ("finished", finished)]
    assert_same_state(*fake.agents, result.agent)


def test_rows_that_a_kill_makes_the_run_repeat_are_sent_once(fake):
    trainer = quick_trainer(
        "CartPole-v1", 600, options={"out": "run"}, log_every=100, track="wandb"
    )
    trainer.run(200)
    shutil.copytree("run/checkpoints", "earlier")
    trainer.run(200)
    shutil.rmtree("run/checkpoints")
    Path("earlier").rename("run/checkpoints")
    options = {"out": "run", "resume": True}
    quick_trainer("CartPole-v1", 600, options=options, log_every=100, track="wandb").run()
    assert fake.steps == STEPS


def test_a_run_needs_no_folder(fake):
    run("wandb", out=None)
    assert (fake.steps, len(fake.agents), list(Path().iterdir())) == (STEPS, 1, [])


def test_an_error_in_training_marks_the_run_as_failed(fake):
    class Broken(rl.Callback):
        def on_log(self, trainer, row):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run("wandb", callbacks=[Broken()])
    assert (fake.ends, fake.agents) == ([("failed", {"step": 100})], [])


@pytest.mark.parametrize("method", ["open", "log", "log_agent", "close"])
def test_a_broken_tracker_gets_one_notice_and_catches_up_later(method, fake, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(fake, method, lambda *_: 1 / 0)
        assert_same_state(run("wandb").agent, run(None, "plain").agent)
    assert caplog.text.count("Logging to Fake failed (ZeroDivisionError") == 1
    run("wandb")
    assert (fake.steps, fake.ends[-1][0], bool(fake.agents)) == (STEPS, "finished", True)


def test_a_tracker_that_hangs_is_left_behind(fake, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(fake, "open", lambda *_: released.wait() / 0)
    monkeypatch.setattr(tracking, "SECONDS_TO_END", 0.01)
    assert run("wandb").trainer.finished
    assert "no answer in" in caplog.text
    released.set()


def test_a_missing_library_is_named_before_anything_is_written(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(rl.InputError, match=r"\[mlflow\]"):
        run("mlflow")
    assert not Path("run").exists()


@pytest.mark.slow
def test_mlflow_continues_from_another_working_folder(capsys, caplog, monkeypatch, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    run("mlflow", callbacks=[Pause()])
    client = mlflow.MlflowClient()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    found = call(capsys, "train", "--out", tmp_path / "run", "--resume", "--steps", 700)
    (tracked,) = client.search_runs([client.get_experiment_by_name("rl-toolkit").experiment_id])
    name, data = tracked.info.run_id, tracked.data
    assert (tracked.info.status, "Logging to" in caplog.text) == ("FINISHED", False)
    assert (data.params["gamma"], data.params["steps"], data.tags["steps"]) == (
        "0.99",
        "600",
        "700",
    )
    assert (data.metrics["score"], data.metrics["__/cost ___"]) == (found["mean_return"], 2)
    assert sorted(x.step for x in client.get_metric_history(name, "epsilon")) == [*STEPS, 700]
    file = client.download_artifacts(name, "agent.safetensors", ".")
    assert_same_state(rl.load(file), rl.load(tmp_path / "run"))


@pytest.mark.slow
def test_the_runs_of_a_sweep_share_a_new_mlflow_store():
    mlflow = pytest.importorskip("mlflow")
    rl.sweep(small_recipe(track="mlflow"), seeds=2, workers=2, episodes=1)
    found = mlflow.search_runs(experiment_names=["rl-toolkit"], output_format="list")
    assert {x.info.run_name: x.info.status for x in found} == {
        "dqn/seed-0": "FINISHED",
        "dqn/seed-1": "FINISHED",
    }


@pytest.mark.slow
def test_wandb_keeps_its_run_id(caplog, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    for name in "DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    run("wandb", callbacks=[Pause()])
    run("wandb")
    wandb.teardown()
    name, logs = json.loads(Path("run/wandb.json").read_text())["address"]["id"], Path("wandb")
    assert {x.name for x in logs.glob("offline-run-*/*.wandb")} == {f"run-{name}.wandb"}
    logged = b"".join(x.read_bytes() for x in logs.glob("offline-run-*/*.wandb"))
    assert all(x in logged for x in (b"n_steps", b"grad_norm", b"agent.safetensors", b"score"))
    assert "Logging to" not in caplog.text
