"""Turns the arguments of `run` into a recipe, an environment and the user's custom parts."""

from dataclasses import dataclass, replace
from pathlib import Path

from rl_toolkit import nn, optim
from rl_toolkit.agents.base import AgentSpec, spec_for_data
from rl_toolkit.agents.builder import CustomParts
from rl_toolkit.agents.config import NETWORK_SETTINGS, OPTIMIZER_SETTINGS, DQNConfig
from rl_toolkit.agents.loading import SavedAgent
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.datasets.conversion import convert_to_spaces, refuse_labels
from rl_toolkit.datasets.dataset import Dataset, dataset_of, episodes_of
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.datasets.findings import listing
from rl_toolkit.datasets.support import Support
from rl_toolkit.envs.factory import EnvFactory, arcade_family
from rl_toolkit.envs.types import EnvLike
from rl_toolkit.errors import InputError
from rl_toolkit.names import import_function, refers_to
from rl_toolkit.recipes.builtin import builtin_recipe, preset_settings
from rl_toolkit.recipes.config import ACTOR_CRITICS, FUNCTIONS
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
from rl_toolkit.recipes.resolve import WITH_OWN_LOSS
from rl_toolkit.replay.transforms import BonusFunction
from rl_toolkit.runs.folder import LAST_FILE
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training.exploration import ExplorationRule
from rl_toolkit.training.run_settings import settings_begun_with


@dataclass(frozen=True)
class Request:
    """What `run` was asked to train.

    Attributes:
        recipe: The recipe. An auto recipe is `fitted` later, to the training environment itself,
            since some simulators can be created only once.
        continues: Whether the run starts from a checkpoint or a saved agent.
        data_spec: For a run on data alone, the table schema and the support of its agent.
    """

    recipe: Recipe
    env: EnvLike | None
    custom: CustomParts
    continues: bool
    data: Dataset | None
    data_spec: AgentSpec | None = None
    exploration: ExplorationRule | None = None
    reward_bonus: BonusFunction | None = None

    @property
    def episodes(self) -> EpisodeData | None:
        return episodes_of(self.data) if self.data else None


def env_factory_of(recipe: Recipe) -> EnvFactory:
    """Return a factory for the environment that the recipe names, or raise if it names none."""
    environment_of(recipe)
    if recipe.env is None:
        raise InputError("No environment is named. Give its id, or set `env` in the recipe.")
    return EnvFactory(recipe.env, recipe.env_kwargs, recipe.wrappers)


def require_names(recipe: Recipe) -> None:
    """Raise unless the recipe names its environment or dataset, as other processes need."""
    if not (isinstance(recipe, Recipe) and recipe.offline and recipe.env is None):
        env_factory_of(recipe)
    elif not recipe.dataset:
        raise InputError("No dataset is named. Save it, and set `dataset` to its file.")


def make_request(
    given: Recipe | EnvLike | Dataset,
    settings: Document,
    resumed: Path | None = None,
) -> Request:
    """Resolve the arguments. A `resumed` run keeps its settings, except for those given now."""
    source, settings, data = _data_apart(given, settings)
    passed = {name: x for name, x in settings.items() if name in FUNCTIONS and callable(x)}
    settings, custom = _objects_apart({k: x for k, x in settings.items() if k not in passed})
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
    recipe, functions = _functions_of(recipe, passed)
    custom = replace(custom, features=functions.pop("features"), loss_fn=functions.pop("loss_fn"))
    if data is None and recipe.dataset:
        data = Dataset.load(recipe.dataset)
    env = environment_of(recipe) if has_environment(recipe) or not data else None

    if recipe.eval_in_turns or not isinstance(env, EnvFactory):
        recipe = with_implied(recipe, {"n_envs": 1})  # Even if the preset sets `n_envs`.
    if custom.model is not None:
        kept = {} if recipe.algo in ACTOR_CRITICS else preset_settings(recipe.algo)
        names = set(NETWORK_SETTINGS) - kept.keys()
        recipe = with_implied(recipe, {name: getattr(DQNConfig, name) for name in names})
    if custom.model is not None and not sources_of(recipe).names_algo:
        recipe = with_implied(recipe, {"head": DQNConfig.head})  # A recipe may choose another.
    if custom.model is not None and is_recurrent(custom.model) and sources_of(recipe).has_recipe:
        recipe = with_implied(recipe, {"recurrent": "gru"})  # For the recipe's recurrent settings.
    if (custom.model is not None or custom.features) and sources_of(recipe).uses_auto:
        recipe = with_implied(recipe, {"set_obs": ()})  # The user's network may expect no set.
    if custom.optimizer is not None and sources_of(recipe).uses_auto:
        recipe = with_implied(recipe, {"final_learning_rate": None})
    if custom.loss_fn and sources_of(recipe).uses_auto:
        recipe = with_implied(recipe, WITH_OWN_LOSS)
    if custom.features and (custom.model is not None or recipe.model):
        raise InputError("Give `model`, which is the whole network, or `features`, not both.")
    last = resumed / LAST_FILE if resumed else None
    if last and last.is_file() and arcade_family(recipe.env or "") == "ALE":
        env = as_trained(env_factory_of(recipe), SavedAgent(last).spec)
    custom = replace(custom, model_factory=None if custom.model is not None else recipe.model)
    data_spec = spec_for_data(episodes_of(data)) if data and env is None else None
    return Request(recipe, env, custom, bool(begun), data, data_spec, **functions)


