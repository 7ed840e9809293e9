"""The auto recipe for continuous and mixed actions. docs/continuous.md gives the reasons."""

from typing import cast

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.recipes.auto import (
    COMPACT_CNN,
    NORMALIZATION,
    TaskInfo,
    evaluation_settings,
    exploration_settings,
    hindsight_settings,
    horizon_settings,
    offline_steps,
    replay_capacity,
    uses_compact_cnn,
    uses_her,
)
from rl_toolkit.recipes.config import RunConfig, TrainConfig
from rl_toolkit.storage.archive import Document

_ALWAYS: Document = {
    **NORMALIZATION,
    "net_arch": [128, 64],
    "activation": "elu",
    "embedding_size": 64,
    "saturation_penalty": 0.01,
    "batch_size": 128,
    "learning_rate": 1e-3,
    "n_steps": 4,
    "pessimism": 0.5,
    "tau": 0.01,
}
_CATEGORICAL: Document = {"head": "categorical", "loss": DQNConfig.loss}
# A policy has more ways to exploit a critic's errors, and more noise enters a multi-step return.
# Each row applies above that number of components.
_BY_COMPONENTS: dict[int, Document] = {
    4: {"n_steps": 3, "pessimism": 1.0},
    6: {"n_steps": 2, "learning_rate": 7e-4},
}
_LARGE_IMAGES: Document = {
    "batch_size": 32,
    "train_freq": 2,
    "embedding_size": 0,
    "n_steps": 10,
    "random_shift": 4,
    "auto_explore": False,
    "auto_gamma": False,  # Returns stay flat at first, which a longer horizon would not mend.
    "eval_episodes": 10,  # A step that draws an image is slow.
}
_MIXED: Document = {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.05}
_OFFLINE: Document = {"n_steps": 1, "conservative": 0.4, "pessimism": 1.0}
_WITH_DEMONSTRATIONS: Document = {"conservative": 0.4}
_WITH_HER: Document = {"net_arch": [256, 128], "embedding_size": 0, "absorbing_failures": True}
_LEAST_NOISE, _MOST_NOISE = 0.1, 0.25
_NOISE_WITH_HER = 0.4  # With less, an agent comes to rest just short of its goal.
_MOST_HELD = 2


def actor_critic_settings(task: TaskInfo | None, chosen: Document, keeps_preset: bool) -> Document:
    """Return settings that suit the chosen ones.

    If the user named an `algo`, it stays as in its paper, and gets only what the task requires.
    """
    data, offline = task and task.dataset, chosen.get("offline")
    settings: Document = {"steps": offline_steps(data), "holdout": data.holdout} if data else {}
    steps = (settings | chosen).get("steps", RunConfig.steps)
    settings |= evaluation_settings(steps, chosen)
    if not offline:
        settings["buffer_size"] = replay_capacity(task and task.spaces, 2 * steps)
    if offline or chosen.get("dataset"):
        settings |= _OFFLINE if offline else _WITH_DEMONSTRATIONS
    if uses_her(task, chosen):
        settings |= {"her": True} if keeps_preset else hindsight_settings(task, chosen) | _WITH_HER
    if keeps_preset:
        return settings
    settings = _ALWAYS | (_CATEGORICAL if _suits_categorical(chosen) else {}) | settings
    settings |= horizon_settings(task, chosen) | exploration_settings(task, chosen)
    if chosen.get("explore"):
        settings["embedding_size"] = 0  # With two agents to train, they cost too much time.
    if task and not offline:
        actions = cast(ContinuousCodec, action_codec(task.spaces.actions, None))
        for size, table in _BY_COMPONENTS.items():
            settings |= table if actions.size > size else {}
        settings |= _exploration(actions, steps, chosen, uses_her(task, chosen))
    if uses_compact_cnn(task, chosen):
        settings |= COMPACT_CNN | ({} if offline else _LARGE_IMAGES)
    return settings | {"final_learning_rate": (settings | chosen)["learning_rate"] / 20}


def _suits_categorical(chosen: Document) -> bool:
    """Return whether the critics are ours, and their atoms may follow the returns."""
    scalar = chosen.get("model") or chosen.keys() & {"head", "loss", "huber_delta"}
    return not scalar and bool(chosen.get("normalize_returns", True))


def _exploration(actions: ContinuousCodec, steps: int, chosen: Document, her: bool) -> Document:
    usual = _NOISE_WITH_HER if her else min(max(1 / actions.size, _LEAST_NOISE), _MOST_NOISE)
    noise = chosen.get("action_noise", round(usual, 3))
    settings = {
        "learning_starts": min(max(steps // 10, TrainConfig.learning_starts), 5000),
        "action_noise": noise,
        "final_action_noise": round(noise * 0.6 if her else noise / 3, 3),
        # Holding many random components at once throws a robot over, and it learns to crawl.
        "exploration_hold": 64 if actions.size <= _MOST_HELD else 1,
    }
    return settings | (_MIXED if actions.discrete else {})
