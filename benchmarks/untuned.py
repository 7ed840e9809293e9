"""Scores on tasks that have no recipe: python benchmarks/untuned.py [--help]

The auto recipe was tuned on `suite.TUNED`, with seeds from 100 up.
Needs: pip install stable-baselines3 gym-anytrading minigrid popgym
"""

import argparse
import statistics

import timing  # noqa: F401

# isort: split
import gymnasium as gym
import suite

import rl_toolkit as rl


def acting(agent):
    return lambda obs, mask: agent.act(obs, mask=mask)


def auto(task, seed):
    return acting(rl.run(task.make, steps=task.steps, seed=seed, episodes=1).agent)


def defaults(task, seed):
    agent = rl.agents.DQNAgent.for_env(task.make, seed=seed)
    trainer = rl.Trainer(agent, task.make, task.steps, seed)
    trainer.run()
    return acting(trainer.best)


def sb3(task, seed):
    """It reads no mask, so an illegal action becomes the first legal one."""
    from stable_baselines3 import DQN

    env, look = task.make(), lambda obs: obs
    if "mission" in getattr(env.observation_space, "spaces", ()):
        from minigrid.wrappers import ImgObsWrapper

        env, look = ImgObsWrapper(env), lambda obs: obs["image"]
    is_dict = isinstance(env.observation_space, gym.spaces.Dict)
    model = DQN("MultiInputPolicy" if is_dict else "MlpPolicy", env, seed=seed).learn(task.steps)
    return lambda obs, _: model.predict(look(obs), deterministic=True)[0][()]


CONTENDERS = {"auto": (auto, 3), "defaults": (defaults, 3), "sb3": (sb3, 1)}
TASKS = suite.HELD_OUT | suite.TUNED | suite.BRANCHED | suite.MIXED

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=suite.HELD_OUT)
    args = parser.parse_args()
    for contender in args.contenders:
        (train, seeds), means = CONTENDERS[contender], []
        for name in args.tasks:
            scores = [TASKS[name].score(train(TASKS[name], seed)) for seed in range(seeds)]
            means.append(statistics.fmean(scores))
            each = ", ".join(f"{x:.3f}" for x in scores)
            print(f"{contender}, {name}: {means[-1]:.3f} ({each})", flush=True)
        print(f"{contender}: mean {statistics.fmean(means):.3f}, least {min(means):.3f}")
