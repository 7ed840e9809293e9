"""Export an agent as C, compile it, and play an episode through it. Needs a C compiler, as `cc`."""

import ctypes
import subprocess
from pathlib import Path

import rl_toolkit as rl

rl.export_c(rl.run("CartPole-v1").agent, "policy.c")
subprocess.run(["cc", "-O2", "-shared", "-fPIC", "policy.c", "-lm", "-o", "policy.so"], check=True)
library = ctypes.CDLL(str(Path("policy.so").absolute()))


def act(obs, mask):
    return library.policy_act((ctypes.c_float * 4)(*obs))


print(rl.evaluate(act, "CartPole-v1", episodes=1))
