"""Where async environments cannot start their processes, the error gives the remedy."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest

import rl_toolkit as rl

SETTINGS = {"steps": 10, "n_envs": 2, "vectorization": "async"}


def test_a_script_without_a_main_guard():
    Path("script.py").write_text(f"import rl_toolkit as rl\nrl.run('CartPole-v1', **{SETTINGS})\n")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert "InputError" in done.stderr
    assert 'if __name__ == "__main__":`, or set' in done.stderr


def test_a_worker_of_a_pool():
    pool = multiprocessing.get_context("spawn").Pool(1)
    with pool, pytest.raises(rl.InputError, match="`vectorization` to sync"):
        pool.apply(rl.run, ["CartPole-v1"], SETTINGS)
