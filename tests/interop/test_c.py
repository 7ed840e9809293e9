"""Each export is compiled with all warnings and the sanitizers, and run beside its agent."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Masked, Mixed, Recalling, Sampled, Walk, call, trained
from operations import OPERATIONS, operands

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent, DQNConfig

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("cc"), reason="needs a C compiler with sanitizers"
)
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
SANITIZED = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
EVERYTHING = spaces.Dict(
    camera=spaces.Box(0, 255, (40, 38, 3), "uint8"),
    grid=spaces.Box(0, 1, (2, 5, 5), "bool"),
    speed=spaces.Box(0, 9, (2,)),
    gear=spaces.MultiDiscrete([2, 3], start=[1, 0]),
)


def run(*command):
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        env={"PATH": "/usr/bin:/bin", "ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def answers_in_c(agent, steps):
    """For each step's arrays, in the order of `policy_act`: the Q-values, then the action."""
    rl.export_c(agent, "policy.c")
    given = re.search(r"policy_act\((.*)\)", Path("policy.h").read_text())[1].split(", ")
    inputs = [x.split(" *") for x in given if x.startswith("const")]
    names, state = [name for _, name in inputs], ["state"] if "float *state" in given else []
    lines = ["float q[POLICY_Q_SIZE]; int action[POLICY_ACTION_SIZE];"]
    lines += ["float state[POLICY_STATE_SIZE] = {0};" for _ in state]
    acting = f"policy_act({', '.join(names + state)}"
    for arrays in steps:
        lines.append("{")
        for (kind, name), x in zip(inputs, arrays, strict=True):
            lines.append(f"{kind} {name}[] = {{{str((np.ravel(x) * 1).tolist())[1:-1]}}};")
        lines += [
            f"policy_q_values({', '.join([x for x in names if x != 'mask'] + state)}, q);",
            f"{acting}, action);" if "int *action" in given else f"action[0] = {acting});",
            'for (int i = 0; i < POLICY_Q_SIZE; i++) printf("%.9g ", q[i]);',
            'for (int i = 0; i < POLICY_ACTION_SIZE; i++) printf("%d ", action[i]);',
            'puts(""); }',
        ]
    head = '#include <stdio.h>\n#include "policy.h"\nint main(void) {\n'
    Path("main.c").write_text(head + "\n".join(lines) + "\n}\n")
    run("cc", *STRICT, *SANITIZED, "main.c", "policy.c", "-lm", "-o", "main")
    return np.loadtxt(run("./main").splitlines(), ndmin=2)


def assert_acts_alike(agent, env, count=6):
    steps, actor, expected, space = [], agent.actor(), [], agent.spec.observations
    rl.evaluate(agent, env, 3, epsilon=1, on_step=steps.append)
    arrays = []
    for step in steps[:count]:
        leaves = zip(space.leaves(), space.split(step.obs), strict=True)
        arrays.append([x for (path, _), x in leaves if path != ("action_mask",)])
        arrays[-1] += [] if step.mask is None else [step.mask]
        expected.append([*actor.q_values(step.obs), *np.ravel(actor.act(step.obs, mask=step.mask))])
    np.testing.assert_allclose(answers_in_c(agent, arrays), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"head": "categorical", "dueling": True, "noisy": True, "standardizer": "unit_free"},
        {"head": "quantile", "conv_norm": True, "activation": "gelu", "normalize_returns": True},
        {"head": "implicit", "branching": True, "layer_norm": True, "recurrent": "lstm"},
    ],
    ids=lambda x: x["head"],
)
@pytest.mark.slow
def test_every_head_on_images_and_vectors(settings):
    env = Sampled(EVERYTHING, spaces.MultiDiscrete([2, 3], start=[4, 0]))
    config = DQNConfig(net_arch=(8,), normalize_obs=True, **settings)
    agent = trained(env, 60, DQNAgent.for_env(env, config, seed=0), batch_size=2).agent
    assert_acts_alike(agent, env, 3)


def test_the_compact_cnn():
    env = Sampled(spaces.Box(0, 255, (2, 37, 36), np.uint8))
    config = DQNConfig(cnn="compact", random_shift=2, net_arch=(8,))
    assert_acts_alike(DQNAgent.for_env(env, config), env, 3)


@pytest.mark.parametrize("env", [Masked, lambda: Masked("obs"), Mixed])
def test_masks_with_a_recurrent_agent(env):
    agent = DQNAgent.for_env(env, DQNConfig(recurrent="gru", net_arch=(8,)), seed=0)
    assert_acts_alike(trained(env, 20, agent).agent, env)


def test_a_recurrent_model_of_ones_own():
    assert_acts_alike(DQNAgent.for_env(Walk, model=Recalling(3, 2)), Walk)


@pytest.mark.slow
def test_every_operation():
    class Everything(nn.Module):
        def forward(self, x):
            results = []
            for function, shapes, _ in OPERATIONS.values():
                y = function(*(x[0, 0] * given for given in operands(shapes, "float32"))).flatten()
                results.append((y.tanh() * np.cos(np.arange(y.size), dtype="float32")).mean())
            return rl.stack([y.astype("float32") for y in results]).broadcast_to(
                (len(x), len(results))
            )

    env = Sampled(spaces.Box(0.5, 1, (1,)), spaces.Discrete(len(OPERATIONS)))
    assert_acts_alike(DQNAgent.for_env(env, model=Everything()), env, 2)


def test_users_names_stay_text():
    keys = ["*/ int x; /*", "a\nb??/", "a b", "state", "größe\\", "int"]
    env = Sampled(spaces.Dict({key: spaces.Box(0, 1, (1,)) for key in keys}))
    assert_acts_alike(DQNAgent.for_env(env, seed=0), env, 2)
    table = {"*/": ["*/x", "??/"], "move": ["*/", "\\"], "r": [0, 1]}
    data = rl.Dataset.from_table(table, obs="*/", action="move", reward="r", terminated=True)
    agent = DQNAgent.for_env(data)
    np.testing.assert_allclose(
        answers_in_c(agent, [[1]])[0, :2], agent.q_values(["??/"]), atol=1e-5
    )


def test_functions_are_named_after_the_file(capsys):
    DQNAgent.for_env("CartPole-v1").save("agent")
    call(capsys, "export", "agent", "--out", "out/my-pole.c")
    header = Path("out/my-pole.h").read_text()
    assert "void my_pole_q_values(const float *obs, float *q);" in header
    assert "int my_pole_act(const float *obs);" in header
    with pytest.raises(rl.InputError, match="begin with a letter"):
        rl.export_c(rl.load("agent"), '2".c')


@pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs the Arm cross-compiler")
def test_cartpoles_policy_fits_a_microcontroller():
    rl.export_c(rl.run(rl.Recipe.auto("CartPole-v1"), steps=1200, episodes=1).agent, "policy.c")
    target = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Os"]
    bare = ["--specs=nano.specs", "-nostartfiles", "-Wl,-e,policy_act", "-fstack-usage"]
    run("arm-none-eabi-gcc", *STRICT, *target, *bare, "policy.c", "-lm", "-o", "policy.elf")
    text, data, zeroed = map(int, run("arm-none-eabi-size", "policy.elf").split()[6:9])
    frames = (line for path in Path().glob("*.su") for line in path.read_text().splitlines())
    stack = sum(int(line.split("\t")[1]) for line in frames)
    assert 18_000 < text + data < 32 * 1024
    assert 500 < data + zeroed + stack < 2 * 1024
