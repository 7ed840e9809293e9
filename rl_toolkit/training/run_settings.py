"""Writes a run's recipe file, and checks that a resumed run has the same settings."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from gymnasium.vector import VectorEnv

from rl_toolkit.agents.builder import OPTIMIZERS
from rl_toolkit.agents.config import NETWORK_SETTINGS, OPTIMIZER_SETTINGS, DQNConfig
from rl_toolkit.agents.encoders import Encoder
from rl_toolkit.agents.team_network import is_built_in
from rl_toolkit.envs.registry import is_versioned
from rl_toolkit.envs.types import AnyEnv, num_envs_of
from rl_toolkit.errors import InputError
from rl_toolkit.optim import Optimizer
from rl_toolkit.optim.serialization import describe_optimizer, schedule_of
from rl_toolkit.recipes.config import FIELDS, FUNCTIONS, MAY_CHANGE, NESTED, TrainConfig
from rl_toolkit.recipes.recipe import as_toml
from rl_toolkit.runs.folder import RECIPE_FILE, RunFolder
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.components import Components
from rl_toolkit.training.environments import UNCONFIRMED
from rl_toolkit.training.schedules import run_lr_schedule

_EPSILON = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")
_ENVIRONMENT = ("env", "env_kwargs", "wrappers")
_REMARK = "# Passed in Python, and so not named here: "
REWARD_BONUS = "the reward bonus"  # Its name in that remark.
_USED = "used"  # The key under which a checkpoint's settings note what applied in their place.


class RunSettings:
    """The settings of a run, as they were given and as they really applied."""

    def __init__(self, components: Components, folder: Path) -> None:
        self._components, self._folder = components, folder

    def applied(self) -> Document:
        """Return the settings, without those that objects passed in Python replaced."""
        unused = {name for names in self._custom_parts().values() for name in names}
        return {name: value for name, value in self._used().items() if name not in unused}

    def recipe_text(self) -> str:
        custom = self._custom_parts()
        remark = f"{_REMARK}{', '.join(custom)}.\n" if custom else ""
        return remark + as_toml(self.applied())

    def _given(self) -> Document:
        agent, plan = self._components.agent, self._components.plan
        run = {"steps": plan.steps, "seed": plan.seed, "device": str(agent.device)}
        named = {name: x for name, x in self._components.origin.items() if name != UNCONFIRMED}
        given = (
            named
            | {name: named.get(name) for name in FUNCTIONS}
            | run
            | asdict(agent.config)
            | asdict(plan.config)
        )
        tuner = self._components.gamma_tuner
        return given | ({"gamma": tuner.initial} if tuner else {})

    def _used(self) -> Document:
        used = self._given() | _optimizer_settings(self._components.agent.optimizer)
        if self._has_own_vector():
            used["n_envs"] = num_envs_of(cast(AnyEnv, self._components.envs.training))
        return used | self._lr_settings()

    def _has_own_vector(self) -> bool:
        """Return whether the user passed a vector environment that the recipe cannot recreate."""
        envs, name = self._components.envs, self._components.origin.get("env")
        by_name = name and not (envs.borrowed or is_versioned(name))
        return isinstance(envs.training, VectorEnv) and not (envs.vectorized or by_name)

    def _lr_settings(self) -> Document:
        optimizer = self._components.agent.optimizer
        final = self._components.plan.config.final_learning_rate
        if schedule_of(optimizer) is None:
            return {"learning_rate": optimizer.lr, "final_learning_rate": None}
        if (schedule := run_lr_schedule(optimizer)) and schedule.end == final:
            return {"learning_rate": schedule.start, "final_learning_rate": final}
        return {}

    def _custom_parts(self) -> dict[str, tuple[str, ...]]:
        """Return each part that a recipe cannot name, with the settings that it replaces."""
        agent, origin, envs = self._components.agent, self._components.origin, self._components.envs
        custom: dict[str, tuple[str, ...]] = {}
        if self._components.dataset.sampler and "dataset" not in origin:
            custom["the dataset"] = ()
        if ("env" not in origin or UNCONFIRMED in origin) and envs.training is not None:
            custom["the environment"] = _ENVIRONMENT
        if self._has_own_vector():
            custom["the vector of environments"] = ("vectorization",)
        if envs.eval_env_given:
            custom["the environment to evaluate on"] = ()
        whole = agent.spec.network == "model" or not is_built_in(agent.model)
        if whole and not origin.get("model"):
            custom["the model"] = NETWORK_SETTINGS
        elif agent.spec.network == "features" and "features" not in origin:
            custom["the features"] = ("features",)
        if not _optimizer_settings(agent.optimizer):
            custom["the optimizer"] = OPTIMIZER_SETTINGS
        if not self._lr_settings():
            custom["the learning rate's schedule"] = ("learning_rate", "final_learning_rate")
        if agent.loss_fn and "loss_fn" not in origin:
            custom["the loss"] = ("loss_fn",)
        if self._components.learner.bonus and "reward_bonus" not in origin:
            custom[REWARD_BONUS] = ("reward_bonus",)
        collection = self._components.collection
        if collection and collection.explorer.rule and "exploration" not in origin:
            custom["the rule of exploration"] = ("exploration", *_EPSILON)
        return custom

    def state_dict(self) -> str:
        given = self._given()
        used = {name: value for name, value in self._used().items() if value != given[name]}
        if self._components.gamma_tuner:  # The agent that was trained may itself be passed again.
            used["gamma"] = self._components.agent.config.gamma
        return json.dumps(given | {_USED: used})

    def load_state_dict(self, state: str) -> None:
        """Refuse changed settings. Each may equal its given value or the one in recipe.toml."""
        before = dict.fromkeys(FUNCTIONS) | json.loads(state)  # Older runs named none of them.
        current = json.loads(json.dumps(self._given()))
        used = before.pop(_USED, {})
        for name in self._only_spelled_otherwise(before, current):
            before.pop(name, None)
        changed = [
            name
            for name, value in before.items()
            if current.get(name, value) not in (value, used.get(name, value))
            and name not in MAY_CHANGE
            and not (name == "steps" and current[name] > value)
        ]
        if changed:
            changes = "; ".join(f"`{x}` was {before[x]!r}, now {current[x]!r}" for x in changed)
            raise InputError(
                f"The run in '{self._folder}' has other settings: {changes}. A resumed run may "
                "only get more `steps`. For other changes, start a new run with --init-from."
            )

    def _only_spelled_otherwise(self, before: Document, current: Document) -> Iterator[str]:
        yield "dataset"  # It may have moved. Its contents are compared.
        old, new = (_without_module(x.get("env", "")) for x in (before, current))
        if old == new and (is_versioned(old) or old in (before.get("env"), current.get("env"))):
            yield "env"  # An id, whichever module it is reached through.
        elif is_versioned(old) != is_versioned(new) and not self._components.envs.named:
            yield from _ENVIRONMENT  # A factory, and the id that it makes.
        agent = self._components.agent
        if before["image_layout"] == "auto" != agent.config.image_layout:
            with suppress(InputError):
                guess = Encoder(agent.spec.observations, replace(agent.config, image_layout="auto"))
                if guess.plan == agent.encoder.plan:
                    yield "image_layout"


def settings_begun_with(folder: Path, env: str) -> Document:
    """Return the settings that a run resumed on `env` must keep, or {} without a checkpoint."""
    if (state := RunFolder(folder).peek()) is None:
        return {}
    defaults = asdict(DQNConfig()) | asdict(TrainConfig())  # For settings newer than the run.
    given = defaults | json.loads(state["settings"])
    kept = FIELDS.keys() - {"env", *MAY_CHANGE}
    if env and _without_module(given.get("env", "")) == _without_module(env):
        kept |= NESTED.keys()
    return {name: value for name, value in given.items() if name in kept}


def _without_module(env: str) -> str:
    return env.rpartition(":")[2]


def passed_in_python(folder: Path) -> list[str]:
    """Return the parts that a run used but its recipe does not name."""
    with (folder / RECIPE_FILE).open(encoding="utf-8-sig", errors="replace") as file:
        line = file.readline(1000).strip()
    return line.removeprefix(_REMARK).rstrip(".").split(", ") if line.startswith(_REMARK) else []


def _optimizer_settings(optimizer: Optimizer) -> Document:
    """Return the settings that would build this optimizer, or {} if none would."""
    eps, settings = getattr(optimizer, "eps", 0), describe_optimizer(optimizer)["settings"]
    for name, kind in OPTIMIZERS.items():
        decay: Document = {"weight_decay": optimizer.weight_decay} if name == "adamw" else {}
        is_kind = type(optimizer) is kind and eps > 0
        if is_kind and describe_optimizer(kind(eps=eps, **decay))["settings"] == settings:
            return {"optimizer": name, "optimizer_eps": eps, **decay}
    return {}
