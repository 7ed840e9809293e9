"""Other people's packages go through check, train, resume, eval and export."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import QUICK, assert_same_state, call, outside

import rl_toolkit as rl
from rl_toolkit.cli.main import main

SHORT = QUICK | {"steps": 120, "net_arch": [8], "eval_every": 60, "eval_episodes": 1}
FACTORIES = """
def highway():  # Gymnasium would take this name for highway-v0.
    import gymnasium, highway_env

    env = gymnasium.make("highway-fast-v0")
    env.unwrapped.configure({"duration": 4, "vehicles_count": 1, "simulation_frequency": 1})
    return env


def stocks():
    import gym_anytrading, gymnasium, numpy, pandas

    table = pandas.DataFrame({"Close": 50 + numpy.sin(numpy.arange(200))})
    return gymnasium.make("stocks-v0", df=table, window_size=3, frame_bound=(3, 20))


def pool():
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=4)
"""
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    Path("theirs.py").write_text(FACTORIES)
    monkeypatch.syspath_prepend(tmp_path)
    return __import__("theirs")


@pytest.mark.parametrize(
    ("needs", "env", "extra"),
    [
        ("highway_env", "theirs:highway", []),
        ("minigrid", "minigrid:MiniGrid-Empty-5x5-v0", []),
        ("minigrid", "minigrid:MiniGrid-Empty-5x5-v0", ["--n-envs=2", "--vectorization=async"]),
        ("popgym", "popgym:popgym-RepeatPreviousEasy-v0", ["--n-envs=2"]),
        ("gym_anytrading", "theirs:stocks", []),
        ("envpool", "theirs:pool", []),
    ],
)
def test_every_command(needs, env, extra, theirs, capsys, monkeypatch):
    pytest.importorskip(needs)
    monkeypatch.setattr("rl_toolkit.workflows.check.MAX_SECONDS", 0.2)
    assert call(capsys, "check", env)["episodes"] > 0
    flags = [f"--{name}={value}" for name, value in SHORT.items()]
    assert call(capsys, "train", env, *flags, *extra, "--out=run", "--episodes=2")["finished"]
    resumed = call(capsys, "train", "--out=run", "--resume", "--steps=160", "--episodes=2")
    assert resumed["steps"] == 160
    assert main(["eval", "run"]) == 2
    assert capsys.readouterr().err.endswith(f"--env {env}\n")
    assert call(capsys, "eval", "run", "--env", env, "--episodes=2")["episodes"] == 2
    runtime = pytest.importorskip("onnxruntime")
    call(capsys, "export", "run", "--out=policy.onnx")
    assert "q_values" in [x.name for x in runtime.InferenceSession("policy.onnx").get_outputs()]


def test_highway_is_evaluated_and_resumed_as_it_was_configured(theirs):
    pytest.importorskip("highway_env")
    whole = rl.run(theirs.highway(), episodes=3, **SHORT)
    assert whole.evaluation.lengths.max() == 4

    stop = rl.Callback()
    stop.on_evaluation = lambda trainer, evaluation: trainer.stop()
    rl.run(theirs.highway(), "run", episodes=1, callbacks=[stop], **SHORT)
    assert rl.Recipe.load("run").env is None
    resumed = rl.run(theirs.highway(), "run", resume=True, episodes=1)
    assert_same_state(resumed.trainer.agent, whole.trainer.agent)


def test_a_recipe_never_names_another_table():
    table = pytest.importorskip("gym_anytrading.datasets").STOCKS_GOOGL.copy()
    rl.run(gym.make("stocks-v0", df=table), "same", episodes=1, eval_max_steps=5, **SHORT)
    assert rl.Recipe.load("same").env == "gym_anytrading:stocks-v0"
    table.iloc[1000, 3] *= 2  # A row that `repr` leaves out.
    rl.run(gym.make("stocks-v0", df=table), "other", episodes=1, eval_max_steps=5, **SHORT)
    assert rl.Recipe.load("other").env is None


@pytest.mark.parametrize(
    ("module", "env"),
    [
        ("minigrid", "MiniGrid-Empty-5x5-v0"),
        ("popgym.envs", "popgym-RepeatPreviousEasy-v0"),
        ("highway_env", "merge-v0"),
    ],
)
def test_a_run_records_the_module(module, env):
    pytest.importorskip(module)
    rl.run(env, "run", steps=2, episodes=1, eval_max_steps=2)
    assert rl.Recipe.load("run").env == f"{module}:{env}"


@pytest.mark.slow
def test_minigrid_learns_as_it_comes():
    pytest.importorskip("minigrid")
    done = outside("train", "minigrid:MiniGrid-Empty-5x5-v0", "--steps=15000", "--json")
    result = json.loads(done.stdout)
    assert (result["mean_return"] >= 0.8, result["findings"]) == (True, [])
    assert done.stderr.count("will not see obs['mission']") == 1


def test_a_pool_that_steps_some_sub_envs_at_a_time_is_refused():
    pool = pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)
    with pytest.raises(rl.EnvError, match="batch_size"):
        rl.run(pool, steps=10)


def test_a_pools_episodes_are_whole():
    pool = pytest.importorskip("envpool").make_gymnasium("MountainCar-v0", num_envs=3)
    result = rl.run(pool, episodes=4, **SHORT | {"steps": 1300})
    rows = [x["episode_return"] for x in result.trainer.history if "episode_return" in x]
    assert {*rows, *result.evaluation.returns} == {-200}
    assert (result.evaluation.capped, np.all(result.evaluation.lengths == 200)) == (0, True)
