"""Recurrent agents: python benchmarks/recurrence.py [NAME ...]

Auto's settings for them were tuned on seeds from 100 up.
Needs: pip install sb3-contrib popgym
"""

import copy
import statistics
import sys
import time

from contenders import trainer_for
from timing import alternate, microseconds, repeated, report, run_named

# isort: split
import numpy as np
import torch
from suite.partially_observable import Cue, pole_without_velocities

import rl_toolkit as rl

SEEDS = range(3)
POPGYM = {
    "RepeatPrevious": 0.95,
    "RepeatFirst": 0.8,
    "PositionOnlyCartPole": 0.8,
    "NoisyPositionOnlyCartPole": 0.8,
    "VelocityOnlyCartpole": 0.8,
}


def score(name, env, steps, target):
    means = [rl.run(env, recurrent="gru", steps=steps, seed=x).evaluation.mean for x in SEEDS]
    report(name, statistics.fmean(means), target, ", ".join(f"{x:.4g}" for x in means))


def own_tasks():
    score("CartPole without velocities", pole_without_velocities, 200_000, 475)
    score("a cue after 30 steps", Cue, 500_000, 0.95)


def popgym():
    for name, target in POPGYM.items():
        score(name, f"popgym:popgym-{name}Easy-v0", 200_000, target)


def _seconds_for_ppo(seed):
    """RL Zoo's recipe for CartPoleNoVel-v1. The clock stops while it is being evaluated."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    class UntilSolved(BaseCallback):
        def _on_step(self):
            if self.num_timesteps % 5000:
                return True
            seconds.append(time.perf_counter() - began[0])
            trial.obs_rms = env.obs_rms
            solved = evaluate_policy(self.model, trial, 10)[0] >= 475
            began[0] = time.perf_counter()
            return not solved

    env, trial = (
        VecNormalize(make_vec_env(pole_without_velocities, n, seed), n == 8, norm_reward=False)
        for n in (8, 10)
    )
    seconds, began = [], [time.perf_counter()]
    network = {"net_arch": [64], "lstm_hidden_size": 64, "activation_fn": torch.nn.ReLU}
    RecurrentPPO(
        "MlpLstmPolicy",
        env,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        policy_kwargs=network | {"ortho_init": False},
        seed=seed,
        device="cpu",
    ).learn(100_000, UntilSolved())
    return sum(seconds)


def solved():
    """Both stop at the first of their evaluations, 5,000 steps apart, that reaches 475."""
    ours, theirs = [], []
    for seed in SEEDS:
        began = time.perf_counter()
        rl.run(pole_without_velocities, recurrent="gru", target_return=475, seed=seed, episodes=1)
        ours.append(time.perf_counter() - began)
        theirs.append(_seconds_for_ppo(seed))
    detail = f"ours {np.round(ours, 1)} s, RecurrentPPO {np.round(theirs)} s"
    report("time to solve, RecurrentPPO over ours", sum(theirs) / sum(ours), 5, detail)


class TorchNetwork(torch.nn.Module):
    """The built-in network with a GRU, on PyTorch's own fused layer."""

    def __init__(self):
        super().__init__()
        self.encode, self.gru = torch.nn.Linear(2, 64), torch.nn.GRU(66, 64)
        self.hidden, self.output = torch.nn.Linear(128, 64), torch.nn.Linear(64, 2)

    def forward(self, obs, previous, state):
        x = self.encode(obs).relu()
        h, _ = self.gru(torch.cat([x, previous], 2), state)
        return self.output(self.hidden(torch.cat([x, h], 2)).relu())


def torch_update(length, size):
    model = TorchNetwork()
    target, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    obs, action = torch.randn(length + 1, size, 2), torch.randint(2, (length + 1, size))
    given = obs, torch.eye(2)[action], torch.randn(1, size, 64)

    def update():
        with torch.no_grad():
            targets = 1 + 0.99 * target(*given)[1:].amax(2)
        q = model(*given)[:-1].gather(2, action[1:, :, None])[:, :, 0]
        optimizer.zero_grad()
        torch.nn.functional.huber_loss(q, targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()

    return update


def update():
    for length in 16, 32:
        sizes = {"batch_size": 16, "sequence_length": length}
        trainer = trainer_for(pole_without_velocities, recurrent="gru", **sizes)
        trainer.run(1000)
        batch = trainer.replay.sample(16)
        times = alternate(
            ours=repeated(lambda t=trainer, b=batch: t.agent.update(b, t.target), 200),
            torch=repeated(torch_update(length, 16), 50),
        )
        what = f"an update on 16 sequences of {length}, PyTorch over ours"
        report(what, times.ratio("torch", "ours"), 4, microseconds(times))


def compiling():
    def compiler(length):
        widths = iter(range(64, 99))  # No program is met twice.

        def work():
            cell = rl.nn.GRUCell(8, next(widths))

            def loss(xs):
                first = rl.zeros((16, cell.hidden_size))
                return rl.scan(lambda h, x: (cell(x, h),) * 2, first, xs)[1].sum()

            rl.jit(lambda xs: loss(xs).backward().norm())(np.ones((length, 16, 8), "float32"))
            return 1

        return work

    times = alternate(short=compiler(20), long=compiler(200))
    what, detail = "compiling a GRU's gradient, 200 steps over 20", f"{times['long']:.2f} s"
    report(what, times.ratio("long", "short"), 1.3, detail, at_most=True)


if __name__ == "__main__":
    run_named([own_tasks, popgym, solved, update, compiling], sys.argv[1:])
