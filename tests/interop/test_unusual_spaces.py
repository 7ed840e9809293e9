"""Exports of agents whose spaces have unusual precision, keys or masks."""

import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Sampled

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("offset", "kind"), [(0, "float"), (1.79e9, "double")])
def test_c_takes_doubles_where_floats_would_lose_the_signal(offset, kind):
    env = Sampled(spaces.Box(offset, offset + 60, (1,), np.float64))
    agent = rl.run(env, steps=300, learning_starts=50, episodes=1).agent
    rl.export_c(agent, "p.c")
    assert f"const {kind} *obs" in Path("p.h").read_text()
    subprocess.run(["cc", "-shared", "-fPIC", "p.c", "-o", "p.so", "-lm"], check=True)
    obs = np.array([offset + 7], "f" if kind == "float" else "d")
    q = np.zeros_like(expected := agent.q_values(obs.astype("d")), "f")
    ctypes.CDLL(str(Path("p.so").resolve())).p_q_values(obs.ctypes, q.ctypes)
    np.testing.assert_allclose(q, expected, atol=1e-4)


def test_keys_that_are_empty_or_differ_only_in_case():
    runtime = pytest.importorskip("onnxruntime")
    space = spaces.Dict({key: spaces.Box(0, 1, (n,)) for key, n in {"": 1, "V": 5, "v": 2}.items()})
    agent = DQNAgent.for_env(Sampled(space))
    rl.export_c(agent, "p.c")
    sizes = re.findall(r"#define P_(OBS\w*)_SIZE (\d+)", Path("p.h").read_text())
    assert sizes == [("OBS", "1"), ("OBS_V", "5"), ("OBS_V_2", "2")]
    rl.export_onnx(agent, "p.onnx")
    assert [x.name for x in runtime.InferenceSession("p.onnx").get_inputs()] == ["obs.", "V", "v"]


@pytest.mark.parametrize("mask", [[0, 1, 0, 0, 1], [[0, 0, 0], [0, 0, 1]]])
def test_a_mask_by_component_or_by_combination(mask):
    runtime, mask = pytest.importorskip("onnxruntime"), np.int8(mask)
    env = Sampled(spaces.Dict(x=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary(mask.shape)))
    env.action_space = spaces.MultiDiscrete([2, 3])
    agent = DQNAgent.for_env(env)
    rl.export_c(agent, "p.c")
    assert f"P_MASK_SIZE {mask.size}" in Path("p.h").read_text()
    rl.export_onnx(agent, "p.onnx")
    session = runtime.InferenceSession("p.onnx")
    inputs = {
        "x": np.zeros((1, 1), "f"),
        "action_mask": mask[None].astype(agent.spec.observations.mask_space.storage),
    }
    assert session.run(["action"], inputs)[0].tolist() == [[1, 2]]
