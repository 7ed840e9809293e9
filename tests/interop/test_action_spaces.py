"""Exports give the agent's actions, in the structure and units of the action space."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from continuous_envs import ACTION_SPACES, sampled

import rl_toolkit as rl

OBS = np.random.default_rng(0).normal(0, 9, (5, 3)).astype("f")


@pytest.fixture(params=ACTION_SPACES.values(), ids=ACTION_SPACES)
def agent(request):
    return rl.run(sampled(request.param), steps=1, episodes=1, net_arch=[8]).agent


def assert_like_the_agents(found, agent):
    expected = agent.spec.actions.split(agent.act(OBS))
    for part, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(part, wanted.astype(float), rtol=0, atol=1e-3)


def test_onnx(agent):
    runtime = pytest.importorskip("onnxruntime")
    rl.export_onnx(agent, "p.onnx")
    session = runtime.InferenceSession("p.onnx")
    names = [x.name for x in session.get_outputs() if x.name.startswith("action")]
    assert_like_the_agents(session.run(names, {"obs": OBS}), agent)


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("cc"), reason="needs a C compiler")
def test_c(agent):
    rl.export_c(agent, "p.c")
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"
    subprocess.run(["cc", *flags, "p.c", "-o", "p.so", "-lm"], check=True)
    leaves = agent.spec.actions.parts
    parts = [np.zeros((len(OBS), *x.shape), x.storage if x.low else "i") for x in leaves]
    for i, obs in enumerate(OBS):
        ctypes.CDLL(str(Path("p.so").resolve())).p_act(obs.ctypes, *(x[i:].ctypes for x in parts))
    assert_like_the_agents(parts, agent)
