"""`Recipe`: all the settings of a run, under one flat set of names."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import tomli_w

from rl_toolkit.agents.base import sets_of
from rl_toolkit.agents.config import SET_SETTINGS, DQNConfig
from rl_toolkit.datasets.conversion import convert_to_spaces
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.envs.actions import (
    action_space_of,
    is_continuous,
    is_team,
    spaces_of,
)
from rl_toolkit.envs.factory import factory_of, opened_env
from rl_toolkit.envs.sets import NO_SETS, SetSettings
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.envs.types import AnyEnv, EnvLike
from rl_toolkit.envs.vectorize import game_envs_in
from rl_toolkit.errors import InputError, logger, short_repr
from rl_toolkit.names import name_of
from rl_toolkit.recipes import zoo
from rl_toolkit.recipes.auto import DatasetInfo, TaskInfo, holdout_for, suggest_branching
from rl_toolkit.recipes.builtin import builtin_recipe
from rl_toolkit.recipes.config import FIELDS, FUNCTIONS, MAY_CHANGE, NESTED, TrainConfig
from rl_toolkit.recipes.coverage import narrowness_of
from rl_toolkit.recipes.horizon import EpisodeRewards, offline_gamma
from rl_toolkit.recipes.inspection import can_relabel, sets_for, shares_reward
from rl_toolkit.recipes.parsing import MAX_BYTES, parse_document, read_document
from rl_toolkit.recipes.resolve import Sources, layers_of, resolve
from rl_toolkit.settings import (
    check_plain,
    fields_of,
    normalize_name,
    parse_setting,
    refuse_unknown,
)
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike, write_text

_SUPPLIED = {"steps", *fields_of(DQNConfig), *fields_of(TrainConfig)} - MAY_CHANGE


class _Unset(str):
    """A default value that can be told apart from the same text given by a user."""


_NO_ALGO = _Unset("dqn")


def _if_given(algo: str) -> Document:
    return {} if algo is _NO_ALGO else {"algo": algo}


def parse_settings(given: Mapping[Any, object]) -> Document:
    """Return the settings under their canonical names, with values of their declared types."""
    settings: Document = {}
    for key, value in given.items():
        name = normalize_name(key)
        refuse_unknown([name], [*FIELDS, *NESTED])
        if name in settings:
            raise InputError(f"`{name}` is repeated, the second time as {short_repr(key)}.")
        field = FIELDS.get(name)
        if name in FUNCTIONS and not isinstance(value, str | None):
            value = _function_name(name, value)
        settings[name] = parse_setting(field, value) if field else _nested(name, value)
    return settings


def _function_name(setting: str, function: object) -> str:
    if not callable(function):
        raise InputError(
            f"`{setting}` must be a function or its module:name, not {short_repr(function)}."
        )
    if not (name := name_of(function)):
        raise InputError(
            f"A recipe holds only names, and another process could not import this `{setting}`, "
            f"{short_repr(function)}. Define it at the top level of a module other than the "
            "script that you run, and pass it or its module:name."
        )
    return name


def _nested(name: str, value: object) -> object:
    try:
        value = parse_document(value[:MAX_BYTES]) if isinstance(value, str) else value
        check_plain(value)
    except ValueError as error:
        raise InputError(f"Cannot read `{name}`: {str(error).rstrip('.')}.") from error
    value = json.loads(json.dumps(value))
    if name == "wrappers":
        entries = value or []
        return [_wrapper(x) for x in (entries if isinstance(entries, list) else [entries])]
    if not isinstance(value or {}, dict):
        raise InputError(
            f"`env_kwargs` must be a table of names and values, not {short_repr(value)}."
        )
    return value or {}


def _wrapper(entry: object) -> Document:
    if isinstance(entry, str):
        return {entry: {}}
    if isinstance(entry, dict) and isinstance(entry.get("name"), str):
        rest = {key: value for key, value in entry.items() if key != "name"}
        entry = {entry["name"]: rest["kwargs"] if list(rest) == ["kwargs"] else rest}
    if isinstance(entry, dict) and len(entry) == 1:
        ((name, kwargs),) = entry.items()
        if isinstance(kwargs or {}, dict):
            return {name: kwargs or {}}
    raise InputError(
        "Each of `wrappers` is a name, or a table of one name and its arguments, not "
        f"{short_repr(entry)}."
    )


def as_toml(settings: Mapping[str, object]) -> str:
    """Write settings as TOML. It has no null, so None is "none", or JSON text if it is nested."""

    def spelled(name: str, value: object) -> object:
        if name in NESTED and "null" in (text := json.dumps(value)):
            return text
        return "none" if value is None else value

    return tomli_w.dumps({name: spelled(name, value) for name, value in settings.items()})


class Recipe:
    """The settings of a run. A recipe never changes; `replace` makes a new one.

    Every setting is an attribute. So are `agent_config` and `train_config`, which hold the settings
    as a `DQNConfig` and a `TrainConfig`.

    Args:
        env: A Gymnasium id, `module:id` or `module:Class`.
        **settings: Settings by name. They override the preset that `algo` names, and the defaults.
    """

    def __init__(self, env: str | None = None, **settings: object) -> None:
        given = parse_settings({"env": env, **settings})
        vars(self).update(vars(make_recipe(Sources(given=given))))

    @classmethod
    def find(cls, env: str, algo: str = _NO_ALGO, **changes: Any) -> Recipe:
        """Return the built-in recipe that was tuned for an environment.

        If there is none, this logs a notice and uses the preset's defaults.

        Args:
            env: The environment's Gymnasium id.
            algo: The name of the preset. If you give none, the action space decides.
            changes: Settings that override the recipe's. `env_kwargs` add to the recipe's.
        """
        return find_recipe(parse_settings({"env": env, **_if_given(algo), **changes}), {})

    @classmethod
    def auto(cls, env: EnvLike | Dataset, algo: str = _NO_ALGO, **settings: Any) -> Recipe:
        """Return a recipe that needs no tuning, chosen from the task's spaces.

        Args:
            env: An id, a factory, an environment or a game, or a dataset for offline RL.
            algo: The name of the preset, whose own settings are kept. If you give none, the
                action space decides.
            settings: Settings that you fix. The others are chosen to suit them.
        """
        if not isinstance(env, Dataset):
            return fit_by_name(unfitted_auto(env, _if_given(algo) | settings))
        episodes = episodes_of(env)
        settings = _if_given(algo) | {"offline": True, "dataset": episodes.file} | settings
        return fitted(unfitted_auto(None, settings), None, episodes)

    @classmethod
    def load(cls, path: PathLike, **changes: Any) -> Recipe:
        """Return the recipe in a file.

        Args:
            path: A TOML, YAML or JSON file, a run folder, or one of RL Zoo's hyperparameter files.
            changes: Settings that override the file's. An RL Zoo file needs `env` among them.
        """
        file = Path(path, "recipe.toml") if Path(path).is_dir() else Path(path)
        data, changes = read_document(file), parse_settings(changes)
        try:
            data = zoo.translate(data, file, changes) if zoo.recognises(data) else data
            return make_recipe(Sources(file=parse_settings(data), given=changes))
        except InputError as error:
            raise InputError(f"In '{file}': {error}") from error

    def replace(self, **changes: Any) -> Recipe:
        """Return the recipe that you would have got by giving these `changes` from the start."""
        recipe = with_changes(self, changes)
        lost_task = sources_of(self).task and not sources_of(recipe).task
        return fit_by_name(recipe) if lost_task else recipe

    def to_dict(self) -> Document:
        """Return every setting by name, as plain data."""
        return dict(json.loads(json.dumps(self._all)))

    def save(self, path: PathLike) -> None:
        """Write every setting to the TOML file `path`, which `Recipe.load` reads."""
        if Path(path).suffix.lower() != ".toml":
            raise InputError(f"A recipe is written as TOML, so '{path}' must end in .toml.")
        write_text(path, as_toml(self._all))

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_all", ()):
            return self._all[name]
        raise AttributeError(f"A recipe has no setting `{name}`.")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A recipe does not change. Use `recipe.replace({name}=...)`.")

    def __setstate__(self, state: Document) -> None:
        if "_basis" in state:  # An earlier release pickled it.
            env = state["_basis"] and state["_basis"].source
            state = vars(make_recipe(Sources(given=state["_given"]), env))
        vars(self).update(state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._all == other._all

    def __hash__(self) -> int:
        return hash(json.dumps(self._all, sort_keys=True))

    def __repr__(self) -> str:
        sources = sources_of(self)
        names = {"env": None} | layers_of(sources)["recipe"]
        names |= sources.implied | sources.file | sources.given
        return f"Recipe({', '.join(f'{name}={self._all[name]!r}' for name in names)})"


def make_recipe(sources: Sources, env: EnvLike | None = None) -> Recipe:
    """Resolve the settings. `env` is an environment or a factory that they may have no name for."""
    recipe, (settings, agent, training) = object.__new__(Recipe), resolve(sources)
    vars(recipe).update(_sources=sources, _env=env, _all=settings)
    vars(recipe).update(agent_config=agent, train_config=training)
    return recipe


def sources_of(recipe: Recipe) -> Sources:
    return cast(Sources, vars(recipe)["_sources"])


def _with_sources(recipe: Recipe, **changes: Any) -> Recipe:
    return make_recipe(replace(sources_of(recipe), **changes), vars(recipe)["_env"])


def find_recipe(given: Document, implied: Document) -> Recipe:
    sources = Sources(given=given, implied=implied, builtin=builtin_recipe(given["env"] or ""))
    if notice := sources.tuned()[1]:
        logger.warning("%s", notice)
    return make_recipe(sources)


def with_changes(recipe: Recipe, changes: Document) -> Recipe:
    """Add to what the user gave. An auto recipe must be fitted again if its task has changed."""
    old, changes = sources_of(recipe), parse_settings(changes)
    new = replace(old, given=old.given | changes)
    changed = {name for name, value in changes.items() if value != getattr(recipe, name)}
    if old.builtin is not None and "env" in changed:
        new = replace(new, builtin=builtin_recipe(changes["env"] or ""))
    if (notice := new.tuned()[1]) and notice != old.tuned()[1]:
        logger.warning("%s", notice)
    env = None if "env" in changed else vars(recipe)["_env"]
    can_refit = env is not None or new.chosen["env"] or new.chosen.get("dataset")
    wraps = ["algo"] if old.builtin else []  # A built-in recipe may discretise for DQN alone.
    if can_refit and changed & {"env", "dataset", "offline", *SET_SETTINGS, *NESTED, *wraps}:
        new = replace(new, task=None)
    return make_recipe(new, env)


def with_implied(recipe: Recipe, settings: Document) -> Recipe:
    """Apply these settings, except where the user gave one, or one was implied earlier."""
    return _with_sources(recipe, implied=parse_settings(settings) | sources_of(recipe).implied)


def as_before(recipe: Recipe, stored: Document) -> Recipe:
    """Make a built-in or auto recipe supply what it supplied to a stored run or search."""
    earlier = Recipe(**stored).to_dict()  # This fills in settings that are newer than the run.
    if not sources_of(recipe).has_recipe or earlier == recipe.to_dict():
        return recipe
    return with_implied(recipe, {name: earlier[name] for name in _SUPPLIED})


def unfitted_auto(
    env: EnvLike | None, settings: Document, implied: Document | None = None
) -> Recipe:
    """Return the auto recipe before any environment is made. `fitted` completes it."""
    factory = None if env is None else factory_of(env)
    name = env if isinstance(env, str) else factory and factory.to_document().get("env")
    given = parse_settings({**settings, "env": name})
    sources = Sources(given=given, implied=implied or {}, auto=True)
    return make_recipe(sources, None if isinstance(env, str) else env)


def fitted(recipe: Recipe, env: AnyEnv | None, episodes: EpisodeData | None) -> Recipe:
    """Complete a recipe for this task, which decides the auto recipe and any default `algo`."""
    sources = sources_of(recipe)
    if sources.task:
        return recipe
    sets = NO_SETS if env is None else sets_for(env, sets_of(recipe.agent_config), sources)
    is_game = env is not None and bool(game_envs_in(env))
    task = TaskInfo(training_spaces(env, episodes, sets), is_game, sets=sets)
    continuous = is_continuous(task.spaces.actions)
    if not sources.uses_auto and not continuous:
        return recipe
    suggest_branching(task.spaces.actions, sources.chosen)
    if sources.uses_auto and "her" not in sources.chosen and env is not None:
        task = task._replace(can_relabel=can_relabel(env, task.spaces, bool(episodes)))
    if (
        sources.uses_auto
        and "team_reward" not in sources.chosen
        and env is not None
        and is_team(env)
    ):
        task = task._replace(shares_reward=shares_reward(env, recipe.steps))
    if episodes and recipe.offline:
        episodes, narrowness = convert_to_spaces(episodes, task.spaces, None), 0.0
        # Measuring it trains a small network.
        if not (continuous or "conservative" in sources.chosen):
            config = _with_sources(recipe, task=task).agent_config
            narrowness = narrowness_of(episodes, config)
        termination_rate = float(episodes.terminated.sum() / len(episodes))
        rewards = EpisodeRewards.end_to_end(episodes.reward, episodes.lengths, episodes.terminated)
        holdout = holdout_for(len(episodes), len(episodes.lengths)) if env is None else 0.0
        gamma = offline_gamma(rewards)
        info = DatasetInfo(len(episodes), termination_rate, narrowness, gamma, holdout)
        task = task._replace(dataset=info)
    return _with_sources(recipe, task=task)


def fit_by_name(recipe: Recipe) -> Recipe:
    """Return the `fitted` recipe. This makes its environment, to see the spaces."""
    episodes = episodes_of(recipe.dataset) if recipe.dataset else None
    with opened_env(environment_of(recipe)) if has_environment(recipe) else nullcontext() as env:
        return fitted(recipe, env, episodes)


def with_default_algo(recipe: Recipe) -> Recipe:
    """Let the action space choose a missing `algo`, before the settings are listed for others."""
    sources = sources_of(recipe)
    if sources.task or sources.names_algo or not has_environment(recipe):
        return recipe
    found = fit_by_name(recipe)
    return recipe if found.algo == recipe.algo else found


def has_environment(recipe: Recipe) -> bool:
    return recipe.env is not None or vars(recipe)["_env"] is not None


def training_spaces(env: AnyEnv | None, episodes: EpisodeData | None, sets: SetSettings) -> Spaces:
    """Return the environment's spaces, or else the dataset's as Gymnasium would describe them."""
    if env is not None:
        return spaces_of(env, sets)
    observations, actions = (x.to_gymnasium() for x in cast(EpisodeData, episodes).spaces)
    return Spaces(Space.of(observations), action_space_of(actions))


def environment_of(recipe: Recipe) -> EnvLike:
    """Return the factory of the recipe's environment, or the object given to `Recipe.auto`."""
    if not isinstance(recipe, Recipe):
        raise InputError(
            f"Expected an rl.Recipe, such as Recipe.find('CartPole-v1'), not {short_repr(recipe)}."
        )
    source: EnvLike | None = recipe.env if vars(recipe)["_env"] is None else vars(recipe)["_env"]
    if source is None:
        raise InputError("No environment is named. Give its id, or set `env` in the recipe.")
    if factory := factory_of(source):
        return replace(factory, env_kwargs=recipe.env_kwargs, wrappers=recipe.wrappers)
    if recipe.env_kwargs or recipe.wrappers:
        raise InputError(
            "`env_kwargs` and `wrappers` cannot apply to an environment that already exists. "
            "Pass its class or id."
        )
    return source
