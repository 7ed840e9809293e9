import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import COMMAND, assert_same_state, call, outside

import rl_toolkit as rl
from rl_toolkit import shell
from rl_toolkit.cli.main import main

SHORT = ["--steps", "1200", "--episodes", "2"]
OWN = """
import gymnasium as gym
from rl_toolkit import nn

print("imported")
gym.register("Own-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=50)

def network(shape, n_actions):
    return nn.Linear(shape[0], n_actions)

class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward
"""


def test_train_solves_cartpole_and_eval_agrees(capsys):
    result = call(capsys, "train", "CartPole-v1")
    assert (result["episodes"], Path(result["out"])) == (100, Path("runs/CartPole-v1-dqn-1"))
    assert result["mean_return"] >= 475
    assert call(capsys, "eval", result["out"], "--episodes", "10")["mean_return"] >= 475
    assert Path(call(capsys, "train", "CartPole-v1", *SHORT)["out"]) == Path(
        "runs/CartPole-v1-dqn-2"
    )


def test_flags_come_last(capsys):
    Path("mine.yaml").write_text(
        "env: Pendulum-v1\ngamma: 0.5\ntau: 0.5\nwrappers:\n- DiscretizeAction: {bins: 3}"
    )
    flags = [
        "--gamma=0.9",
        "--net_arch",
        "4",
        "5",
        "--no-double",
        "--dueling",
        "--v-min",
        "-1e2",
        "--out",
        "run",
    ]
    assert call(capsys, "train", "--recipe", "mine.yaml", *flags, *SHORT)["steps"] == 1200
    wanted = {
        "gamma": 0.9,
        "tau": 0.5,
        "net_arch": [4, 5],
        "double": False,
        "dueling": True,
        "v_min": -100,
    }
    assert wanted.items() <= rl.Recipe.load("run").to_dict().items()
    assert call(capsys, "eval", "run", "--episodes", "1")["ci"] == [None, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train CartPol-v1", "CartPole"),
        ("train MountainCarContinuous-v0 --algo dqn --out run", "DiscretizeAction"),
        ("train nowhere:Env-v0", "nowhere"),
        ("train '\x1b[2J[red]'", r"\x1b[2J[red]"),
        ("train --recipe none.toml", "none.toml"),
        ("train CartPole-v1 --batch-sise 3", "--batch-size"),
        ("train CartPole-v1 --steps 0", "steps"),
        ("train CartPole-v1 --buffer-size 1e12", "GB"),
        ("train CartPole-v1 --env-kwargs '{mass: 1}'", "mass"),
        ("train CartPole-v1 --wrappers TimeLimt", "TimeLimit"),
        ("train CartPole-v1 --device tpu", "not a device"),
        ("train CartPole-v1 --init-from none", "none"),
        ("train CartPole-v1 --resume", "--out"),
        ("train --out run --resume", "no run to resume"),
        ("train Maze-v0", "module:id"),
        ("train popgym-Maze-v0", "popgym:popgym-Maze-v0"),
        ("train helpers:Wlak", "did you mean `Walk`"),
        ("train helpers:PRESETS", "neither"),
        ("train helpers:Sampled", "env_kwargs"),
        ("train helpers.py:Walk", "without its folder"),
        ("train CartPole-v1 --select-by cost --eval-every 0", "eval_every"),
        ("diagnose .", "not a run's folder"),
        ("sweep CartPol-v1", "CartPole"),
        ("eval none.safetensors", "none.safetensors"),
        ("import none.zip --out a", "none.zip"),
        ("compare .", "no run"),
        ("", "COMMAND"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, capsys):
    assert main(shlex.split(arguments)) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines()), os.listdir()) == ("", 1, [])
    assert message in err


