"""What `overlap` does to speed and scores: python benchmarks/overlap.py [speed] [scores]

Needs: pip install ".[atari,mujoco]"
"""

import math
import statistics
import sys
import time

from timing import alternate, microseconds, report, run_named

# isort: split
import gymnasium as gym

import rl_toolkit as rl
from rl_toolkit.agents import ActorCriticAgent, DQNAgent
from rl_toolkit.envs.factory import EnvFactory

TASKS = {"Hopper-v5": (ActorCriticAgent, 1000), "ALE/Pong-v5": (DQNAgent, 400)}
SCORED = {"Hopper-v5": 100_000, "ALE/Breakout-v5": 100_000}
SEEDS = range(6, 12)


class Padded(gym.Wrapper):
    def __init__(self, env, seconds):
        super().__init__(env)
        self.seconds = seconds

    def step(self, action):
        until = time.perf_counter() + self.seconds
        while time.perf_counter() < until:
            pass
        return self.env.step(action)


def training(name, padding=0.0, **settings):
    kind, steps = TASKS[name]
    usual = {"steps": 10**6, "learning_starts": 100, "eval_every": 0, "buffer_size": 10_000}
    find = rl.Recipe.find if kind is DQNAgent else rl.Recipe.auto
    recipe, env = find(name, **usual | settings), Padded(EnvFactory(name)(), padding)
    agent = kind.for_env(env, recipe.agent_config, seed=0)
    trainer = rl.Trainer(agent, env, recipe.steps, 0, recipe.train_config)
    return lambda: trainer.run(steps) or steps


def speed():
    """Time each task as it is, and with a step that is padded to take as long as the updates.

    The padding is busy Python, which holds the GIL.
    """
    for name in TASKS:
        times = alternate(
            plain=training(name, overlap=False),
            overlap=training(name, overlap=True),
            acting=training(name, overlap=False, train_freq=10**6, exploration_initial_eps=0),
        )
        print(f"{name} as it is: {times.ratio('plain', 'overlap'):.2f}  {microseconds(times)}")
        padding = max(times["plain"] - 2 * times["acting"], 0)
        times = alternate(
            plain=training(name, padding, overlap=False),
            overlap=training(name, padding, overlap=True),
        )
        report(f"{name}, balanced", times.ratio("plain", "overlap"), 1.7, microseconds(times))


def scores():
    """Report by how many standard errors the mean score with `overlap` is below that without."""
    for name, steps in SCORED.items():
        usual = {"steps": steps, "episodes": 30}
        plain, overlap = (
            [rl.run(name, seed=seed, overlap=on, **usual).evaluation.mean for seed in SEEDS]
            for on in (False, True)
        )
        error = math.sqrt((statistics.variance(plain) + statistics.variance(overlap)) / len(SEEDS))
        lost = (statistics.fmean(plain) - statistics.fmean(overlap)) / error
        each = [", ".join(f"{x:.1f}" for x in found) for found in (plain, overlap)]
        report(f"{name}, standard errors lost", lost, 2, " against ".join(each), at_most=True)


if __name__ == "__main__":
    run_named([speed, scores], sys.argv[1:])
