import contextlib
import os
import signal
import sqlite3
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import assert_same_state, small_recipe

import rl_toolkit as rl
from rl_toolkit.experiments import comparison
from rl_toolkit.experiments.worker import LocalWorkers
from rl_toolkit.runs.folder import RunFolder


@pytest.mark.slow
def test_a_sweep_survives_a_failure_and_does_only_what_is_missing():
    variants = {"base": {}, "low": {"learning_rate": "1e-4"}, "broken": {"env_kwargs": {"nope": 1}}}
    recipe = small_recipe(eval_every=100, eval_episodes=1)
    first = rl.sweep(recipe, variants, [0, 3], out="sweep", episodes=5)
    assert sorted(first.failures) == ["broken/seed-0", "broken/seed-3"]
    alone = rl.run(recipe.replace(seed=3, keep="last"), episodes=5)
    assert_same_state(rl.load("sweep/base/seed-3"), alone.agent)
    assert first.scores["base"][3] == alone.evaluation.mean

    del variants["broken"]
    lines = []
    rl.sweep(recipe, variants, [0, 3, 4], out="sweep", episodes=5, on_progress=lines.append)
    assert [("seed 4" in line) for line in lines] == [True, True]

    result = rl.compare("sweep")
    assert result.runs == {"base": 3, "low": 3}
    assert result.improvement["base"]["low"].value + result.improvement["low"][
        "base"
    ].value == pytest.approx(1)
    assert "too few seeds" in str(result)
    pytest.importorskip("matplotlib")
    rl.plot("sweep", out="curves.svg")
    assert all(
        text in Path("curves.svg").read_text() for text in ("base (3 seeds)", "Gradient norm")
    )


def test_names_cannot_leave_the_folder():
    with pytest.raises(rl.InputError, match="cannot name"):
        rl.sweep(small_recipe(), {"../up": {}}, out="sweep")
    assert not Path("sweep").exists()


def assert_survives_a_kill(find_victim, **options):
    recipe, killed = small_recipe(steps=30_000, checkpoint_every=1000), []

    def kill():
        for _ in range(6000):
            if list(Path("sweep").glob("dqn/seed-0/checkpoints/0*")):
                killed.append(find_victim())
                return os.kill(killed[0], signal.SIGKILL)
            time.sleep(0.01)
        return None

    (thread := threading.Thread(target=kill)).start()
    result = rl.sweep(recipe, seeds=1, out="sweep", episodes=1, **options)
    thread.join()
    assert killed
    assert not result.failures
    assert_same_state(rl.load("sweep/dqn/seed-0"), rl.run(recipe, episodes=1).agent)


def test_a_killed_process_resumes():
    assert_survives_a_kill(
        lambda: next(
            x.pid
            for x in psutil.Process().children()
            if "rl_toolkit.experiments.worker" in x.cmdline()
        )
    )


@pytest.mark.slow
def test_a_killed_dask_worker_resumes():
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, processes=True, **loopback
    ) as cluster:

        def busy():
            address = next(
                name for name, worker in cluster.scheduler.workers.items() if worker.processing
            )
            return next(
                nanny.pid for nanny in cluster.workers.values() if nanny.worker_address == address
            )

        assert_survives_a_kill(busy, scheduler=cluster.scheduler_address)


def test_statistics():
    assert (
        comparison.interquartile_mean([np.array([100.0, 1, 2, 3]), np.array([4.0, 5, 6, -100])])
        == 3.5
    )
    assert comparison.probability_of_improvement([np.array([1, 3]), np.array([1, 2])]) == 0.625
    # Resampling within each stratum cannot move a statistic of constant strata.
    assert comparison.bootstrap_interval(
        comparison.interquartile_mean, [np.zeros(4), np.ones(4)]
    ) == (
        0.5,
        0.5,
        0.5,
    )
    scores = np.random.default_rng(0).normal(size=400)
    _, low, high = comparison.bootstrap_interval(lambda strata: strata[0].mean(), [scores])
    assert high - low == pytest.approx(2 * 1.96 * scores.std() / 20, rel=0.1)


def test_tuning_finds_the_rate_that_learns_prunes_and_resumes():
    pytest.importorskip("optuna")
    recipe, lines = small_recipe("rl_toolkit/ActionReward-v0", steps=200), []
    options = {
        "space": {"Learning-Rate": [0, "5e-2"], "n_steps": {"low": 1, "high": 2}},
        "seeds": 3,
        "out": "a?b %41",
        "episodes": 20,
    }
    rl.tune(recipe, trials=4, on_progress=lines.append, **options)
    result = rl.tune(recipe, trials=12, on_progress=lines.append, **options)
    assert len(lines) == 12
    assert any("pruned" in line for line in lines)
    assert (rl.Recipe.load(result.path).learning_rate, result.mean_return) == (0.05, 1)
    assert Path("a?b %41/study.db").stat().st_size
    with pytest.raises(rl.InputError, match="another recipe"):
        rl.tune(recipe.replace(gamma=0.5), **options)


def test_tensorboard_reads_the_events_of_an_extended_run():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for steps in 300, 600:
        recipe = small_recipe(steps=steps, tensorboard=True, log_every=100, checkpoint_every=200)
        history = rl.run(recipe, "run", resume=True, episodes=1).trainer.history
    events = reader.EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    np.testing.assert_allclose(
        [(x.step, x.value) for x in events],
        [(row["step"], row["loss"]) for row in history],
        rtol=1e-6,
    )


def test_a_sweep_that_is_older_than_a_setting_goes_on_as_one():
    recipe, run = small_recipe(steps=60), Path("sweep/dqn/seed-0")
    rl.sweep(recipe, seeds=1, out="sweep", episodes=1)
    for name in "recipe.toml", "score.json":
        lines = (run / name).read_text().splitlines()
        (run / name).write_text("\n".join(x for x in lines if "eval_epsilon" not in x))
    told = []
    rl.sweep(recipe, seeds=2, out="sweep", episodes=1, on_progress=told.append)
    assert (len(told), rl.compare("sweep").runs) == (1, {"dqn": 2})


def test_a_search_that_is_older_than_a_setting_goes_on():
    pytest.importorskip("optuna")
    options = {"space": {"gamma": [0.5]}, "seeds": 1, "out": "search", "episodes": 1}
    rl.tune(small_recipe(steps=60), trials=1, **options)
    with contextlib.closing(sqlite3.connect("search/study.db")) as database, database:
        change = "UPDATE study_user_attributes SET value_json = replace(value_json, ?, '')"
        database.execute(change, [r"\"eval_epsilon\": 0.0, "])
        (stored,) = database.execute("SELECT value_json FROM study_user_attributes").fetchone()
    assert "eval_epsilon" not in stored
    assert rl.tune(small_recipe(steps=60), trials=2, **options).changes == {"gamma": 0.5}


def test_a_sweep_that_is_stopped_saves_its_runs():
    recipe = rl.Recipe("CartPole-v1", steps=10**8, checkpoint_every=0, log_every=100, eval_every=0)
    job = {"recipe": recipe.to_dict(), "out": "run", "episodes": 1, "path": []}
    with LocalWorkers(1) as pool:
        pool.submit(pool.work, job)
        while not Path("run/recipe.toml").exists():
            time.sleep(0.05)
        time.sleep(1)
    assert RunFolder("run").latest()
