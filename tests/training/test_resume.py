import functools
import importlib.util
import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import PRESETS, Counting, assert_same_state, quick_trainer, small_recipe, trained

import rl_toolkit as rl
from rl_toolkit.autodiff import prepared
from rl_toolkit.autodiff.jit import Jit
from rl_toolkit.devices.cpu import CPU, Processor
from rl_toolkit.storage import archive

ROOT = Path(__file__).parents[2]


class StopAt(rl.Callback):
    def __init__(self, step, how=rl.Trainer.stop):
        self.step, self.how = step, how

    def on_update(self, trainer, result):
        if trainer.step >= self.step:
            self.step = 10**9
            self.how(trainer)


def rows(trainer):
    return [{k: v for k, v in row.items() if "second" not in k} for row in trainer.history]


def assert_resumes_exactly(recipe, caplog):
    whole = rl.run(recipe, episodes=1).trainer
    for step in recipe.steps // 3, recipe.steps * 3 // 4:
        assert not rl.run(
            recipe, "run", resume=True, callbacks=[StopAt(step)], episodes=1
        ).trainer.finished
    resumed = rl.run(recipe, "run", resume=True, episodes=1).trainer
    assert_same_state(resumed.agent, whole.agent)
    assert_same_state(rl.load("run"), whole.best)
    assert rows(resumed) == rows(whole)
    assert not caplog.text


@pytest.mark.parametrize("algo", PRESETS)
def test_every_preset(algo, caplog):
    settings = {
        "eval_every": 130,
        "eval_episodes": 2,
        "log_every": 70,
        "normalize_obs": True,
        "final_learning_rate": 0,
    }
    assert_resumes_exactly(small_recipe(algo=algo, **settings), caplog)


@pytest.mark.parametrize("env", ["CartPole-v1", "rl_toolkit/CartPole-v1"])
@pytest.mark.parametrize("algo", ["dqn", "pqn"])
def test_a_callback_changes_no_program_and_so_no_last_bit(env, algo, monkeypatch):
    class Listener(rl.Callback):
        on_step = on_episode_end = on_update = lambda *_: None

    def tasks_of(callbacks):
        tasks = set()
        monkeypatch.setattr(
            CPU, "compile", lambda *x: tasks.add(x[0]) or Processor.compile(CPU, *x)
        )
        monkeypatch.setattr(prepared, "_compiled", functools.cache(Jit))
        rl.run(small_recipe(env, algo), callbacks=callbacks, episodes=1)
        return tasks

    assert set() < tasks_of([]) <= tasks_of([Listener()])


@pytest.mark.parametrize(
    ("env", "needs", "settings"),
    [
        ("Taxi-v4", "gymnasium", {"n_envs": 3}),
        ("CartPole-v1", "gymnasium", {"n_envs": 2, "vectorization": "async"}),
        ("LunarLander-v3", "Box2D", {}),
        (
            "rl_toolkit/Catch-v0",
            "gymnasium",
            {
                "n_envs": 2,
                "prioritized": True,
                "wrappers": [{"FrameStackObservation": {"stack_size": 2}}],
            },
        ),
        ("MinAtar/Breakout-v0", "minatar", {}),
        (
            "ALE/Pong-v5",
            "ale_py",
            {"steps": 150, "batch_size": 2, "env_kwargs": {"max_episode_steps": 40}},
        ),
    ],
)
@pytest.mark.slow
def test_environments(env, needs, settings, caplog):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    assert_resumes_exactly(small_recipe(env, eval_max_steps=20, **settings), caplog)


def test_epsilon_on_resume():
    settings = {"exploration_final_eps": 0.1, "exploration_fraction": 1}
    quick_trainer("CartPole-v1", 1000, options={"out": "run"}, **settings).run(500)
    resumed = quick_trainer("CartPole-v1", 1000, options={"out": "run", "resume": True}, **settings)
    assert (resumed.step, resumed.epsilon) == (500, pytest.approx(0.55))
    resumed.run()
    assert_same_state(resumed.agent, trained("CartPole-v1", 1000, **settings).agent)


def test_a_finished_run_is_reported_extended_and_never_overwritten():
    first = rl.run(small_recipe(), "run", episodes=3)
    written = {path: path.stat().st_mtime_ns for path in Path("run").rglob("[!.]*.*")}
    assert (
        rl.run(rl.Recipe.load("run"), "run", resume=True, episodes=3).evaluation.mean
        == first.evaluation.mean
    )
    with pytest.raises(rl.InputError, match="--resume"):
        rl.run(small_recipe(), "run")
    with pytest.raises(rl.InputError, match=r"`steps` was 600, now 500.*`gamma` was 0.99, now 0.9"):
        rl.run(small_recipe(gamma=0.9, steps=500), "run", resume=True)
    assert written == {path: path.stat().st_mtime_ns for path in Path("run").rglob("[!.]*.*")}
    assert rl.run(small_recipe(steps=800), "run", resume=True, episodes=1).trainer.step == 800
    started = rl.run(rl.Recipe.find("CartPole-v1", steps=1), init_from="run", episodes=1).agent
    assert_same_state(started.model, rl.load("run").model)


