"""Small run folders of each format version, with what their release saw in them.

To store the runs that are listed here and not yet stored: python tests/compatibility/stored_runs.py
"""

import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import rl_toolkit as rl
from rl_toolkit.storage.archive import VERSION

DATA = Path(__file__).parents[1] / "data"
PAUSE = 128
DATASET = "cartpole.safetensors"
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
    "auto": {"auto": True},
    "branching": {"env": "compatibility.stored_runs:Switches", "branching": True},
    "recurrent": {"auto": True, "recurrent": "lstm", "sequence_length": 4, "prioritized": True},
    "recurrent_pqn": {"algo": "pqn", "recurrent": "gru", "n_envs": 2, "train_freq": 48},
    "tensor": {"auto": True, "env": "rl_toolkit/CartPole-v1", "n_envs": 4, "eval_epsilon": 0.3},
    "offline": {"auto": True, "dataset": DATASET, "offline": True, "prioritized": True},
    "offline_alone": {"env": None, "dataset": DATASET, "offline": True, "train_freq": 2},
    "demonstrations": {"auto": True, "dataset": DATASET, "pretrain_updates": 8},
    "self_play": {"auto": True, "env": "games:Nim", "opponents": 2, "n_envs": 2},
    "set": {"auto": True, "env": "set_envs:AnyMarked"},
    "item_actions": {"auto": True, "env": "set_envs:Routing", "item_actions": True},
    "team": {"auto": True, "env": "team_envs:Cues", "team_reward": False, "recurrent": "gru"},
}


class Switches(gym.Env):
    """Has actions of two components, and a mask for each that forbids the last choice made."""

    observation_space = gym.spaces.Box(0, 2, (2,))
    action_space = gym.spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(self.np_random.integers([2, 3]))[::4]

    def step(self, action):
        mask = tuple(np.arange(n) != x for n, x in zip((2, 3), action, strict=True))
        ended = self.np_random.random() < 0.1
        return np.float32(action), float(sum(action)), ended, False, {"action_mask": mask}


# What to ask an agent about, where Gymnasium cannot make its environment.
OBSERVATIONS = {None: [0, 0.1, 0, 0], "games:Nim": 4, "compatibility.stored_runs:Switches": [1, 2]}
OBSERVATIONS["set_envs:AnyMarked"] = [{"mark": 1, "size": 0.5}]
OBSERVATIONS["set_envs:Routing"] = {"stops": [[0, 1], [1, 1]], "here": [0, 0], "depot": [1, 0]}
OBSERVATIONS["team_envs:Cues"] = {"b": [1]}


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
    if recipe.env not in gym.registry:
        q = agent.actor().q_values(OBSERVATIONS[recipe.env])
        return (q["b"] if isinstance(q, dict) else q).tolist()
    env = gym.make(recipe.env)
    for wrapper in recipe.wrappers:
        ((name, arguments),) = wrapper.items()
        env = getattr(gym.wrappers, name)(env, **arguments)
    return agent.actor().q_values(env.reset(seed=0)[0]).tolist()


def recipe_of(folder):
    """A run names its dataset by an absolute path, which differs between machines."""
    recipe = rl.Recipe.load(folder)
    return recipe.replace(dataset=str(DATA / DATASET)) if recipe.dataset else recipe


def on_opening(folder):
    """All that a resumed run holds before it takes a step."""
    recipe = recipe_of(folder)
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
    recipe = recipe_of(folder)
    before = q_values(rl.load(folder / "last.safetensors"), recipe)
    trainer = rl.run(recipe, folder, resume=True, episodes=1).trainer
    last = trainer.history[-1]
    counts = [last[name] for name in ("step", "episodes", "updates", "learning_rate", "loss")]
    return [*before, *q_values(trainer.agent, recipe), *counts]


def on_a_copy(look, folder):
    with tempfile.TemporaryDirectory() as scratch:
        return look(shutil.copytree(folder, Path(scratch, "run")))


def store(name, folder):
    settings = COMMON | RUNS[name]
    if "dataset" in settings:
        settings["dataset"] = shutil.copy(DATA / DATASET, tempfile.gettempdir())
    recipe = (rl.Recipe.auto if settings.pop("auto", False) else rl.Recipe)(**settings)
    rl.run(recipe, folder, callbacks=[Pause()], episodes=1)
    (folder / ".lock").unlink(missing_ok=True)
    seen = {look.__name__: on_a_copy(look, folder) for look in (on_opening, on_finishing)}
    (folder / "expected.json").write_text(json.dumps(seen, indent=1) + "\n")


if __name__ == "__main__":
    sys.path.append(str(DATA.parent))
    if not (DATA / DATASET).exists():
        rl.record(lambda obs, mask: int(obs[2] > 0), "CartPole-v1", 3).save(DATA / DATASET)
    for name in RUNS:
        if not (folder := DATA / f"v{VERSION}" / "runs" / name).exists():
            store(name, folder)
