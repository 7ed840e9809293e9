"""Scores and speed with continuous actions: python benchmarks/continuous.py [PART or ENV ...]

The auto recipe was tuned on seed 0 and on seeds from 100 up, and never on Walker2d.
Needs: pip install stable-baselines3 "rltools[mkl]" ".[box2d,mujoco]"
"""

import statistics
import sys

from timing import alternate, microseconds, repeated, report, run_named

# isort: split
import gymnasium as gym

import rl_toolkit as rl
from rl_toolkit.agents import ActorCriticAgent

# The steps, and the mean score to reach.
TASKS = {
    "Pendulum-v1": (15_000, -160),
    "MountainCarContinuous-v0": (50_000, 90),
    "LunarLanderContinuous-v3": (300_000, 260),
    "BipedalWalker-v3": (300_000, 290),
    "Hopper-v5": (300_000, 2800),
    "Walker2d-v5": (300_000, 3900),
    "HalfCheetah-v5": (300_000, 9500),
    "Ant-v5": (500_000, 4600),
}
MUJOCO = list(TASKS)[4:]
NAMED = [x for x in sys.argv[1:] if x in TASKS]


def scores():
    for env in NAMED or TASKS:
        steps, target = TASKS[env]
        runs = (rl.run(rl.Recipe.auto(env, steps=steps, seed=seed)) for seed in (1, 2, 3))
        found = [x.evaluation.mean for x in runs]
        report(env, statistics.fmean(found), target, ", ".join(f"{x:,.1f}" for x in found))


def ours(recipe, steps):
    recipe = recipe.replace(learning_starts=200, eval_every=0)
    agent = ActorCriticAgent.for_env(recipe.env, recipe.agent_config, seed=0)
    trainer = rl.Trainer(agent, recipe.env, recipe.steps, 0, recipe.train_config)
    return lambda: trainer.run(steps) or steps


def sb3(env, steps, **settings):
    from stable_baselines3 import SAC

    model = SAC("MlpPolicy", env, seed=0, device="cpu", learning_starts=steps // 2, **settings)
    return lambda: model.learn(steps, reset_num_timesteps=False) and steps


def rltools(env, steps):
    from rltools import SAC

    def make():
        return gym.wrappers.RescaleAction(gym.make(env), -1, 1)

    trainer = SAC(make, enable_evaluation=False, STEP_LIMIT=100 * steps).State(0)
    return repeated(trainer.step, steps)


def small_sac():
    """Time RLtools' default SAC. It refuses to load MKL once PyTorch has been imported."""
    recipe = rl.Recipe.auto("Pendulum-v1", "sac", net_arch=[64, 64], batch_size=100)
    times = alternate(
        ours=ours(recipe, 2000),
        rltools=rltools(recipe.env, 1000),
        sb3=sb3(recipe.env, 100, batch_size=100, policy_kwargs={"net_arch": [64, 64]}),
    )
    report("Pendulum-v1, sac over RLtools'", times.ratio("rltools", "ours"), 1.3)
    report("Pendulum-v1, sac over SB3's", times.ratio("sb3", "ours"), 25, microseconds(times))


def speed():
    for env in MUJOCO:
        recipe = rl.Recipe.auto(env, steps=TASKS[env][0])
        times = alternate(ours=ours(recipe, 300), sb3=sb3(env, 30))
        report(f"{env}, auto over SB3's SAC", times.ratio("sb3", "ours"), 6, microseconds(times))


if __name__ == "__main__":
    run_named([small_sac, speed, scores], ["scores"] if NAMED else sys.argv[1:])
