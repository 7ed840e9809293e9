"""What a release stored opens whole, and its run goes on as it would have in that release."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from compatibility.stored_runs import DATA, RUNS, Pause, on_a_copy, on_finishing, on_opening

import rl_toolkit as rl

FOLDERS = sorted(DATA.glob("v*/runs/*"))


@pytest.fixture(params=FOLDERS, ids=lambda x: f"{x.parts[-3]}-{x.name}")
def folder(request):
    if RUNS[request.param.name].get("env") == "Taxi-v4" and "Taxi-v4" not in gym.registry:
        pytest.skip("The lowest Gymnasium that we allow has no Taxi-v4.")
    if request.param.name in ("self_play", "team"):
        pytest.importorskip("pettingzoo")
    return request.param


def expected(folder, look):
    return json.loads((folder / "expected.json").read_text())[look.__name__]


def test_no_run_is_missing():
    assert {folder.name for folder in FOLDERS} == set(RUNS)


def test_a_run_opens_whole(folder):
    assert on_a_copy(on_opening, folder) == expected(folder, on_opening)


def test_a_run_goes_on(folder, caplog):
    found = on_a_copy(on_finishing, folder)
    np.testing.assert_allclose(found, expected(folder, on_finishing), rtol=1e-4, atol=1e-6)
    assert "cannot be restored" not in caplog.text
    assert "holds no code" not in caplog.text


def test_an_agent_file_and_a_run_with_several_chunks():
    shutil.copytree(DATA / "v1", "v1", ignore=shutil.ignore_patterns("runs"))
    agent = rl.load("v1/agent.safetensors")
    np.testing.assert_allclose(
        agent.q_values([0.1, -0.2, 0.05, 0.3]), np.loadtxt("v1/q_values.txt"), rtol=1e-5
    )
    recipe = rl.Recipe.load("v1/run")
    paused = rl.run(recipe, "v1/run", resume=True, callbacks=[Pause(True)], episodes=1).trainer
    assert (paused.step, len(paused.replay), len(paused.history)) == (300, 200, 3)
    assert rl.run(recipe, "v1/run", resume=True, episodes=1).trainer.finished
