"""Scores the built-in recipes on seeds from 0 up: python benchmarks/scores.py [ENV ...]

Recipes were tuned on seeds from 100 up. Needs: pip install ".[box2d,minatar]"
"""

import statistics
import sys
import tempfile
import time

import rl_toolkit as rl

MEAN, MEDIAN = statistics.fmean, statistics.median


def second_worst(scores):
    return sorted(scores)[1]


def recipe_for(env, algo):
    if algo == "auto":
        return rl.Recipe.auto(env, steps=max(100_000, rl.Recipe.find(env).steps))
    return rl.Recipe.find(env, algo)


def scores_of(recipe, seeds, episodes):
    """The agents of our tensor environments are scored on Gymnasium's originals."""
    if (original := recipe.env.removeprefix("rl_toolkit/")) != recipe.env:
        agents = (rl.run(recipe, seed=seed, episodes=1).agent for seed in range(seeds))
        return [rl.evaluate(agent, original, episodes).mean for agent in agents]
    with tempfile.TemporaryDirectory() as out:
        result = rl.sweep(recipe, seeds=seeds, out=out, episodes=episodes, keep=recipe.keep)
    if result.failures:
        sys.exit(str(result))
    return list(result.scores[recipe.algo].values())


# environment, preset, seeds, episodes, statistic, target
ROWS = [
    ("CartPole-v1", "dqn", 10, 100, second_worst, 475),
    *(
        ("CartPole-v1", x, 3, 100, MEAN, 475)
        for x in ("c51", "qrdqn", "iqn", "mdqn", "rainbow", "pqn")
    ),
    ("Acrobot-v1", "dqn", 5, 100, MEAN, -80),
    *(("Acrobot-v1", x, 3, 100, MEAN, -90) for x in ("qrdqn", "rainbow", "pqn")),
    ("MountainCar-v0", "dqn", 3, 100, MEAN, -105),
    ("LunarLander-v3", "dqn", 5, 100, MEAN, 240),
    ("FrozenLake-v1", "dqn", 3, 2000, MEAN, 0.70),
    ("Taxi-v4", "dqn", 3, 1000, MEDIAN, 7.5),
    ("CliffWalking-v1", "dqn", 3, 1, MEDIAN, -13),
    ("Blackjack-v1", "dqn", 5, 20_000, MEAN, -0.06),
    ("Pendulum-v1", "dqn", 3, 100, MEAN, -200),
    ("MinAtar/Breakout-v0", "dqn", 2, 100, MEAN, 20),
    ("MinAtar/SpaceInvaders-v0", "dqn", 2, 100, MEAN, 50),
    ("MinAtar/Asterix-v0", "dqn", 2, 100, MEAN, 11),
    ("MinAtar/Freeway-v0", "dqn", 2, 100, MEAN, 48),
    ("rl_toolkit/CartPole-v1", "dqn", 10, 100, second_worst, 475),
    ("rl_toolkit/Acrobot-v1", "dqn", 3, 100, MEAN, -80),
    ("rl_toolkit/MountainCar-v0", "dqn", 3, 100, MEAN, -105),
    ("CartPole-v1", "auto", 3, 100, MEAN, 495),
    ("Acrobot-v1", "auto", 3, 100, MEAN, -78),
    ("LunarLander-v3", "auto", 3, 100, MEAN, 250),
]

if __name__ == "__main__":
    print("| environment | preset | steps | score | target | per seed | seconds in all |")
    print("|---|---|---|---|---|---|---|")
    for env, algo, seeds, episodes, statistic, target in ROWS:
        if sys.argv[1:] and not {env, f"{env}:{algo}"} & set(sys.argv):
            continue
        recipe, start = recipe_for(env, algo), time.perf_counter()
        scores = scores_of(recipe, seeds, episodes)
        kind = {MEAN: "", MEDIAN: " (median)", second_worst: " (second worst)"}[statistic]
        verdict = "" if statistic(scores) >= target else ", **missed**"
        cells = [
            env,
            algo,
            f"{recipe.steps:,}",
            f"{statistic(scores):.4g}{kind}",
            f"{target}{verdict}",
            ", ".join(f"{x:.4g}" for x in scores),
            f"{time.perf_counter() - start:.0f}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
