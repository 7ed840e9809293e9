"""What the benchmarks share. Import this first: it holds every library to one thread."""

import operator
import os
import platform
import statistics
import time
from pathlib import Path

for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NPROC"):
    os.environ[name] = "1"
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
# This can hold OpenBLAS to an older processor's kernels, which would understate the limit.
os.environ.pop("OPENBLAS_CORETYPE", None)

ROUNDS = 9


class Times(dict):
    """Each contender's median seconds per unit of work."""

    def __init__(self, turns):
        super().__init__({name: statistics.median(seconds) for name, seconds in turns.items()})
        self._turns = turns

    def combine(self, name, function):
        """Add a contender, whose time is a function of a round's times by name."""
        rounds = [
            dict(zip(self._turns, x, strict=True)) for x in zip(*self._turns.values(), strict=True)
        ]
        self._turns[name] = list(map(function, rounds))
        self[name] = statistics.median(self._turns[name])

    def ratio(self, a, b):
        """The median over rounds of a's time over b's, since a machine's speed drifts."""
        return statistics.median(map(operator.truediv, self._turns[a], self._turns[b]))


def alternate(rounds=ROUNDS, **contenders):
    """Time each contender, which does some work and gives its units.

    They take turns, so that a noisy machine slows all alike. The first turn is a warm-up.
    """
    turns = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            start = time.perf_counter()
            units = work()
            turns[name].append((time.perf_counter() - start) / units)
    return Times({name: seconds[1:] for name, seconds in turns.items()})


def repeated(function, n):
    def work():
        for _ in range(n):
            function()
        return n

    return work


def report(what, value, target, detail="", at_most=False):
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    print(
        f"{'ok  ' if met else 'MISS'} {what}: {value:.3g} ({bound} {target:g})  {detail}",
        flush=True,
    )


def microseconds(times):
    return ", ".join(f"{name} {seconds * 1e6:,.1f} us" for name, seconds in times.items())


def run_named(benchmarks, names):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next(
        (x.partition(": ")[2] for x in lines if x.startswith("model name")), platform.processor()
    )
    print(f"{model}, {os.cpu_count()} cores, Python {platform.python_version()}", flush=True)
    for benchmark in benchmarks:
        if not names or benchmark.__name__ in names:
            benchmark()


def report_tasks(tasks, seeds, names):
    """Report the named tasks, or all. Each is a function from a seed to a score, and its target."""
    if unknown := set(names) - set(tasks):
        raise SystemExit(f"Unknown tasks: {sorted(unknown)}. Choose among {list(tasks)}.")
    for name in names or tasks:
        score, target = tasks[name]
        found = [score(seed) for seed in seeds]
        report(name, statistics.fmean(found), target, ", ".join(f"{x:.3f}" for x in found))