@pytest.mark.parametrize("reason", ["state besides", "longer than"])
def test_an_environment_that_cannot_be_restored(reason, caplog, monkeypatch):
    monkeypatch.setattr(
        "rl_toolkit.envs.snapshot.MAX_REPEATED_STEPS", 10 if reason == "longer than" else 1000
    )
    draws = itertools.count()

    def trainer():
        env = gym.wrappers.TransformReward(Counting(70), lambda _: next(draws))
        return quick_trainer(env, n_steps=1, options={"out": "run", "resume": True})

    trainer().run(100)
    (resumed := trainer()).run()
    batch = resumed.replay.sample(500)
    assert (batch.next_obs == batch.obs + 1).all()
    assert caplog.text.count(reason) == 1


def test_an_agent_without_its_checkpoints_is_never_overwritten():
    Path("run").mkdir()
    Path("run/job.log").touch()
    rl.run(small_recipe(), "run", episodes=1)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(rl.InputError, match="no checkpoint"):
        rl.run(small_recipe(), "run", resume=True)


def test_another_machine_is_mentioned_once(caplog, monkeypatch):
    rl.run(small_recipe(), "run", callbacks=[StopAt(100)], episodes=1)
    monkeypatch.setattr(np, "__version__", "9.9")
    assert rl.run(small_recipe(), "run", resume=True, episodes=1).trainer.finished
    assert caplog.text.count("not bit for bit") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_trainer_runs_on(number):
    trainer = quick_trainer(
        "CartPole-v1", options={"callbacks": [StopAt(100, lambda _: signal.raise_signal(number))]}
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert trainer.step == 100
    trainer.run()
    assert_same_state(trainer.agent, trained("CartPole-v1").agent)


def test_an_exception_in_the_environment():
    countdown = itertools.count(-120)

    def trainer():
        env = gym.wrappers.TransformReward(Counting(), lambda _: 1 / next(countdown))
        return quick_trainer(env, options={"out": "run", "resume": True})

    with pytest.raises(ZeroDivisionError):
        trainer().run()
    resumed = trainer()
    assert resumed.step == 120
    resumed.run()
    assert resumed.finished


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: np.nan])
def test_a_mended_environment_resumes_exactly(fault, caplog):
    def trainer(failing_step):
        steps = itertools.count(1)
        env = gym.wrappers.TransformReward(
            gym.make("CartPole-v1"), lambda r: fault() if next(steps) == failing_step else r
        )
        return quick_trainer(env, options={"out": "run", "resume": True})

    with pytest.raises((ZeroDivisionError, rl.EnvError)):
        trainer(123).run()
    resumed = trainer(None)
    assert resumed.step == 122
    resumed.run()
    assert_same_state(resumed.agent, trained("CartPole-v1").agent)
    assert not caplog.text


def test_two_trainers_cannot_write_one_run():
    def intrude(_):
        with pytest.raises(rl.InputError, match="Another process"):
            rl.run(small_recipe(), "run", resume=True)

    stale = quick_trainer("CartPole-v1", options={"out": "run"})
    rl.run(small_recipe(), "run", resume=True, callbacks=[StopAt(100, intrude)], episodes=1)
    with pytest.raises(rl.InputError, match="Another trainer"):
        stale.run()


@pytest.mark.parametrize("pattern", ["checkpoints/0*", "checkpoints/replay/*"])
def test_a_damaged_checkpoint_falls_back(pattern, caplog):
    recipe = small_recipe(checkpoint_every=100)
    rl.run(recipe, "run", callbacks=[StopAt(350)], episodes=1)
    latest = max(Path("run").glob(pattern))
    latest.write_bytes(latest.read_bytes()[:-1])
    assert_same_state(
        rl.run(recipe, "run", resume=True, episodes=1).agent, rl.run(recipe, episodes=1).agent
    )
    assert latest.name in caplog.text
    assert "at step 300" in caplog.text
    assert len(list(Path("run").glob("checkpoints/0*"))) == 2


def test_a_full_disk_leaves_the_last_checkpoint(monkeypatch):
    def write_half(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    recipe = small_recipe(checkpoint_every=100)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        rl.run(
            recipe,
            "run",
            callbacks=[StopAt(250, lambda _: patch.setattr(archive, "save_file", write_half))],
        )
    assert rl.load("run").optimizer._count.item() == 38
    assert_same_state(
        rl.run(recipe, "run", resume=True, episodes=1).agent, rl.run(recipe, episodes=1).agent
    )


@pytest.mark.slow
def test_kills_at_random_points():
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/kills.py", "8"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "8 kills" in done.stdout
    assert " 0 runs differ" in done.stdout
