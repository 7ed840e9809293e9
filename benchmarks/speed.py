"""Steady-state speed beside the peers: python benchmarks/speed.py [NAME ...]

Needs: pip install stable-baselines3 sb3-contrib sbx-rl ".[atari,minatar]"
"""

import functools
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

from contenders import (
    CARTPOLE,
    COMMON,
    WIDE,
    advancing,
    environment_alone,
    ours,
    peer,
    sgemm,
    trainer_for,
    update_flops,
)
from timing import alternate, microseconds, repeated, report, run_named

# isort: split
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent
from rl_toolkit.envs.factory import EnvFactory


def workloads():
    import sbx

    for widths, settings, steps, over_sb3, over_sbx in [
        ([64, 64], {}, 2048, 27, 15),
        ([120, 84], {"batch_size": 128, "train_freq": 10}, 3000, 13, None),
        ([256, 256], WIDE, 1024, 5.5, 2),
    ]:
        contenders = {
            "ours": ours(CARTPOLE, steps * 10, net_arch=widths, **settings),
            "SB3": peer(sb3.DQN, CARTPOLE(), steps, policy_kwargs={"net_arch": widths}, **settings),
        }
        if over_sbx:
            contenders["SBX"] = peer(
                sbx.DQN, CARTPOLE(), steps, policy_kwargs={"net_arch": widths}, **settings
            )
        times = alternate(**contenders, env=environment_alone(), flop=sgemm())
        given = COMMON | settings
        flops = (
            update_flops(widths, given["batch_size"])
            * given["gradient_steps"]
            / given["train_freq"]
        )
        times.combine("limit", lambda x, flops=flops: x["env"] + flops * x["flop"])
        del times["flop"]
        report(f"{widths} over SB3", times.ratio("SB3", "ours"), over_sb3, microseconds(times))
        report(f"{widths} over the limit", times.ratio("ours", "limit"), 1.35, at_most=True)
        if over_sbx:
            report(f"{widths} over SBX", times.ratio("SBX", "ours"), over_sbx)


def arithmetic():
    early, late = (trainer_for(CARTPOLE, net_arch=[256, 256], **WIDE) for _ in range(2))
    early.run(512)
    late.run(50_000)

    def updating(trainer):
        batch = trainer.replay.sample(64)
        return repeated(lambda: trainer.agent.update(batch, trainer.target), 200)

    times = alternate(25, early=updating(early), late=updating(late), flop=sgemm())
    flop = times.pop("flop")
    share = update_flops([256, 256], 64) * times.ratio("flop", "early")
    report("256-256 agent.update, share of sgemm", share, 0.7, f"sgemm {1e-9 / flop:.0f} GFLOP/s")
    report(
        "late update over early",
        times.ratio("late", "early"),
        1,
        microseconds(times),
        at_most=True,
    )


def wide():
    trainer = trainer_for(CARTPOLE, net_arch=[2048, 2048])
    trainer.run(100)
    batch = trainer.replay.sample(256)
    times = alternate(
        update=repeated(lambda: trainer.agent.update(batch, trainer.target), 2), flop=sgemm()
    )
    share = update_flops([2048, 2048], 256) * times.ratio("flop", "update")
    detail = f"{times['update'] * 1e3:.0f} ms; sgemm {1e-9 / times['flop']:.0f} GFLOP/s"
    report("2048-2048 agent.update, share of sgemm", share, 0.8, detail)


def compiler():
    def updating(**settings):
        trainer = trainer_for(CARTPOLE, batch_size=128, train_freq=1, **settings)
        trainer.run(300)
        return advancing(trainer, 500)

    times = alternate(25, plain=updating(), normalized=updating(layer_norm=True))
    ratio = times.ratio("normalized", "plain")
    report("a step with LayerNorm over one without", ratio, 1.25, microseconds(times), at_most=True)

    ratios = []
    for shape in (32, 32, 40, 40), (1, 16, 84, 84), (8, 3, 224, 224), (32, 64, 7, 7):
        x = rl.tensor(np.random.default_rng(0).normal(size=shape), "float32")
        for pool in nn.MaxPool2d(2), nn.AvgPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(7):
            ways = {"eager": pool, "compiled": rl.jit(pool)}
            times = alternate(**{k: repeated(functools.partial(f, x), 3) for k, f in ways.items()})
            ratios.append(times.ratio("compiled", "eager"))
    report("compiled pooling over eager, at worst", max(ratios), 1, at_most=True)

    def compiling(steps):
        sizes = itertools.count(50)

        def chain(x):
            for i in range(steps // 4):
                x = (x * 1.01 + i).tanh() - x
            return x

        return lambda: rl.jit(chain)(np.ones(next(sizes), "float32")).size and 1

    times = alternate(3, short=compiling(1000), long=compiling(4000))
    detail = f"1,000 steps take {times['short']:.2f} s"
    report("compiling 4 times the steps", times.ratio("long", "short"), 5, detail, at_most=True)


def act():
    agent, model = (
        DQNAgent.for_env(CARTPOLE, seed=0),
        sb3.DQN("MlpPolicy", CARTPOLE(), device="cpu"),
    )
    obs = np.zeros(4, np.float32)
    times = alternate(
        ours=repeated(lambda: agent.act(obs), 20_000),
        SB3=repeated(lambda: model.predict(obs, deterministic=True), 1000),
    )
    report("act over SB3's predict", times.ratio("SB3", "ours"), 40, microseconds(times))


def family():
    pqn = {"algo": "pqn", "n_envs": 64, "n_epochs": 2, "train_freq": 2048, "batch_size": 128}
    quantiles = {"net_arch": [64, 64], "n_quantiles": 25}
    times = alternate(
        PQN=ours(CARTPOLE, 204_800, **pqn),
        SB3=peer(sb3.DQN, CARTPOLE(), 2048),
        QRDQN=ours(CARTPOLE, 20_480, algo="qrdqn", max_grad_norm=None, **quantiles),
        contrib=peer(sb3_contrib.QRDQN, CARTPOLE(), 2048, policy_kwargs=quantiles),
    )
    report("PQN over SB3's DQN", times.ratio("SB3", "PQN"), 100, microseconds(times))
    report("QR-DQN over sb3-contrib", times.ratio("contrib", "QRDQN"), 10)


def replay():
    def full(size, **settings):
        trainer = trainer_for(CARTPOLE, buffer_size=size, learning_starts=size, **settings)
        trainer.run(size)
        return advancing(trainer, 20_000)

    times = alternate(
        25, small=full(10**5), large=full(10**6), prioritized=full(10**6, prioritized=True)
    )
    report(
        "prioritized over uniform",
        times.ratio("prioritized", "large"),
        1.3,
        microseconds(times),
        at_most=True,
    )
    report("ten times the replay", times.ratio("large", "small"), 1.2, at_most=True)


class Own(nn.Module):
    def __init__(self):
        self.first, self.second, self.last = nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 2)

    def forward(self, x):
        return self.last(self.second(self.first(x).relu()).relu())


