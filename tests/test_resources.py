"""Limits on memory, processors and threads."""

import os
from pathlib import Path

import pytest
from helpers import Counting, small_recipe, trained
from threadpoolctl import threadpool_info, threadpool_limits

import rl_toolkit as rl
from rl_toolkit import resources
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.experiments import sweeps


@pytest.fixture
def groups(monkeypatch):
    def write(membership, files):
        for name, text in (files | {"membership": membership}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    monkeypatch.setattr(resources, "_ROOT", Path())
    monkeypatch.setattr(resources, "_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return write


def test_the_tightest_of_nested_groups_counts(groups):
    files = {"a/memory.max": "5000\n", "a/b/memory.max": "max\n", "a/cpu.max": "350000 100000\n"}
    groups("0::/a/b\n", files | {"a/b/cpu.max": "max 100000\n"})
    assert (resources.memory(), resources.processors()) == (5000, 3)


def test_groups_of_the_first_version(groups):
    quota = {"cpu,cpuacct/j/cpu.cfs_quota_us": "50000", "cpu,cpuacct/j/cpu.cfs_period_us": "100000"}
    groups("4:memory:/j/k\n3:cpu,cpuacct:/j\n", quota | {"memory/j/memory.limit_in_bytes": "7000"})
    assert (resources.memory(), resources.processors()) == (7000, 1)


def test_a_slurm_job(groups, monkeypatch):
    for name, value in {"MEM_PER_CPU": "2", "CPUS_ON_NODE": "5", "MEM_PER_NODE": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (resources.memory(), resources.processors()) == (10 << 20, 5)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"net_arch": [20_000, 20_000]}, "net_arch"),
        ({"net_arch": [1500, 1500]}, "net_arch"),
        ({"net_arch": [512, 512], "batch_size": 2**20}, "batch_size"),
        ({"buffer_size": 10**8}, "buffer_size"),
    ],
)
def test_what_would_not_fit_is_refused_before_any_step(settings, name, monkeypatch):
    monkeypatch.setattr(resources, "memory", lambda: 10**8)
    env = Counting()
    with pytest.raises(rl.InputError, match=rf"needs [\d.,]+ GB.* 0\.1 GB. Lower `{name}`"):
        rl.run(env, "run", **settings)
    assert not env.actions


def test_a_sweep_counts_all_its_workers(monkeypatch):
    monkeypatch.setattr(resources, "memory", lambda: 10**9)
    monkeypatch.setattr(resources, "processors", lambda: 6)
    assert [sweeps._how_many(None, 20, each, 1) for each in (0, 2e8)] == [6, 3]
    assert [sweeps._how_many(None, 20, 0, threads) for threads in (2, 8)] == [3, 1]
    large = {"small": {}, "large": {"steps": 5 * 10**6, "buffer_size": 5 * 10**6}}
    with pytest.raises(rl.InputError, match=r"4 runs of 0\.4 GB.*Lower `workers` to 2"):
        rl.sweep(small_recipe(), large, workers=4, out="sweep")


def blas_threads():
    ours = (x for x in threadpool_info() if x["user_api"] == "blas" and "numpy" in x["filepath"])
    return max((x["num_threads"] for x in ours), default=None)


class OneThreaded(Counting):
    def step(self, action):
        assert len(self.actions) > 50 or blas_threads() == 1
        return super().step(action)


def test_training_holds_blas_to_one_thread_and_lets_it_go():
    with threadpool_limits(3):
        if blas_threads() != 3:
            pytest.skip("needs a BLAS whose threads can be set")
        trained(OneThreaded, 60, DQNAgent.for_env(OneThreaded, DQNConfig(net_arch=(4,))))
        assert blas_threads() == 3


def test_so_does_a_sweeps_worker(monkeypatch):
    if blas_threads() is None or resources.processors() < 2:
        pytest.skip("needs a BLAS that would use several threads")
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.setenv(name, "2")
    recipe = small_recipe("test_resources:OneThreaded", steps=60)
    assert not rl.sweep(recipe, seeds=1, out="sweep", episodes=1).failures


def test_a_compiled_call_that_cannot_fit_in_memory_is_refused():
    outer_squared = rl.jit(lambda x: ((y := x[:, None] * x) @ y).sum())
    with pytest.raises(rl.InputError, match=r"One compiled call needs .* lower `batch_size`"):
        outer_squared(rl.ones(2_000_000))


def test_a_quantile_loss_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(rl.InputError, match="Lower `batch_size`"):
        rl.run("CartPole-v1", algo="qrdqn", batch_size=10**6, n_quantiles=1024)
