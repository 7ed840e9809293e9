"""The quality of explanations, and the cost of a report: python benchmarks/reports.py [PART ...]

Needs: pip install ".[box2d,report]"
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from timing import report, run_named

# isort: split
import rl_toolkit as rl

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
SEEDS = range(3)


def inventory():
    """The rules are scored on other episodes than any that `explain` has played."""
    from inventory import Inventory

    kept, leaves = [], []
    for seed in SEEDS:
        result = rl.run(Inventory, steps=40_000, seed=seed)
        rules = rl.explain(result.agent, Inventory).rules
        own, agent = (rl.evaluate(x, Inventory, 300, seed=1).mean for x in (rules, result.agent))
        kept.append((own - result.random.mean) / (agent - result.random.mean))
        leaves.append(rules.n_leaves)
    detail = f"{np.round(kept, 3)} with {leaves} leaves"
    report("the rules' share of the gain over random play, at worst", min(kept), 0.95, detail)


class WithNoise(gym.ObservationWrapper):
    def __init__(self, name):
        super().__init__(gym.make(name))
        self.observation_space = gym.spaces.Box(
            -np.inf, np.inf, (self.env.observation_space.shape[0] + 3,)
        )

    def observation(self, obs):
        return np.float32([*self.np_random.normal(size=3), *obs])


def noise():
    for name, steps in ("CartPole-v1", 50_000), ("Acrobot-v1", 50_000), ("Pendulum-v1", 15_000):
        last, largest = 0, 0
        for seed in SEEDS:
            agent = rl.run(
                WithNoise, env_kwargs={"name": name}, steps=steps, seed=seed, episodes=1
            ).agent
            importance = rl.explain(agent, WithNoise(name)).importance
            last += set(list(importance)[-3:]) == {"obs[0]", "obs[1]", "obs[2]"}
            largest = max(largest, *(importance[f"obs[{i}]"] for i in range(3)))
        detail = f"the largest share of a noise input is {largest:.3f}"
        report(f"{name}: seeds in which noise ranks last", last, len(SEEDS), detail)


def cost():
    with tempfile.TemporaryDirectory() as scratch:
        run, out = Path(scratch, "run"), Path(scratch, "report.html")
        rl.run("LunarLander-v3", run, steps=1_000_000, net_arch=[64, 64], train_freq=8)
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "rl_toolkit", "report", run, "--out", out], check=True
        )
        report("seconds for a million steps", time.perf_counter() - began, 30, at_most=True)
        size = len(re.sub(rb"<video.*</video>", b"", out.read_bytes())) / 1e6
        report(
            "MB without the clip", size, 5, f"{out.stat().st_size / 1e6:.2f} with it", at_most=True
        )


if __name__ == "__main__":
    run_named([inventory, noise, cost], sys.argv[1:])