def _functions_of(recipe: Recipe, passed: Document) -> tuple[Recipe, Document]:
    """Return the user's functions by setting. One that was passed replaces the recipe's name."""
    functions, replaced = Document(), Document()
    for setting in FUNCTIONS:
        name, function = getattr(recipe, setting), passed.get(setting)
        if name and function is None:
            function = import_function(setting, name)
        elif name and not refers_to(name, function):
            replaced[setting] = None
        functions[setting] = function
    return with_changes(recipe, replaced) if replaced else recipe, functions


def continuing_on_data(
    request: Request, saved: SavedAgent | None, resumed: PathLike | None
) -> Request:
    """Read the run's data as the agent that it resumes or starts from has read its own."""
    if saved and request.env is not None:
        refuse_labels(saved.spec.table_schema)
    if request.episodes is None or request.env is not None:
        return request
    if resumed and Path(resumed, LAST_FILE).is_file():
        saved = SavedAgent(Path(resumed, LAST_FILE))
    if not (saved and saved.spec.spaces):
        return request
    earlier, episodes = saved.spec, request.episodes
    if earlier.table_schema and episodes.table_schema:
        known = {x.name for x in earlier.table_schema.columns}
        if unused := [x.name for x in episodes.table_schema.columns if x.name not in known]:
            raise InputError(
                f"The agent in '{saved.file}' has no input for the columns {listing(unused)}. "
                "Leave them out of `obs`, or train a new agent."
            )
    episodes = convert_to_spaces(episodes, saved.spec.spaces, earlier.table_schema)
    # An agent that has learned in an environment knows more actions than the data may have.
    support = earlier.support or (Support.of(episodes) if earlier.table_schema else None)
    spec = AgentSpec(table_schema=earlier.table_schema, support=support)
    return replace(request, data=dataset_of(episodes), data_spec=spec)


def _data_apart(
    given: Recipe | EnvLike | Dataset | None, settings: Document
) -> tuple[Recipe | EnvLike | None, Document, Dataset | None]:
    """Separate the dataset from the settings. A dataset as first argument means offline RL."""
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


def _objects_apart(settings: Document) -> tuple[Document, CustomParts]:
    """Move a `model` or `optimizer` that is an object from the settings to the custom parts."""
    settings, custom = dict(settings), CustomParts()
    if isinstance(settings.get("model"), nn.Module):
        custom = replace(custom, model=settings["model"])
        settings["model"] = None
    if isinstance(settings.get("optimizer"), optim.Optimizer):
        custom = replace(custom, optimizer=settings.pop("optimizer"))
        if moot := sorted(settings.keys() & {"learning_rate", *OPTIMIZER_SETTINGS}):
            raise InputError(f"`{moot[0]}` cannot apply to your own optimizer. Set it there.")
    return parse_settings(settings), custom


def as_trained(factory: EnvFactory, spec: AgentSpec) -> EnvFactory:
    """Skip our Atari preprocessing for an agent that was trained on the raw screen."""
    is_raw = spec.observations is not None and spec.observations.shape[1:2] == (160,)
    return replace(factory, raw_frames=is_raw)
