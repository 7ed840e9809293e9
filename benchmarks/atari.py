"""Scores, speed and memory of the Atari recipe: python benchmarks/atari.py [PART or GAME ...]

The recipe was tuned on seeds 1 to 5 and from 100 up, and never on Boxing or `other_games`.
Needs: pip install stable-baselines3 ".[atari,box2d]"
"""

import math
import resource
import statistics
import sys
import time

from timing import alternate, microseconds, repeated, report, run_named

# isort: split
import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent

TARGETS = {"Pong": 18, "Boxing": 60, "Breakout": 40, "Freeway": 30}
HUMAN_SCORES = {"Assault": 742.0, "CrazyClimber": 35_829.4}
NAMED = [x for x in sys.argv[1:] if x in TARGETS]
SEEDS = 6, 7


def report_scores(env, target, seeds=SEEDS):
    began = time.perf_counter()
    found = [rl.run(env, seed=seed).evaluation.mean for seed in seeds]
    minutes = (time.perf_counter() - began) / 60 / len(seeds)
    each = ", ".join(f"{x:.1f}" for x in found)
    report(env, statistics.fmean(found), target, f"{each}; {minutes:.0f} minutes a run")


def scores():
    for game in NAMED or TARGETS:
        report_scores(f"ALE/{game}-v5", TARGETS[game])


def other_games():
    for game, human in HUMAN_SCORES.items():
        report_scores(f"ALE/{game}-v5", human, SEEDS[:1])


def memory():
    """Fill replay, which is all that grows. This runs first, so the peak is its own."""
    steps = rl.Recipe.find("ALE/Pong-v5").buffer_size + 5000
    rl.run("ALE/Pong-v5", steps=steps, learning_starts=steps - 5000, episodes=1)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    report("peak memory, GB", kilobytes * 1024 / 1e9, 3, at_most=True)


def car_racing():
    report_scores("CarRacing-v3", 300, SEEDS[:1])


def steady_trainer(**settings):
    steady = {"learning_starts": 2000, "eval_every": 0, "exploration_fraction": 0}
    recipe = rl.Recipe.find("ALE/Pong-v5", **steady | settings)
    agent = DQNAgent.for_env(recipe.env, recipe.agent_config, seed=0)
    trainer = rl.Trainer(agent, recipe.env, recipe.steps, 0, recipe.train_config)
    trainer.run(recipe.learning_starts + 100)
    return trainer


def zoo_dqn(steps):
    """SB3's DQN with RL Zoo's Atari settings, after its warm-up and the decay of epsilon."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    env = VecFrameStack(make_atari_env("ALE/Pong-v5", seed=0, env_kwargs={"frameskip": 1}), 4)
    settings = {"buffer_size": 100_000, "learning_rate": 1e-4, "batch_size": 32, "train_freq": 4}
    settings |= {"exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
    settings |= {"target_update_interval": 1000, "learning_starts": steps // 2}
    model = DQN("CnnPolicy", env, seed=0, device="cpu", **settings)
    return lambda: model.learn(steps, reset_num_timesteps=False) and steps


def speed():
    from contenders import advancing

    times = alternate(
        ours=advancing(steady_trainer(overlap=False), 1000),
        overlap=advancing(steady_trainer(), 1000),
        SB3=zoo_dqn(200),
    )
    report("one core, over SB3", times.ratio("SB3", "ours"), 7, microseconds(times))
    report("overlap, over SB3", times.ratio("SB3", "overlap"), 12)


def update_flops(agent, batch):
    """Count the forward passes, and both gradients of each layer but the first one's input."""
    x, products = rl.zeros((batch, *agent.spec.observations.shape)), []
    for layer in *agent.model.features, *agent.model.hidden:
        x = layer(x)
        if isinstance(layer, nn.Conv2d | nn.Linear):
            products.append(2 * math.prod(x.shape[2:]) * batch * layer.weight.size)
    passes = 2 + agent.config.double + agent.config.munchausen
    return (passes + 2) * sum(products) - products[0]


def arithmetic():
    from contenders import sgemm

    trainer = steady_trainer(overlap=False)
    batch = trainer.replay.sample(trainer.config.batch_size)
    update = repeated(lambda: trainer.agent.update(batch, trainer.target), 50)
    times = alternate(25, update=update, flop=sgemm())
    share = update_flops(trainer.agent, len(batch.reward)) * times.ratio("flop", "update")
    detail = f"{times['update'] * 1e3:.2f} ms; sgemm {1e-9 / times['flop']:.0f} GFLOP/s"
    report("agent.update, share of sgemm", share, 0.7, detail)


if __name__ == "__main__":
    run_named(
        [memory, speed, arithmetic, scores, other_games, car_racing],
        ["scores"] if NAMED else sys.argv[1:],
    )
