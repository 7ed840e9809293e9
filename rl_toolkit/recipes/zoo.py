"""Translates RL Zoo's hyperparameter files into settings that match Stable-Baselines3."""

import ast
from pathlib import Path
from typing import Any

from rl_toolkit.envs.factory import arcade_family
from rl_toolkit.errors import InputError, logger, short_repr
from rl_toolkit.settings import parse_number
from rl_toolkit.storage.archive import Document

_DQN = {
    "learning_rate": 1e-4,
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "batch_size": 32,
    "tau": 1.0,
    "gamma": 0.99,
    "train_freq": 4,
    "gradient_steps": 1,
    "n_steps": 1,
    "n_envs": 1,
    "target_update_interval": 10_000,
    "exploration_fraction": 0.1,
    "exploration_initial_eps": 1.0,
    "exploration_final_eps": 0.05,
    "max_grad_norm": 10,
}
_QRDQN = {"exploration_fraction": 0.005, "exploration_final_eps": 0.01, "max_grad_norm": None}
_DEFAULTS: dict[str, Document] = {"dqn": _DQN, "qrdqn": _DQN | _QRDQN | {"learning_rate": 5e-5}}
ACTIVATIONS = {
    "ReLU": "relu",
    "Tanh": "tanh",
    "ELU": "elu",
    "GELU": "gelu_exact",
    "SiLU": "silu",
    "LeakyReLU": "leaky_relu",
}
_NO_EFFECT = ("policy", "optimize_memory_usage")
_ATARI_WRAPPER = ["stable_baselines3.common.atari_wrappers.AtariWrapper"]


def _is_entry(data: object) -> bool:
    return isinstance(data, dict) and ("n_timesteps" in data or "policy" in data)


def recognises(data: Document) -> bool:
    """Return whether `data` is an RL Zoo file of many environments, or one agent's config.yml."""
    return _is_entry(data) or any(map(_is_entry, data.values()))


def _entry_for(env: str, data: Document) -> Document:
    if _is_entry(data):
        return data
    bare = env.rpartition(":")[2]
    same = [key for key in data if str(key).rpartition(":")[2] == bare]
    keys = [env, *same, *(["atari"] if arcade_family(env) == "ALE" else []), "default"]
    key = next((key for key in keys if key in data), None)
    if key is None or not isinstance(data[key], dict):
        raise InputError(f"There is no entry for {short_repr(env)}, and no default one.")
    if key == "default":
        logger.warning("RL Zoo's file has no entry for %s; using its default one.", short_repr(env))
    return dict(data[key])


def _literal(node: ast.expr) -> Any:
    """Evaluate `dict(...)`, literals and layer names. RL Zoo itself passes this text to `eval`."""
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict" and not node.args:
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("nn", "th.nn", "torch.nn"):
        return node.attr
    return ast.literal_eval(node)


def _policy_settings(kwargs: Any) -> Document:
    try:
        if isinstance(kwargs, str):
            kwargs = _literal(ast.parse(kwargs.strip()[:2000], mode="eval").body)
        kwargs = dict(kwargs)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"`policy_kwargs` may hold only plain values, as it is never run: {short_repr(kwargs)}."
        ) from None
    settings = {name: kwargs.pop(name) for name in ("net_arch", "n_quantiles") if name in kwargs}
    if str(kwargs.get("activation_fn")) in ACTIVATIONS:
        settings["activation"] = ACTIVATIONS[kwargs.pop("activation_fn")]
    if kwargs:
        raise InputError(
            f"`policy_kwargs` has {short_repr(kwargs)}, which has no counterpart here."
        )
    return settings


def translate(data: Document, file: Path, changes: Document) -> Document:
    if not (env := changes.get("env")):
        raise InputError("This is an RL Zoo file, so say which environment to use from it.")
    atari, given = arcade_family(env) == "ALE", dict(_entry_for(env, data))
    # Zoo keeps a trained agent's settings in ALGO/RUN/ENV/config.yml.
    name = "".join(file.absolute().parts[-4:-3]) if _is_entry(data) else file.stem
    has_quantiles = "qrdqn" in name.lower() or "n_quantiles" in str(data)
    algo = changes.get("algo") or ("qrdqn" if has_quantiles else "dqn")
    if algo not in _DEFAULTS:
        raise InputError(f"RL Zoo's files are read for dqn and qrdqn, not for {algo}.")
    settings = _DEFAULTS[algo] | {name: given.pop(name) for name in _DQN if name in given}
    settings |= {"algo": algo, "double": False, "steps": given.pop("n_timesteps", 1_000_000)}
    settings |= {"env_kwargs": given.pop("env_kwargs", {})}
    if algo == "qrdqn":
        size = parse_number("batch_size", changes.get("batch_size", settings["batch_size"]), int, 1)
        settings |= {"n_quantiles": 200, "optimizer_eps": 0.01 / size}
    settings |= _policy_settings(given.pop("policy_kwargs", {}))
    if given.get("policy") == "MlpPolicy":
        settings["image_layout"] = "flat"
    elif given.get("policy") == "CnnPolicy":
        settings["net_arch"] = [512, *settings.get("net_arch", [])]

    if str(settings["learning_rate"]).startswith("lin_"):
        settings |= {"learning_rate": settings["learning_rate"][4:], "final_learning_rate": 0}
    frequency = settings["train_freq"]
    if isinstance(frequency, list) and frequency[1:] == ["step"]:
        frequency = frequency[0]
    # SB3 counts vector steps here, and we count steps summed over the environments.
    n_envs = parse_number("n_envs", changes.get("n_envs", settings["n_envs"]), int, 1)
    settings["train_freq"] = parse_number("train_freq", frequency, int, 1) * n_envs

    if atari and given.get("env_wrapper") == _ATARI_WRAPPER and given.get("frame_stack") == 4:
        del given["env_wrapper"], given["frame_stack"]
        settings |= {"reward_clip": 1, "eval_every": 250_000, "eval_epsilon": 0.01}
        logger.warning(
            "Using our Atari preprocessing, in which a lost life does not end an episode."
        )
    if unknown := [name for name in given if name not in _NO_EFFECT and given[name] is not False]:
        raise InputError(
            f"RL Zoo's {short_repr(unknown[0])} has no counterpart here. See docs/sb3.md."
        )
    return settings
