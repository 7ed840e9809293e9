"""From what `run` is given to a recipe, an environment and the user's own parts."""

from dataclasses import dataclass, replace
from pathlib import Path

from rl_toolkit import nn, optim
from rl_toolkit.agents.base import AgentSpec
from rl_toolkit.agents.builder import CustomParts
from rl_toolkit.agents.config import NETWORK_SETTINGS, DQNConfig
from rl_toolkit.agents.loading import SavedAgent
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.envs.factory import EnvFactory, arcade_family
from rl_toolkit.envs.types import EnvLike
from rl_toolkit.errors import InputError
from rl_toolkit.recipes.builtin import builtin_recipe, preset_settings
from rl_toolkit.recipes.recipe import (
    Recipe,
    environment_of,
    find_recipe,
    has_environment,
    parse_settings,
    sources_of,
    unfitted_auto,
    with_changes,
    with_implied,
)
from rl_toolkit.runs.folder import LAST_FILE
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.run_settings import settings_begun_with


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    """An auto recipe is still to be `fitted`, so that no environment is made just for that."""
    env: EnvLike | None
    own: CustomParts
    continues: bool
    """Whether there is a checkpoint to go on from."""
    data: Dataset | None

    @property
    def log(self) -> EpisodeData | None:
        return episodes_of(self.data) if self.data else None


def env_factory_of(recipe: Recipe) -> EnvFactory:
    """For work that makes environments from the recipe's name for them."""
    environment_of(recipe)
    if recipe.env is None:
        raise InputError("No environment is named. Give its id, or set `env` in the recipe.")
    return EnvFactory(recipe.env, recipe.env_kwargs, recipe.wrappers)


def require_names(recipe: Recipe) -> None:
    """For work that is done elsewhere, or many times over."""
    if not (isinstance(recipe, Recipe) and recipe.offline and recipe.env is None):
        env_factory_of(recipe)
    elif not recipe.dataset:
        raise InputError("No dataset is named. Save it, and set `dataset` to its file.")


def make_request(
    given: Recipe | EnvLike | Dataset,
    settings: Document,
    own: CustomParts | None = None,
    resumed: Path | None = None,
) -> Request:
    """A run that is `resumed` keeps the settings that it began with, but for those chosen now."""
    source, settings, data = _data_apart(given, settings)
    settings, own = _objects_apart(settings, own or CustomParts())
    begun = settings_begun_with(resumed, _name_of(source)) if resumed else {}
    begun = parse_settings(begun)
    if isinstance(source, Recipe):
        recipe = with_changes(source, settings)
    elif "env" in settings:
        raise InputError("The environment is given twice: first, and as `env`.")
    elif isinstance(source, str) and builtin_recipe(source.strip()):
        recipe = find_recipe(parse_settings(settings | {"env": source}), begun)
    else:
        recipe = unfitted_auto(source, settings, begun)
    if begun and sources_of(recipe).has_recipe:
        recipe = with_implied(recipe, begun)
    if data is None and recipe.dataset:
        data = Dataset.load(recipe.dataset)
    env = environment_of(recipe) if has_environment(recipe) or not data else None

    if recipe.eval_in_turns or not isinstance(env, EnvFactory):
        recipe = with_implied(recipe, {"n_envs": 1})  # Even if the preset sets `n_envs`.
    if own.model is not None:
        names = set(NETWORK_SETTINGS) - preset_settings(recipe.algo).keys()
        recipe = with_implied(recipe, {name: getattr(DQNConfig, name) for name in names})
    if own.model is not None and is_recurrent(own.model) and sources_of(recipe).has_recipe:
        recipe = with_implied(recipe, {"recurrent": "gru"})  # For the recipe's recurrent settings.
    if own.optimizer is not None and sources_of(recipe).uses_auto:
        recipe = with_implied(recipe, {"final_learning_rate": None})
    if own.loss_fn and sources_of(recipe).uses_auto:  # Its targets may not be normalised.
        recipe = with_implied(recipe, {"normalize_returns": False})
    if own.features and (own.model is not None or recipe.model):
        raise InputError("Give `model`, which is the whole network, or `features`, not both.")
    last = resumed / LAST_FILE if resumed else None
    if last and last.is_file() and arcade_family(recipe.env or "") == "ALE":
        env = as_trained(env_factory_of(recipe), SavedAgent(last).spec)
    own = replace(own, model_factory=None if own.model is not None else recipe.model)
    return Request(recipe, env, own, continues=bool(begun), data=data)


def _data_apart(
    given: Recipe | EnvLike | Dataset | None, settings: Document
) -> tuple[Recipe | EnvLike | None, Document, Dataset | None]:
    """A dataset that comes first is learned offline. The setting says only that there is one."""
    if isinstance(given, Dataset):
        if settings.get("dataset") is not None:
            raise InputError("The dataset is given twice: first, and as `dataset`.")
        settings = {"offline": True} | settings | {"dataset": given}
        return _data_apart(None, settings)
    if settings.get("dataset") is None:
        return given, settings, None
    data = settings["dataset"]
    data = data if isinstance(data, Dataset) else Dataset.load(data)
    return given, settings | {"dataset": episodes_of(data).file or repr(data)}, data


def _name_of(given: Recipe | EnvLike | None) -> str:
    if isinstance(given, Recipe):
        return str(given.env)
    return given if isinstance(given, str) else getattr(given, "__name__", "")


def _objects_apart(settings: Document, own: CustomParts) -> tuple[Document, CustomParts]:
    """For `model` and `optimizer`, text is the setting, and an object is used as it is."""
    settings = dict(settings)
    if isinstance(settings.get("model"), nn.Module):
        own = replace(own, model=settings["model"])
        settings["model"] = None
    if isinstance(settings.get("optimizer"), optim.Optimizer):
        own = replace(own, optimizer=settings.pop("optimizer"))
        if moot := sorted(settings.keys() & {"learning_rate", "optimizer_eps"}):
            raise InputError(f"`{moot[0]}` cannot apply to your own optimizer. Set it there.")
    return parse_settings(settings), own


def as_trained(plan: EnvFactory, spec: AgentSpec) -> EnvFactory:
    """An agent that learned from Atari's whole screen goes on seeing that."""
    whole = spec.observations is not None and spec.observations.shape[1:2] == (160,)
    return replace(plan, raw_frames=whole)