def own_model():
    times = alternate(25, built_in=ours(CARTPOLE, 20_000), own=ours(CARTPOLE, 20_000, model=Own()))
    report(
        "own module over built-in",
        times.ratio("own", "built_in"),
        1.1,
        microseconds(times),
        at_most=True,
    )


def auto():
    def steady(recipe):
        recipe = recipe.replace(eval_every=0, exploration_fraction=0, final_learning_rate=None)
        agent = DQNAgent.for_env(recipe.env, recipe.agent_config, seed=0)
        return advancing(rl.Trainer(agent, recipe.env, 10**8, 0, recipe.train_config), 10_000)

    times = alternate(
        auto=steady(rl.Recipe.auto("CartPole-v1")), old=steady(rl.Recipe("CartPole-v1"))
    )
    ratio = times.ratio("auto", "old")
    report("auto over the defaults", ratio, 1.3, microseconds(times), at_most=True)


def eager():
    model, x = Own(), np.ones((32, 4), np.float32)
    layers = [torch.nn.Linear(4, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU()]
    theirs, a, b = (
        torch.nn.Sequential(*layers, torch.nn.Linear(64, 2)),
        rl.tensor(x),
        torch.tensor(x),
    )
    times = alternate(
        25,
        ours=repeated(lambda: (model(a) ** 2).mean().backward(), 1000),
        PyTorch=repeated(lambda: theirs.zero_grad() or (theirs(b) ** 2).mean().backward(), 1000),
    )
    report(
        "eager pass over PyTorch's",
        times.ratio("ours", "PyTorch"),
        1,
        microseconds(times),
        at_most=True,
    )


class MinAtarFeatures(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 1024)
        self.conv = torch.nn.Conv2d(space.shape[-1], 16, 3)

    def forward(self, x):
        return self.conv(x.permute(0, 3, 1, 2)).relu().flatten(1)


def pixels():
    minatar, pong, small = (
        EnvFactory("MinAtar/Breakout-v0"),
        EnvFactory("ALE/Pong-v5"),
        {"buffer_size": 10_000},
    )
    network = {"features_extractor_class": MinAtarFeatures, "net_arch": [128]}
    times = alternate(
        ours=ours(minatar, 4000), SB3=peer(sb3.DQN, minatar(), 1000, policy_kwargs=network)
    )
    report("MinAtar over SB3", times.ratio("SB3", "ours"), 2.5, microseconds(times))
    times = alternate(
        ours=ours(pong, 240, **small), SB3=peer(sb3.DQN, pong(), 240, "CnnPolicy", **small)
    )
    report("Atari over SB3", times.ratio("SB3", "ours"), 1, microseconds(times))


def threads():
    def updating(count):
        trainer = trainer_for(EnvFactory("ALE/Pong-v5"), buffer_size=1000, threads=count)
        trainer.run(100)
        batch = trainer.replay.sample(32)
        return repeated(lambda: trainer.agent.update(batch, trainer.target), 20)

    def sgemm_twice(pool):
        pair = sgemm(), sgemm()
        return lambda: sum(pool.map(lambda work: work(), pair))

    # Shared cores may not give twice the work at all, so BLAS shows what these give now.
    with ThreadPoolExecutor(2) as pool:
        times = alternate(
            25, one=updating(1), two=updating(2), alone=sgemm(), both=sgemm_twice(pool)
        )
    del times["alone"], times["both"]
    detail = f"sgemm itself {times.ratio('alone', 'both'):.2f}; {microseconds(times)}"
    report("two threads on the Atari update", times.ratio("one", "two"), 1.4, detail)


if __name__ == "__main__":
    run_named(
        [
            workloads,
            arithmetic,
            wide,
            compiler,
            act,
            family,
            replay,
            own_model,
            auto,
            eager,
            pixels,
            threads,
        ],
        sys.argv[1:],
    )
