"""The workloads that the speed benchmarks share, for us, for our peers and for the machine."""

import functools

from timing import alternate, repeated

# isort: split
import gymnasium as gym
import numpy as np
import torch

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent
from rl_toolkit.envs.factory import EnvFactory

torch.set_num_threads(1)
CARTPOLE = EnvFactory("CartPole-v1")
# Under SB3's names, and given to every contender. Epsilon is constant, so the state is steady.
COMMON = {
    "learning_rate": 1e-3,
    "buffer_size": 100_000,
    "learning_starts": 200,
    "target_update_interval": 1000,
    "exploration_initial_eps": 0.05,
    "exploration_final_eps": 0.05,
    "batch_size": 32,
    "train_freq": 4,
    "gradient_steps": 1,
}
WIDE = {"batch_size": 64, "train_freq": 256, "gradient_steps": 128}


def trainer_for(env, model=None, **settings):
    recipe = rl.Recipe(**COMMON | {"double": False, "n_steps": 1, "eval_every": 0} | settings)
    agent = DQNAgent.for_env(env, recipe.agent_config, model=model, seed=0)
    return rl.Trainer(agent, env, 10**8, 0, recipe.train_config)


def ours(env, steps, **settings):
    return advancing(trainer_for(env, **settings), steps)


def advancing(trainer, steps):
    return lambda: trainer.run(steps) or steps


def peer(kind, env, steps, policy="MlpPolicy", policy_kwargs=None, **settings):
    model = kind(
        policy, env, policy_kwargs=policy_kwargs, seed=0, device="cpu", **COMMON | settings
    )
    return lambda: model.learn(steps, reset_num_timesteps=False) and steps


def environment_alone():
    env, actions = gym.make("CartPole-v1"), iter(np.tile([0, 1], 10**6).tolist())
    env.reset(seed=0)
    return repeated(lambda: any(env.step(next(actions))[2:4]) and env.reset(), 10_000)


def products(n):
    """Multiplies matrices of its own, and gives the floating-point operations."""
    x = np.ones((n, n), np.float32)
    out, count = np.empty_like(x), (2048 // n) ** 3
    return lambda: sum(np.matmul(x, x, out=out).size for _ in range(count)) * 2 * n


@functools.cache
def best_size():
    times = alternate(**{str(n): products(n) for n in (256, 512, 1024, 2048)})
    return int(min(times, key=times.get))


def sgemm():
    """Products of the size where this machine's BLAS is at its best."""
    return products(best_size())


def update_flops(widths, batch):
    """Two forward passes, and both gradients of each layer but the first one's input."""
    products = [2 * batch * a * b for a, b in zip([4, *widths], [*widths, 2], strict=True)]
    return 4 * sum(products) - products[0]
