"""Resolves a run's settings: one pure function of ordered layers.

From lowest to highest, the layers are the defaults, the preset that `algo` names, the built-in or
auto recipe, what objects and saved runs imply, a recipe file, and the user's arguments.
"""

import math
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from rl_toolkit.agents.config import NETWORK_SETTINGS, DQNConfig
from rl_toolkit.envs.actions import action_codec, is_continuous
from rl_toolkit.recipes.auto import WITH_DEMONSTRATIONS, TaskInfo, auto_settings
from rl_toolkit.recipes.auto_continuous import actor_critic_settings
from rl_toolkit.recipes.builtin import builtin_recipe, builtin_settings, preset_settings
from rl_toolkit.recipes.config import (
    ACTOR_CRITICS,
    FIELDS,
    NESTED,
    RunConfig,
    TrainConfig,
    check_together,
)
from rl_toolkit.settings import Settings, SettingsConflictError, conflict, fields_of
from rl_toolkit.storage.archive import Document

_DEFAULTS: Document = {name: field.default for name, field in FIELDS.items()}
_DEFAULTS |= {"env_kwargs": {}, "wrappers": []}
_EPSILON = ("exploration_initial_eps", "exploration_final_eps")
_NEED_REPLAY = ("n_steps", "munchausen", "overlap", "prioritized")
# For the auto recipe, since a loss of the user's may not normalise its targets.
WITH_OWN_LOSS: Document = {"normalize_returns": False}
S = TypeVar("S", bound=Settings)


@dataclass(frozen=True, kw_only=True)
class Sources:
    """Everything that the settings depend on.

    Attributes:
        given: The user's arguments or flags.
        file: The contents of the user's recipe file.
        implied: What follows from objects passed in Python, a resumed run or a saved agent.
        builtin: The contents of the environment's built-in recipe file, if that is to be used.
        auto: Whether to use the auto recipe.
        task: What is known of the task. None until an environment has been made.
    """

    given: Document
    file: Document = field(default_factory=dict)
    implied: Document = field(default_factory=dict)
    builtin: Document | None = None
    auto: bool = False
    task: TaskInfo | None = None

    @property
    def chosen(self) -> Document:
        """The settings that no recipe may override."""
        algo = "td3" if self.task and is_continuous(self.task.spaces.actions) else "dqn"
        return {"env": None, "algo": algo} | self.implied | self.file | self.given

    @property
    def names_algo(self) -> bool:
        return any("algo" in layer for layer in (self.implied, self.file, self.given))

    @property
    def has_recipe(self) -> bool:
        """Whether a built-in or auto recipe is used, which may differ in another release."""
        return self.auto or self.builtin is not None

    def tuned(self) -> tuple[Document, str | None]:
        return ({}, None) if self.builtin is None else builtin_settings(self.builtin, self.chosen)

    @property
    def uses_auto(self) -> bool:
        return self.auto or "auto" in self.tuned()[0]


def layers_of(sources: Sources) -> dict[str, Document]:
    """Return the layers by name, from the lowest to the highest."""
    chosen = sources.chosen
    preset, recipe = preset_settings(chosen["algo"]), _without(sources.tuned()[0], {"auto"})
    if sources.has_recipe and chosen.get("dataset") and not chosen.get("offline"):
        recipe |= {} if chosen["algo"] in ACTOR_CRITICS else WITH_DEMONSTRATIONS
    if sources.uses_auto:
        recipe |= WITH_OWN_LOSS if chosen.get("loss_fn") else {}
        recipe |= sources.task.sets._asdict() if sources.task else {}
        if chosen["algo"] in ACTOR_CRITICS:
            recipe = (
                actor_critic_settings(sources.task, recipe | chosen, sources.names_algo) | recipe
            )
        else:
            recipe = auto_settings(sources.task, preset, recipe | chosen) | recipe

    # A preset or a recipe gives way where the user's choices leave a setting without meaning.
    given = _DEFAULTS | preset | chosen
    unusable = {"loss"} if given["head"] != "scalar" or "huber_delta" in chosen else set()
    if chosen["algo"] in ACTOR_CRITICS:
        unusable.update(NETWORK_SETTINGS if given["model"] else ())
        is_mixed = sources.task and action_codec(sources.task.spaces.actions, None).n
        preset = _without(preset, _EPSILON if is_mixed else ())  # Discrete parts need epsilon.
    preset = _without(preset, unusable)
    unusable.update(NETWORK_SETTINGS if given["model"] else ())
    if given["q_lambda"] is not None:
        unusable.update(_NEED_REPLAY)
        if recipe.get("batch_size", 0) > chosen.get("train_freq", math.inf):  # A whole rollout.
            recipe["batch_size"] = chosen["train_freq"]
    defaults = _DEFAULTS | {"algo": chosen["algo"]}
    lower = {"defaults": defaults, "preset": preset, "recipe": _without(recipe, unusable)}
    return lower | {"implied": sources.implied, "file": sources.file, "given": sources.given}