@pytest.mark.parametrize(
    ("wrappers", "hint"),
    [
        ([], ["--env", "own:Own-v0", "--model", "own:network"]),
        (["--wrappers", "own:Doubled"], ["--recipe", str(Path("my run/recipe.toml"))]),
    ],
)
@pytest.mark.slow
def test_own_code_runs_only_when_it_is_named(wrappers, hint):
    Path("own.py").write_text(OWN)
    done = outside(
        "train",
        "own:Own-v0",
        "--model",
        "own:network",
        "--out",
        "my run",
        "--json",
        *wrappers,
        *SHORT,
    )
    assert json.loads(done.stdout)["steps"] == 1200
    refused = outside("eval", "my run")
    assert (refused.returncode, "imported" in refused.stderr) == (2, False)
    assert refused.stderr.endswith(shell.command_line(hint) + "\n")
    score = json.loads(outside("eval", "my run", *hint, "--json").stdout)
    assert score["mean_return"] == score["mean_length"] * (2 if wrappers else 1)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no process groups to signal")
@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGINT, []),
        (signal.SIGTERM, []),
        (signal.SIGTERM, ["--n-envs", "2", "--vectorization", "async"]),
        (signal.SIGINT, ["--n-envs", "2", "--vectorization", "async"]),
    ],
)
@pytest.mark.slow
def test_a_signal_prints_the_command_that_resumes(number, flags, capsys):
    settings = [
        "CartPole-v1",
        "--steps",
        "6000",
        "--checkpoint-every",
        "500",
        "--episodes",
        "1",
        *flags,
    ]
    command = [*COMMAND, "train", *settings, "--out", "it's $HOME"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        while process.poll() is None and not Path("it's $HOME/last.safetensors").exists():
            time.sleep(0.005)
        os.killpg(process.pid, number)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False)
    again = shlex.split(errors.splitlines()[-1].partition("run: ")[2])
    assert call(capsys, *again[1:])["steps"] == 6000
    assert_same_state(rl.load("it's $HOME"), rl.load(call(capsys, "train", *settings)["out"]))


def test_videos_windows_and_export(capsys):
    imageio = pytest.importorskip("imageio.v2")
    pytest.importorskip("onnx")
    call(capsys, "train", "CartPole-v1", "--out", "run", *SHORT)
    for name in "film.gif", "film.mp4":
        call(
            capsys,
            "eval",
            "run",
            "--episodes",
            "1",
            "--max-steps",
            "6",
            "--video",
            name,
            "--render",
        )
        frames = imageio.mimread(name)
        assert len(frames) >= 2
        assert frames[0].shape[:2] == (400, 600)
    call(capsys, "export", "run", "--out", "policy.onnx")
    assert b"q_values" in Path("policy.onnx").read_bytes()


def test_check_sweep_and_compare(capsys):
    assert call(capsys, "check", "CartPole-v1")["time_limit"] == 500
    swept = call(
        capsys,
        "sweep",
        "CartPole-v1",
        "--seeds",
        "1",
        "--variant",
        "a",
        "--variant",
        "b",
        "gamma=0.5",
        *SHORT,
    )
    assert call(capsys, "compare", swept["out"])["mean"] == {
        name: x["0"] for name, x in swept["scores"].items()
    }
    assert rl.Recipe.load(Path(swept["out"], "b/seed-0")).gamma == 0.5


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "train", "--help"],
        capture_output=True,
        text=True,
    )
    assert "--batch-size" in done.stdout
    assert "numpy" not in done.stderr
    assert outside("--version").stdout == f"rl-toolkit {rl.__version__}\n"


def test_a_terminal_that_cannot_encode_a_path_gets_escapes(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = outside("train", "CartPole-v1", "--steps", "10", "--episodes", "1", "--out", "l\xe4ufe")
    assert (done.returncode, "l\\xe4ufe" in done.stdout) == (0, True)


def test_lists_whose_groups_begin_with_a_zero_are_refused(capsys):
    pytest.importorskip("optuna")
    Path("space.yaml").write_text("learning_rate: [0,001]")
    for command in ["sweep", "--seeds", "1,000"], ["tune", "--space", "space.yaml"]:
        assert main([*command[:1], "CartPole-v1", *command[1:]]) == 2
        assert "ambiguous" in capsys.readouterr().err
