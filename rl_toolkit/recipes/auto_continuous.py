"""The auto recipe for continuous and mixed actions."""

from rl_toolkit.envs.actions import action_codec
from rl_toolkit.recipes.auto import TaskInfo, evaluation_settings, offline_steps, replay_capacity
from rl_toolkit.recipes.config import RunConfig
from rl_toolkit.storage.archive import Document

_ALWAYS: Document = {
    "normalize_obs": True,
    "standardizer": "unit_free",
    "normalize_returns": True,
    "return_normalizer": "reward",
    "layer_norm": True,
    "net_arch": [128, 128],
    "batch_size": 128,
    "learning_rate": 1e-3,
    "n_steps": 3,
    "tau": 0.01,
    "learning_starts": 2000,
}
_MIXED: Document = {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.05}
_OFFLINE: Document = {"n_steps": 1, "conservative": 0.4}
_WITH_DEMONSTRATIONS: Document = {"conservative": 0.4}


def actor_critic_settings(task: TaskInfo | None, chosen: Document, keeps_preset: bool) -> Document:
    """Return settings that suit the chosen ones.

    If the user named an `algo`, it stays as in its paper, and gets only what the task requires.
    """
    data, offline = task and task.dataset, chosen.get("offline")
    settings: Document = {"steps": offline_steps(data)} if data else {}
    steps = (settings | chosen).get("steps", RunConfig.steps)
    settings |= evaluation_settings(steps, chosen)
    if not offline:
        settings["buffer_size"] = replay_capacity(task and task.spaces, 2 * steps)
    if offline or chosen.get("dataset"):
        settings |= _OFFLINE if offline else _WITH_DEMONSTRATIONS
    if keeps_preset:
        return settings
    settings = _ALWAYS | settings
    if task and action_codec(task.spaces.actions, None).n:
        settings |= _MIXED
    return settings | {"final_learning_rate": (settings | chosen)["learning_rate"] / 20}