def merge(layers: Mapping[str, Document]) -> Document:
    """Let each layer override those below it. `env_kwargs` add to the recipe's or the run's."""
    settings = {name: value for layer in layers.values() for name, value in layer.items()}
    for name, switch in ("gamma", "auto_gamma"), ("explore", "auto_explore"):
        if name in layers["given"] and switch not in layers["given"]:
            settings[switch] = False  # Even if a saved recipe lists it, the user's value wins.
    base = (layers["recipe"] | layers["implied"]).get("env_kwargs", {})
    return settings | {"env_kwargs": base | settings["env_kwargs"]}


def resolve(sources: Sources) -> tuple[Document, DQNConfig, TrainConfig]:
    """Return every setting by name, and the two configs. Raise if they do not fit together."""
    settings = merge(layers_of(sources))

    def build(kind: type[S]) -> S:
        return kind(**{name: settings[name] for name in fields_of(kind)})

    with naming_what_was_given(sources):
        run, agent, training = build(RunConfig), build(DQNConfig), build(TrainConfig)
        check_together(agent, training)
    nested = {name: settings[name] for name in NESTED}
    return vars(run) | nested | vars(agent) | vars(training), agent, training


@contextmanager
def naming_what_was_given(sources: Sources) -> Iterator[None]:
    """Reword a conflict between settings, so that it names only those that the user gave."""

    def describe(name: str) -> str | None:
        origins = [key for key, layer in layers_of(sources).items() if name in layer]
        origin = "preset" if origins[1:] == ["preset", "recipe"] else origins[-1]
        return {
            "defaults": "",
            "preset": f"`algo` {sources.chosen['algo']!r}",
            "recipe": "the recipe",
            "implied": "the saved agent or run",
        }.get(origin)

    try:
        yield
    except SettingsConflictError as error:
        raise conflict(error.reason, describe, **error.settings) from None


def deliberate(settings: Document) -> set[str]:
    """Return the names in `settings` that somebody chose on purpose.

    A saved recipe lists every setting. In such a list, only the values that none of our recipes
    would have supplied count.
    """
    if len(settings) < len(fields_of(TrainConfig)):
        return set(settings)
    switches = ("env", "algo", "steps", "q_lambda", "offline", "recurrent", "dataset")
    plain = Sources(given={name: settings[name] for name in switches if name in settings})
    builtin = builtin_recipe(settings.get("env") or "")
    recipes = plain, replace(plain, auto=True), replace(plain, builtin=builtin)
    supplied = [merge(layers_of(x)) for x in recipes]
    if settings.get("algo") in ACTOR_CRITICS:
        auto = actor_critic_settings(None, plain.chosen, keeps_preset=False)
        supplied.append(supplied[0] | auto)
    # A categorical head's range is None where it follows the returns.
    return {k for k, v in settings.items() if v is not None and all(v != x[k] for x in supplied)}


def _without(settings: Document, names: Container[str]) -> Document:
    return {name: value for name, value in settings.items() if name not in names}
