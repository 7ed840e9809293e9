"""Offline RL: python benchmarks/offline.py [NAME ...]

The settings were tuned on the tasks of `mediocre` and `noisy`, with seeds from 100 up, and never on
those of `estimates`. `updates` needs d3rlpy in an environment of its own, whose Python is named by
D3RLPY_PYTHON. `tables` needs pandas.
"""

import logging
import os
import resource
import statistics
import subprocess
import sys

from timing import alternate, microseconds, report, run_named

# isort: split
import numpy as np
from suite import decisions, operations, rules

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig

SEEDS, EPSILON = range(3), 0.4
D3RLPY = """
import sys, d3rlpy, numpy as np, structlog, torch
torch.set_num_threads(1)
structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
n, random = 20_000, np.random.default_rng(0)
data = d3rlpy.dataset.MDPDataset(random.normal(size=(n, 4)).astype("float32"),
    random.integers(2, size=n), np.ones(n), np.arange(n) % 100 == 99)
encoder = d3rlpy.models.VectorEncoderFactory([64, 64])
algo = d3rlpy.algos.DiscreteCQLConfig(batch_size=64, encoder_factory=encoder).create("cpu:0")
quiet = d3rlpy.logging.NoopAdapterFactory()
for _ in sys.stdin:
    algo.fit(data, 500, 500, logger_adapter=quiet, show_progress=False)
    print("done", flush=True)
"""


def log_of(name, seed):
    """About 20,000 steps of a task's rule, with 40% random actions."""
    make, rule = rules.TASKS[name].make, rules.RULES[name]
    length = len(rl.record(rule, make, 50, epsilon=0.4)) / 50
    return rl.record(rule, make, round(20_000 / length), seed, epsilon=0.4)


def acting(agent):
    return lambda obs, mask: agent.act(obs, mask=mask)


def listed(values):
    return ", ".join(f"{x:.4g}" for x in values)


def mediocre():
    for name, task in rules.TASKS.items():
        scores = [task.score(acting(rl.run(log_of(name, x), seed=x).agent)) for x in SEEDS]
        detail = f"{listed(scores)}; the rule {task.score(rules.RULES[name]):.2f}"
        report(f"offline on {name}", statistics.fmean(scores), 0.9, detail)


def expert():
    datasets = (rl.record(rules.balancing, "CartPole-v1", 40, seed) for seed in SEEDS)
    agents = (rl.run(data, seed=seed).agent for seed, data in zip(SEEDS, datasets, strict=True))
    scores = [rl.evaluate(agent, "CartPole-v1", seed=99).mean for agent in agents]
    report("offline on an expert's CartPole", statistics.fmean(scores), 475, listed(scores))


def table_log(model, seed):
    table = model.table(20_000, EPSILON, seed)
    roles = {"action": "choice", "reward": "reward", "episode": "id", "time": "step"}
    return rl.Dataset.from_table(table, obs=model.columns, terminated="over", **roles)


def judged(task, seed):
    """Train on a log, and estimate on its held-out episodes and on a second log.

    Return the exact score, and for each estimate its error, the half-width of the difference's
    interval, whether that holds the truth, and whether it is infinite.
    """
    model, solution = task.make(), task.solution
    scale = solution.best - solution.random

    result = rl.run(table_log(model, seed), seed=seed)
    exact = solution.value_of(decisions.actions(task, acting(result.agent)))
    gain = exact - solution.value_of(decisions.actions(task, model.rule), EPSILON)
    second = table_log(model, seed + 1000)
    again = rl.estimate(result.agent, second, seed, horizon=model.horizon, against="logged")
    rows = []
    for found in result.comparison, again:
        low, high = found.difference_ci
        width = (high - low) / 2 / scale
        rows.append([abs(found.mean - exact) / scale, width, low <= gain <= high, np.isinf(low)])
    return (exact - solution.random) / scale, rows


def estimates():
    report_estimates(operations.TASKS)


def noisy():
    report_estimates(decisions.TASKS)


