"""Whole processes: start-up, scaling and memory. python benchmarks/processes.py [NAME ...]

Needs Linux, and: pip install stable-baselines3 ".[atari]"
"""

import statistics
import subprocess
import sys
import tempfile
import time

from timing import alternate, report, run_named

# isort: split
import numpy as np

import rl_toolkit as rl
from rl_toolkit.training.checkpointer import Checkpointer

COMMAND = [sys.executable, "-m", "rl_toolkit"]
TENSOR = "rl_toolkit/CartPole-v1"
PRELUDE = """
import gc, time, psutil, numpy as np, rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig
def megabytes(): gc.collect(); return psutil.Process().memory_info().rss / 1e6
def peak():
    return next(int(x.split()[1]) for x in open("/proc/self/status") if "VmHWM" in x) * 1024 / 1e6
def trainer(env, **settings):
    config = rl.TrainConfig(batch_size=32, train_freq=4, n_steps=1, eval_every=0, **settings)
    agent = DQNAgent.for_env(env, DQNConfig(double=False), seed=0)
    return rl.Trainer(agent, env, 10**7, config=config)
def timed(work): start = time.perf_counter(); work(); return time.perf_counter() - start
"""
# RL Zoo's settings for CartPole-v1.
ZOO = """
import torch, stable_baselines3 as sb3
torch.set_num_threads(1)
sb3.DQN("MlpPolicy", "CartPole-v1", learning_rate=2.3e-3, batch_size=64, buffer_size=100_000,
    learning_starts=1000, target_update_interval=10, train_freq=256, gradient_steps=128, seed=0,
    exploration_fraction=0.16, exploration_final_eps=0.04, policy_kwargs={"net_arch": [256, 256]},
    device="cpu").learn(50_000)
"""


def output(*command):
    start = time.perf_counter()
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return text, time.perf_counter() - start


def measured(script):
    return [float(x) for x in output(sys.executable, "-c", PRELUDE + script)[0].split()]


def start():
    seconds = alternate(help=lambda: bool(output(*COMMAND, "--help")))["help"]
    report("--help, seconds", seconds, 0.3, at_most=True)
    for env in "CartPole-v1", TENSOR:
        first, megabytes = measured(
            f"t = trainer('{env}', learning_starts=0, target_update_interval=8)\n"
            "print(timed(lambda: t.run(1000))); t.run(100_000); print(peak())"
        )
        report(f"first 1,000 steps of {env} with all compiling, seconds", first, 2, at_most=True)
        report(f"peak memory on {env}, MB", megabytes, 135, at_most=True)


def solved():
    """Each of ours is scored on Gymnasium's CartPole, after its process has ended."""
    times, scores, peers = {TENSOR: [], "CartPole-v1": []}, [], []
    for seed in range(10):
        if seed % 3 == 2:
            peers.append(output(sys.executable, "-c", ZOO)[1])
        for env, seconds in times.items():
            with tempfile.TemporaryDirectory() as out:
                seconds.append(output(*COMMAND, "train", env, "--seed", str(seed), "--out", out)[1])
                scores.append(rl.evaluate(rl.load(out), "CartPole-v1", seed=1).mean)
    report("runs of 20 that solve CartPole", sum(score >= 475 for score in scores), 18)
    for (env, seconds), target in zip(times.items(), (60, 20), strict=True):
        ours, peer = statistics.median(seconds), statistics.median(peers)
        detail = f"ours {ours:.2f} s, SB3 {peer:.0f} s"
        report(f"time to a solved {env}, SB3 over ours", peer / ours, target, detail)


def scaling():
    for env in "CartPole-v1", TENSOR:
        script = (
            f"t = trainer('{env}', buffer_size=10_000); t.run(20_000)\n"
            "print(timed(lambda: t.run(50_000)), megabytes(), timed(lambda: t.run(500_000)), "
            "megabytes())"
        )
        short, before, long, after = np.transpose([measured(script) for _ in range(5)])
        report(f"time for ten times the steps of {env}", np.median(long / short), 11, at_most=True)
        report("growth over 125,000 updates, MB", max(after - before), 2, at_most=True)
    # The first compilations fill the bounded caches.
    before, after = measured(
        "f = rl.jit(lambda x: (x * 2).tanh().sum())\n"
        "for n in range(1, 3301):\n    f(np.ones(n, 'float32'))\n    if n in (2300, 3300): "
        "print(megabytes())"
    )
    report("growth over 1,000 compilations, MB", after - before, 2, at_most=True)


def atari_memory():
    million, megabytes = measured(
        "print(trainer('ALE/Pong-v5', buffer_size=10**6).replay.nbytes / 1e9)\n"
        "t = trainer('ALE/Pong-v5', learning_starts=104_000); t.run(104_200); print(peak())"
    )
    report("replay for a million Atari steps, GB", million, 7.5, at_most=True)
    report("process with 100,000 of them, GB", megabytes / 1000, 1.1, at_most=True)


def checkpoints():
    save, spent = Checkpointer.save, []

    def timed_save(self):
        began = time.perf_counter()
        save(self)
        spent.append(time.perf_counter() - began)

    Checkpointer.save = timed_save
    for env, steps in ("CartPole-v1", 30_000), ("ALE/Pong-v5", 28_000):
        spent.clear()
        with tempfile.TemporaryDirectory() as out:
            trainer = rl.run(rl.Recipe.find(env, steps=steps), out, episodes=1).trainer
        share = sum(spent) / trainer.history[-1]["seconds"]
        report(f"checkpoints' share of {env}", share, 0.05, f"{len(spent)} saves", at_most=True)
    Checkpointer.save = save


def sweep():
    def sweeping(workers):
        def work():
            with tempfile.TemporaryDirectory() as out:
                return len(
                    rl.sweep(
                        rl.Recipe.find("CartPole-v1"), seeds=8, out=out, workers=workers
                    ).scores
                )

        return work

    times = alternate(5, one=sweeping(1), two=sweeping(2))
    report("a sweep on two cores over one", times.ratio("one", "two"), 1.7)


if __name__ == "__main__":
    run_named([start, solved, scaling, atari_memory, checkpoints, sweep], sys.argv[1:])
