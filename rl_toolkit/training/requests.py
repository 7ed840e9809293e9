"""From what `run` is given to a recipe, an environment and the user's own parts."""

from dataclasses import dataclass, replace
from pathlib import Path

from rl_toolkit import nn, optim
from rl_toolkit.agents.building import OwnParts
from rl_toolkit.agents.config import NETWORK_SETTINGS
from rl_toolkit.agents.loading import SavedAgent
from rl_toolkit.envs.blueprints import Blueprint, arcade_of
from rl_toolkit.envs.kinds import EnvLike
from rl_toolkit.envs.making import factory_of
from rl_toolkit.errors import InputError, brief
from rl_toolkit.runs.folder import LAST_FILE
from rl_toolkit.runs.recipe import Recipe, clean, is_built_in, under_choices
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.provenance import settings_begun_with
from rl_toolkit.training.saved import as_trained


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    env: EnvLike
    own: OwnParts
    continues: bool
    """Whether there is a checkpoint to go on from."""


def blueprint(recipe: Recipe) -> Blueprint:
    if not isinstance(recipe, Recipe):
        raise InputError(
            f"Expected an rl.Recipe, such as Recipe.find('CartPole-v1'), not {brief(recipe)}."
        )
    if recipe.env is None:
        raise InputError("No environment is named. Give its id, or set `env` in the recipe.")
    return Blueprint(recipe.env, recipe.env_kwargs, recipe.wrappers)


def resolve(
    given: Recipe | EnvLike,
    settings: Document,
    own: OwnParts | None = None,
    resumed: Path | None = None,
) -> Request:
    """A run that is `resumed` keeps the settings that it began with, but for those chosen now."""
    settings, own = _objects_apart(settings, own or OwnParts())
    begun = settings_begun_with(resumed, _name_of(given)) if resumed else {}
    if isinstance(given, Recipe):
        recipe = given.replace(**settings) if settings else given
        recipe = under_choices(recipe, begun) if begun and is_built_in(recipe) else recipe
        env: EnvLike = blueprint(recipe)
    elif "env" in settings:
        raise InputError("The environment is given twice: first, and as `env`.")
    elif isinstance(given, str):
        env = blueprint(recipe := Recipe.find(given, **begun | settings))
    else:
        recipe = Recipe(**begun | settings)
        env = _from_object(given, recipe)

    if recipe.eval_in_turns or not isinstance(env, Blueprint):
        recipe = under_choices(recipe, {"n_envs": 1})  # A preset's lanes cannot be made.
    if own.model is not None:
        preset = Recipe(algo=recipe.algo)
        recipe = under_choices(recipe, {x: getattr(preset, x) for x in NETWORK_SETTINGS})
    if own.features and (own.model is not None or recipe.model):
        raise InputError("Give `model`, which is the whole network, or `features`, not both.")
    last = resumed / LAST_FILE if resumed else None
    if last and last.is_file() and arcade_of(recipe.env or "") == "ALE":
        env = as_trained(blueprint(recipe), SavedAgent(last).spec)
    factory = None if own.model is not None else recipe.model
    return Request(recipe, env, replace(own, model_factory=factory), continues=bool(begun))


def _name_of(given: Recipe | EnvLike) -> str:
    if isinstance(given, Recipe):
        return str(given.env)
    return given if isinstance(given, str) else getattr(given, "__name__", "")


def _objects_apart(settings: Document, own: OwnParts) -> tuple[Document, OwnParts]:
    """For `model` and `optimizer`, text is the setting, and an object is used as it is."""
    settings = dict(settings)
    if isinstance(settings.get("model"), nn.Module):
        own = replace(own, model=settings["model"])
        settings["model"] = None
    if isinstance(settings.get("optimizer"), optim.Optimizer):
        own = replace(own, optimizer=settings.pop("optimizer"))
        if moot := sorted(settings.keys() & {"learning_rate", "optimizer_eps"}):
            raise InputError(f"`{moot[0]}` cannot apply to your own optimizer. Set it there.")
    return clean(settings), own


def _from_object(given: EnvLike, recipe: Recipe) -> EnvLike:
    if factory := factory_of(given):
        return replace(factory, env_kwargs=recipe.env_kwargs, wrappers=recipe.wrappers)
    if recipe.env_kwargs or recipe.wrappers:
        raise InputError(
            "`env_kwargs` and `wrappers` cannot apply to an environment that is made already. "
            "Pass its class or id."
        )
    return given
