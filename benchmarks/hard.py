"""Scores on tasks with rare or late rewards: python benchmarks/hard.py [TASK ...]

The recipes were tuned on seeds from 100 up, and never on `suite.HARD_HELD_OUT`.
Needs: pip install minigrid highway-env ".[mujoco]"
"""

import functools
import statistics
import sys

from timing import report_tasks

# isort: split
import gymnasium as gym
import suite

import rl_toolkit as rl

SEEDS = 1, 2, 3


def normalised(task, seed):
    """Return the score on a task of the suite, where random play gets 0 and the optimum 1."""
    flags = {"explore": True} if task.explore else {}
    agent = rl.run(task.make, steps=task.steps, seed=seed, episodes=1, **flags).agent
    return task.score(lambda obs, mask: agent.act(obs, mask=mask))


def mean_return(env, steps, seed, **flags):
    return rl.run(env, steps=steps, seed=seed, episodes=100, **flags).evaluation.mean


def success_rate(make, steps, seed):
    agent, env = rl.run(make, steps=steps, seed=seed, episodes=1).agent, make()
    successes = []
    for episode in range(200):
        (obs, _), ended = env.reset(seed=10_000 + episode), False
        while not ended:
            obs, _, terminated, truncated, info = env.step(agent.act(obs))
            ended = terminated or truncated
        successes.append(bool(info["is_success"]))
    return statistics.fmean(successes)


def minigrid(name, steps):
    return functools.partial(mean_return, suite.packaged.minigrid(name), steps, explore=True)


IN_SUITE = suite.HARD_HELD_OUT | suite.DEEP_SEAS | suite.HARD_TUNED
# A function from the seed to the score, and the mean score to reach.
TASKS = {name: (functools.partial(normalised, task), 0.9) for name, task in IN_SUITE.items()} | {
    "DoorKey-8x8": (minigrid("DoorKey-8x8", 300_000), 0.9),
    "KeyCorridorS3R2": (minigrid("KeyCorridorS3R2", 500_000), 0.8),
    "40 bits": (functools.partial(success_rate, lambda: suite.goals.Bits(40), 500_000), 0.95),
    "parking-v0": (
        functools.partial(success_rate, lambda: gym.make("highway_env:parking-v0"), 100_000),
        0.9,
    ),
    "Swimmer-v5": (functools.partial(mean_return, "Swimmer-v5", 300_000), 300),
}

if __name__ == "__main__":
    report_tasks(TASKS, SEEDS, sys.argv[1:])