def report_estimates(tasks):
    scores, rows = [], []
    for name, task in tasks.items():
        found, each = zip(*(judged(task, seed) for seed in SEEDS), strict=True)
        scores, rows = [*scores, *found], [*rows, *each]
        (held, again), rule = np.mean(each, 0), decisions.logged_score(task, EPSILON)
        print(f"{name}: logged {rule:.2f}; agents {listed(found)}; {listed(held)}; {listed(again)}")
    report("the agents' exact score", statistics.fmean(scores), 0.9)
    for where, means in zip(("held-out episodes", "a second log"), np.mean(rows, 0), strict=True):
        error, _, holds, declines = means
        report(f"the estimate's error on {where}", error, 0.05, at_most=True)
        report("intervals that hold the difference, or decline", holds, 0.9)
        report("intervals that decline", declines, 0.2, at_most=True)


def many_actions():
    """Memory does not grow with the updates, so a short run shows it. This must run first."""
    random = np.random.default_rng(0)
    x, item = random.normal(size=50_000), random.integers(10_000, size=50_000)
    table = {"x": x, "item": item, "gain": x * (item % 2), "id": np.arange(50_000) // 10}
    data = rl.Dataset.from_table(table, obs="x", action="item", reward="gain", episode="id")
    rl.estimate(rl.run(data, steps=1000).agent, data)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    report("peak memory with 10,000 actions, GB", kilobytes * 1024 / 1e9, 1, at_most=True)


def demonstrations():
    def steps_to_reach(seed, **given):
        goal = {"target_return": -110, "eval_episodes": 20, "eval_every": 2500}
        return rl.run("MountainCar-v0", seed=seed, episodes=1, **goal, **given).trainer.step

    datasets = [rl.record(rules.swinging, "MountainCar-v0", 20, seed) for seed in SEEDS]
    alone, shown = (
        list(map(steps_to_reach, SEEDS)),
        [steps_to_reach(x, dataset=datasets[x]) for x in SEEDS],
    )
    detail = (
        f"{listed(shown)} against {listed(alone)}; the rule gets {datasets[0].returns.mean():.0f}"
    )
    report(
        "steps to -110 with demonstrations", sum(shown) / sum(alone), 1 / 3, detail, at_most=True
    )


def updates():
    data = rl.record(rules.balancing, "CartPole-v1", 40)
    agent = DQNAgent.for_env(data, DQNConfig(conservative=1))
    trainer = rl.Trainer(agent, data, 10**8, config=rl.TrainConfig(batch_size=64, n_steps=1))
    command = [os.environ["D3RLPY_PYTHON"], "-W", "ignore", "-c", D3RLPY]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def theirs():
            print(file=peer.stdin, flush=True)
            return next(500 for line in peer.stdout if line == "done\n")

        times = alternate(ours=lambda: trainer.run(10_000) or 10_000, d3rlpy=theirs)
    report("offline updates over d3rlpy's", times.ratio("d3rlpy", "ours"), 10, microseconds(times))


def tables():
    import pandas as pd

    def loading(n):
        random = np.random.default_rng(0)
        frame = pd.DataFrame(random.normal(size=(n, 5)), columns=list("abcdr"))
        frame["store"] = [f"store {i}" for i in random.integers(n // 100, size=n)]
        frame["region"], frame["order"] = random.choice(["north", "south", "west"], (2, n))
        roles = {"action": "order", "reward": "r", "episode": "store"}
        return lambda: bool(rl.Dataset.from_table(frame, obs=[*"abcd", "region"], **roles))

    times = alternate(3, small=loading(100_000), large=loading(1_000_000))
    detail = f"a million take {times['large']:.1f} s"
    report("time for ten times the rows", times.ratio("large", "small"), 13, detail, at_most=True)


if __name__ == "__main__":
    logging.getLogger("rl_toolkit").setLevel(logging.ERROR)
    run_named(
        [many_actions, mediocre, expert, estimates, noisy, demonstrations, updates, tables],
        sys.argv[1:],
    )
