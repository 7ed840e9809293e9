"""Small run folders of each format version, with what their release saw in them.

A release that brings a new version writes its own: python tests/compatibility/stored_runs.py
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import rl_toolkit as rl
from rl_toolkit.storage.archive import VERSION

DATA = Path(__file__).parents[1] / "data"
PAUSE = 128
COMMON = {
    "env": "CartPole-v1",
    "steps": 160,
    "net_arch": [4],
    "learning_starts": 32,
    "batch_size": 8,
    "buffer_size": 100,
    "train_freq": 4,
    "target_update_interval": 48,
    "final_learning_rate": 1e-4,
    "log_every": 32,
    "eval_every": 64,
    "eval_episodes": 1,
    "eval_max_steps": 20,
}
RUNS = {
    "scalar": {"algo": "mdqn", "normalize_obs": True, "layer_norm": True, "tau": 0.5},
    "categorical": {"algo": "rainbow", "n_atoms": 5, "net_arch": [4, 4]},
    "quantile": {"algo": "qrdqn", "n_quantiles": 3, "optimizer": "adamw"},
    "implicit": {"algo": "iqn", "n_quantiles": 3, "n_cosines": 4},
    "dict": {"wrappers": [{"TimeAwareObservation": {"flatten": False}}], "reward_scale": 0.5},
    "pixels": {
        "env": "rl_toolkit/Catch-v0",
        "wrappers": [{"FrameStackObservation": {"stack_size": 2}}],
        "net_arch": [],
        "optimizer": "rmsprop",
        "buffer_size": 20,
        "eval_every": 0,
    },
    "lanes": {"n_envs": 4},
    "masked_lanes": {"env": "Taxi-v4", "n_envs": 2, "net_arch": [1], "optimizer": "rmsprop"},
    "priorities": {"prioritized": True},
    "pqn": {"algo": "pqn", "n_envs": 4, "train_freq": 48, "n_epochs": 1},
}


class Pause(rl.Callback):
    """Stops at a row of metrics, or with `at_once` before any step."""

    def __init__(self, at_once=False):
        self.at_once = at_once

    def on_start(self, trainer):
        if self.at_once:
            trainer.stop()

    def on_log(self, trainer, row):
        if trainer.step == PAUSE:
            trainer.stop()


def digest(*values):
    """Of values that are copied and never computed, so that all machines agree on it."""
    found = hashlib.sha256()
    for value in values:
        if isinstance(value, dict):
            found.update(digest(*sorted(value), *(value[key] for key in sorted(value))).encode())
        elif value is not None:
            found.update(np.asarray(value).tobytes())
    return found.hexdigest()[:16]


def q_values(agent, recipe):
    env = gym.make(recipe.env)
    for wrapper in recipe.wrappers:
        ((name, arguments),) = wrapper.items()
        env = getattr(gym.wrappers, name)(env, **arguments)
    return agent.q_values(env.reset(seed=0)[0]).tolist()


def on_opening(folder):
    """All that a resumed run holds before it takes a step."""
    recipe = rl.Recipe.load(folder)
    trainer = rl.run(recipe, folder, resume=True, callbacks=[Pause(True)], episodes=1).trainer
    agents = {
        "agent": trainer.agent,
        "best": trainer.best,
        "target": trainer.target,
        "kept file": rl.load(folder),
        "last file": rl.load(folder / "last.safetensors"),
    }
    found = {name: digest(agent.state_dict()) for name, agent in agents.items() if agent}
    found |= {"step": trainer.step, "history": digest(json.dumps(trainer.history))}
    if trainer.replay is not None:
        batch = trainer.replay.sample(256)
        stored = batch.obs, batch.action, batch.next_obs, batch.terminated, batch.steps
        found["replay"] = [len(trainer.replay), digest(*stored, batch.mask, batch.next_mask)]
    return found


def on_finishing(folder):
    """What the run computes, before and after its remaining steps."""
    recipe = rl.Recipe.load(folder)
    before = q_values(rl.load(folder / "last.safetensors"), recipe)
    trainer = rl.run(recipe, folder, resume=True, episodes=1).trainer
    last = trainer.history[-1]
    counts = [last[name] for name in ("step", "episodes", "updates", "learning_rate", "loss")]
    return [*before, *q_values(trainer.agent, recipe), *counts]


def on_a_copy(look, folder):
    with tempfile.TemporaryDirectory() as scratch:
        return look(shutil.copytree(folder, Path(scratch, "run")))


if __name__ == "__main__":
    for name, settings in RUNS.items():
        folder = DATA / f"v{VERSION}" / "runs" / name
        rl.run(rl.Recipe(**COMMON | settings), folder, callbacks=[Pause()], episodes=1)
        (folder / ".lock").unlink(missing_ok=True)
        seen = {look.__name__: on_a_copy(look, folder) for look in (on_opening, on_finishing)}
        (folder / "expected.json").write_text(json.dumps(seen, indent=1) + "\n")
